"""The families whose every layer has attention, with heads of one size."""

from typing import Any

from tidar_jax.checkpoints.families.family import STACKED_NAMES, Family, stack_names
from tidar_jax.model.layer import Attention, Experts, Mlp
from tidar_jax.model.parts.part import FeedForward


def top_k_experts(settings: Any, layer: int) -> FeedForward:
    """Builds a Mixtral or Granite expert block. Mixtral renormalises its top-k probabilities, which
    equals Granite's softmax after top-k."""
    sizes = (settings.num_local_experts, settings.num_experts_per_tok, settings.intermediate_size)
    return Experts(*sizes, shared_width=settings.shared_intermediate_size)


def qwen3_experts(settings: Any, layer: int) -> FeedForward:
    is_dense = layer in settings.mlp_only_layers or (layer + 1) % settings.decoder_sparse_step
    if is_dense or not settings.num_local_experts:
        return Mlp()
    counts = (settings.num_local_experts, settings.num_experts_per_tok)
    return Experts(
        *counts,
        settings.moe_intermediate_size,
        normalize=settings.norm_topk_prob,
        shared_width=settings.shared_expert_intermediate_size,
        shared_gated=settings.shared_expert_intermediate_size > 0,
    )


def _clamped_experts(settings: Any, layer: int) -> FeedForward:
    sizes = (settings.num_local_experts, settings.num_experts_per_tok, settings.intermediate_size)
    return Experts(
        *sizes, biased=True, clamp=settings.swiglu_limit, sharpness=settings.swiglu_alpha
    )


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


GRANITE_NAMES = {
    **stack_names(
        *(f"block_sparse_moe.{n}" for n in ("router.layer", "input_linear", "output_linear"))
    ),
    **dict.fromkeys(("shared_gate", "shared_up"), "shared_mlp.input_linear"),
    "shared_down": "shared_mlp.output_linear",
}
GRANITE_STACKED_NAMES = stack_names(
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
        feed_forward=top_k_experts,
        names=GRANITE_NAMES,
        stacked_names=GRANITE_STACKED_NAMES,
    ),
    "granitemoeshared": Family(
        "GraniteMoeSharedForCausalLM",
        gguf=("granitemoe", "granite"),
        gguf_interleaves=True,
        reads=("attention_bias", *MULTIPLIERS, *EIGHT_EXPERTS, "shared_intermediate_size"),
        defaults=GRANITE_DEFAULTS | EIGHT_EXPERTS,
        feed_forward=top_k_experts,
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
        feed_forward=top_k_experts,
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
        feed_forward=qwen3_experts,
        stacked_names=STACKED_NAMES,
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        gguf=("gpt-oss",),
        reads=(
            *("attention_bias", "sliding_window", "layer_types", "num_experts", *EIGHT_EXPERTS),
            *("swiglu_limit", "swiglu_alpha"),
        ),
        defaults={
            **{"max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64},
            **{"num_local_experts": 128, "num_experts_per_tok": 4, "attention_bias": True},
            **{"sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150_000.0},
            "rope_parameters": {
                **{"rope_type": "yarn", "factor": 32.0, "truncate": False},
                "original_max_position_embeddings": 4096,
            },
        },
        mixer=lambda settings, layer: Attention(window=settings.window(layer), sinks=True),
        feed_forward=_clamped_experts,
        slides=lambda settings, layer: layer % 2 == 0,
        names={"router": "mlp.router"}
        | {f"expert_{name}": f"mlp.experts.{name}" for name in ("gate", "up", "down")},
        interleaves_experts=True,
        gguf_names={"mlp_norm": "post_attention_norm"},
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
