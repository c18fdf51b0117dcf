"""The model families, by their `model_type`. Each entry says how one differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

TensorNames = Mapping[str, str]
"""A file's name for each of our weights. Those that share a name are one tensor, in this order."""

LLAMA_NAMES: TensorNames = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "readout": "lm_head",
    "layer": "model.layers.{}",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "output")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
}
GGUF_NAMES: TensorNames = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "readout": "output",
    "layer": "blk.{}",
    "attention_norm": "attn_norm",
    "mlp_norm": "ffn_norm",
    **{"query": "attn_q", "key": "attn_k", "value": "attn_v", "output": "attn_output"},
    **{name: f"ffn_{name}" for name in ("gate", "up", "down")},
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_output_norm": "post_attention_norm",
    "mlp_output_norm": "post_ffw_norm",
}


@dataclass(frozen=True)
class Family:
    architecture: str
    """Its class, in `architectures`."""
    gguf: tuple[str, ...] = ()
    """The architectures that its GGUF files name. An export has the first."""
    reads: tuple[str, ...] = ()
    """Those of `hf_keys.OPTIONAL` that its code honours."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """transformers', for keys that `config.json` leaves out."""
    always: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `BackboneConfig` that no key sets."""
    slides: Callable[[Any, int], bool] = lambda settings, layer: True
    """Whether a layer has the sliding window, if `layer_types` does not say."""
    names: TensorNames = field(default_factory=dict)
    gguf_names: TensorNames = field(default_factory=dict)
    gguf_interleaves: bool = False
    """llama.cpp rotates neighbouring outputs together, and not the two halves of a head."""
    scales_embedding: bool = False
    """By the root of the width."""
    norm_offset: float = 0.0
    """What its code adds to a norm's weights. We, and GGUF files, hold the sum."""
    rope_types: tuple[str, ...] = ("linear", "llama3", "yarn", "longrope")
    """The scalings that transformers takes for it, and so an export may have."""
    in_transformers: bool = True
    """If not, an export is of another family that computes the same."""


QWEN_WINDOW = ("sliding_window", "use_sliding_window", "layer_types")
QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
MISTRAL_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
MINISTRAL3_DEFAULTS = {
    **{"max_position_embeddings": 262144, "num_key_value_heads": 8},
    **{"head_dim": 128, "rms_norm_eps": 1e-5},
}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        gguf=("llama",),
        gguf_interleaves=True,
        reads=("attention_bias", "mlp_bias"),
        defaults={"max_position_embeddings": 2048},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM",
        gguf=("qwen2",),
        reads=QWEN_WINDOW,
        defaults=QWEN_DEFAULTS,
        always={"biases": ("query", "key", "value")},
        slides=lambda settings, layer: layer >= settings.max_window_layers,
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        gguf=("qwen3",),
        reads=("attention_bias", *QWEN_WINDOW),
        defaults=QWEN_DEFAULTS | {"head_dim": 128},
        always={"query_key_norm": True},
        slides=lambda settings, layer: layer >= settings.max_window_layers,
    ),
    "mistral": Family(
        "MistralForCausalLM",
        gguf=("llama", "mistral3"),
        gguf_interleaves=True,
        reads=("sliding_window", "layer_types"),
        defaults=MISTRAL_DEFAULTS,
    ),
    "ministral": Family(
        "MinistralForCausalLM",
        gguf=("llama",),
        gguf_interleaves=True,
        reads=("sliding_window", "layer_types"),
        defaults=MISTRAL_DEFAULTS,
    ),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        gguf=("mistral3",),
        gguf_interleaves=True,
        reads=("sliding_window", "llama_4_scaling_beta"),
        defaults=MINISTRAL3_DEFAULTS,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        gguf=("gemma3",),
        reads=(
            *("attention_bias", "sliding_window", "layer_types"),
            *("query_pre_attn_scalar", "rope_local_base_freq"),
        ),
        defaults={
            **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216},
            **{"num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4},
            **{"head_dim": 256, "query_pre_attn_scalar": 256, "tie_word_embeddings": True},
            **{"max_position_embeddings": 131072, "sliding_window": 4096},
            **{"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        },
        always={"query_key_norm": True, "output_norms": True, "activation": "gelu"},
        slides=lambda settings, layer: (layer + 1) % settings.sliding_window_pattern > 0,
        names={
            "attention_output_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        },
        scales_embedding=True,
        norm_offset=1.0,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        gguf=("smollm3",),
        gguf_interleaves=True,
        reads=("attention_bias", "mlp_bias", "no_rope_layers", *QWEN_WINDOW),
        defaults={
            **{"max_position_embeddings": 32768, "num_key_value_heads": 4},
            **{"rope_theta": 2e6, "tie_word_embeddings": True},
        },
        slides=lambda settings, layer: not settings.rotates(layer),
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        gguf=("phi3",),
        reads=("sliding_window", "partial_rotary_factor"),
        defaults={
            **{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
            "rms_norm_eps": 1e-5,
        },
        names=dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "mlp.gate_up_proj"),
        gguf_names=dict.fromkeys(("query", "key", "value"), "attn_qkv") | {"gate": "ffn_up"},
        rope_types=("longrope",),
    ),
    "nemotron_labs_diffusion": Family(
        "NemotronLabsDiffusionModel",
        reads=("llama_4_scaling_beta", "mask_token_id"),
        defaults=MINISTRAL3_DEFAULTS,
        names={
            **{"embedding": "encoder.embed_tokens", "final_norm": "encoder.norm"},
            **{"readout": "diffusion_head", "layer": "encoder.layers.{}"},
        },
        in_transformers=False,
    ),
}

MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
}
"""Checkpoints that hold a text model: their class, and that model's family unless they name one."""


def names_of(family: Family) -> TensorNames:
    return {**LLAMA_NAMES, **family.names}


def gguf_names_of(family: Family) -> TensorNames:
    return {**GGUF_NAMES, **family.gguf_names}
