"""The model families, by their `model_type`. Each entry says how one differs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tidar_jax.model.layer import Attention, Experts, Mlp
from tidar_jax.model.parts.part import FeedForward, Mixer

TensorNames = Mapping[str, str]
"""A file's names for our weights. Weights that share a name are fused into one tensor.

The parts of a layer name their own tensors, so a family lists only the names that differ.
"""

LLAMA_NAMES: TensorNames = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "readout": "lm_head",
    "layer": "model.layers.{}",
}
GGUF_NAMES: TensorNames = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "readout": "output",
    "layer": "blk.{}",
}


def _attention(settings: Any, layer: int) -> Mixer:
    return Attention(window=settings.window(layer), rotary=settings.rotates(layer))


def _mlp(settings: Any, layer: int) -> FeedForward:
    return Mlp()


def _experts(settings: Any, layer: int) -> FeedForward:
    """Builds a Mixtral or Granite expert block. Mixtral renormalises its top-k probabilities, which
    equals Granite's softmax after top-k."""
    sizes = (settings.num_local_experts, settings.num_experts_per_tok, settings.intermediate_size)
    return Experts(*sizes, shared_width=settings.shared_intermediate_size)


def _qwen3_experts(settings: Any, layer: int) -> FeedForward:
    is_dense = layer in settings.mlp_only_layers or (layer + 1) % settings.decoder_sparse_step
    if is_dense or not settings.num_local_experts:
        return Mlp()
    counts = (settings.num_local_experts, settings.num_experts_per_tok)
    return Experts(*counts, settings.moe_intermediate_size, normalize=settings.norm_topk_prob)


@dataclass(frozen=True)
class Family:
    architecture: str
    """The model's class name, as listed under `architectures` in `config.json`."""
    gguf: tuple[str, ...] = ()
    """The architecture names that its GGUF files may have. An export uses the first."""
    reads: tuple[str, ...] = ()
    """The keys of `hf_keys.OPTIONAL` that apply to this family."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The defaults in transformers for keys that `config.json` leaves out."""
    always: Mapping[str, Any] = field(default_factory=dict)
    """Fixed values for fields of `BackboneConfig` that no config key sets."""
    mixer: Callable[[Any, int], Mixer] = _attention
    feed_forward: Callable[[Any, int], FeedForward] = _mlp
    """`mixer` and `feed_forward` build a layer's parts from `hf_config.Settings` and its index."""
    slides: Callable[[Any, int], bool] = lambda settings, layer: True
    """Whether a layer has the sliding window, if `layer_types` does not say."""
    names: TensorNames = field(default_factory=dict)
    """The tensor names in published checkpoints and in exports."""
    stacked_names: TensorNames = field(default_factory=dict)
    """The tensor names that differ when transformers 5 saves with `save_original_format=False`."""
    gguf_names: TensorNames = field(default_factory=dict)
    gguf_interleaves: bool = False
    """Whether llama.cpp's RoPE pairs adjacent dimensions, instead of the two halves of a head."""
    scales_embedding: bool = False
    """Whether embeddings are multiplied by the square root of the width."""
    norm_offset: float = 0.0
    """The constant that transformers adds to norm weights. We and GGUF files store the sum."""
    rope_types: tuple[str, ...] = ("linear", "llama3", "yarn", "longrope")
    """The RoPE scaling types that transformers accepts for this family, and so exports may use."""
    in_transformers: bool = True
    """Whether transformers implements it. If not, it is exported as an equivalent family."""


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
MULTIPLIERS = (
    *("attention_multiplier", "embedding_multiplier"),
    *("residual_multiplier", "logits_scaling"),
)
GRANITE_DEFAULTS = {"max_position_embeddings": 2048, "attention_multiplier": 1.0}
EIGHT_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


def _stacks(router: str, gate_and_up: str, down: str) -> TensorNames:
    """Returns the tensor names for a layer whose experts are stored as two stacked tensors."""
    fused = dict.fromkeys(("expert_gate", "expert_up"), gate_and_up)
    return {"router": router, **fused, "expert_down": down}


STACKED_NAMES = _stacks("mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
GRANITE_NAMES = {
    **_stacks(
        *(f"block_sparse_moe.{n}" for n in ("router.layer", "input_linear", "output_linear"))
    ),
    **dict.fromkeys(("shared_gate", "shared_up"), "shared_mlp.input_linear"),
    "shared_down": "shared_mlp.output_linear",
}
GRANITE_STACKED_NAMES = _stacks(
    *(f"block_sparse_moe.{n}" for n in ("router", "experts.gate_up_proj", "experts.down_proj"))
)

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
    "granite": Family(
        "GraniteForCausalLM",
        gguf=("granite",),
        gguf_interleaves=True,
        reads=("attention_bias", "mlp_bias", *MULTIPLIERS),
        defaults=GRANITE_DEFAULTS,
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        gguf=("granitemoe", "granite"),
        gguf_interleaves=True,
        reads=("attention_bias", *MULTIPLIERS, *EIGHT_EXPERTS),
        defaults=GRANITE_DEFAULTS | EIGHT_EXPERTS,
        feed_forward=_experts,
        names=GRANITE_NAMES,
        stacked_names=GRANITE_STACKED_NAMES,
    ),
    "granitemoeshared": Family(
        "GraniteMoeSharedForCausalLM",
        gguf=("granitemoe", "granite"),
        gguf_interleaves=True,
        reads=("attention_bias", *MULTIPLIERS, *EIGHT_EXPERTS, "shared_intermediate_size"),
        defaults=GRANITE_DEFAULTS | EIGHT_EXPERTS,
        feed_forward=_experts,
        names=GRANITE_NAMES,
        stacked_names=GRANITE_STACKED_NAMES,
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        gguf=("llama",),
        gguf_interleaves=True,
        reads=("sliding_window", "num_experts", *EIGHT_EXPERTS),
        defaults={
            **{"max_position_embeddings": 131072, "num_key_value_heads": 8},
            **{"rope_theta": 1e6, "rms_norm_eps": 1e-5, **EIGHT_EXPERTS},
        },
        feed_forward=_experts,
        names={
            "router": "block_sparse_moe.gate",
            "expert_gate": "block_sparse_moe.experts.{}.w1",
            "expert_up": "block_sparse_moe.experts.{}.w3",
            "expert_down": "block_sparse_moe.experts.{}.w2",
        },
        stacked_names=STACKED_NAMES,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        gguf=("qwen3moe",),
        reads=(
            *("attention_bias", "sliding_window", "use_sliding_window"),
            *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
            *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
        ),
        defaults={
            **{**QWEN_DEFAULTS, "num_key_value_heads": 4, "moe_intermediate_size": 768},
            **{"num_local_experts": 128, "num_experts_per_tok": 8},
        },
        always={"query_key_norm": True},
        feed_forward=_qwen3_experts,
        stacked_names=STACKED_NAMES,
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
"""For each multimodal `model_type`: its class name, and its text model's default family."""


def names_of(family: Family) -> TensorNames:
    return {**LLAMA_NAMES, **family.names}


def gguf_names_of(family: Family) -> TensorNames:
    return {**GGUF_NAMES, **family.gguf_names}
