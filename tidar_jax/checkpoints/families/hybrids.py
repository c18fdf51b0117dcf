"""The families that have a recurrent mixer in some layers, and attention in the others."""

import dataclasses
from typing import Any

from tidar_jax.checkpoints.families.attention_only import (
    EIGHT_EXPERTS,
    GRANITE_DEFAULTS,
    GRANITE_NAMES,
    GRANITE_STACKED_NAMES,
    MULTIPLIERS,
    qwen3_experts,
    top_k_experts,
)
from tidar_jax.checkpoints.families.family import (
    FULL,
    RECURRENT,
    STACKED_NAMES,
    Family,
    stack_names,
)
from tidar_jax.errors import UsageError
from tidar_jax.model.layer import Attention, Experts, GatedDeltaNet, Mamba2, Mlp, ShortConvolution
from tidar_jax.model.parts.part import FeedForward, Mixer


def _qwen_mixer(settings: Any, layer: int) -> Mixer:
    if not settings.is_recurrent(layer, (layer + 1) % settings.full_attention_interval > 0):
        return Attention(gated=True)
    if settings.linear_num_value_heads % settings.linear_num_key_heads:
        raise UsageError("linear_num_key_heads does not divide linear_num_value_heads")
    return GatedDeltaNet(
        heads=settings.linear_num_value_heads,
        key_heads=settings.linear_num_key_heads,
        key_dim=settings.linear_key_head_dim,
        value_dim=settings.linear_value_head_dim,
        taps=settings.linear_conv_kernel_dim,
    )


def _qwen3_5_experts(settings: Any, layer: int) -> FeedForward:
    """Unlike Qwen3-Next's, they are in every layer and their weights always sum to 1."""
    counts = (settings.num_local_experts, settings.num_experts_per_tok)
    shared = settings.shared_expert_intermediate_size
    return Experts(
        *counts, settings.moe_intermediate_size, shared_width=shared, shared_gated=shared > 0
    )


def _lfm2_mixer(settings: Any, layer: int) -> Mixer:
    with_attention = settings.full_attn_idxs
    if not settings.is_recurrent(layer, with_attention is not None and layer not in with_attention):
        return Attention()
    return ShortConvolution(taps=settings.conv_L_cache, bias=settings.conv_bias)


def _lfm2_mlp_width(settings: Any) -> int:
    """The config may give the width of an MLP with two matrices, and this one has three."""
    if not settings.block_auto_adjust_ff_dim:
        return settings.intermediate_size
    width, multiple = 2 * settings.intermediate_size // 3, settings.block_multiple_of
    if settings.block_ffn_dim_multiplier is None:
        return width
    return -(-int(settings.block_ffn_dim_multiplier * width) // multiple) * multiple


def _lfm2_experts(settings: Any, layer: int) -> FeedForward:
    if layer < settings.num_dense_layers:
        return Mlp()
    return Experts(
        settings.num_local_experts,
        settings.num_experts_per_tok,
        settings.moe_intermediate_size,
        normalize=settings.norm_topk_prob,
        scoring="sigmoid",
        selection_bias=settings.use_expert_bias,
        routed_scale=settings.routed_scaling_factor,
    )


def _granite_mixer(settings: Any, layer: int) -> Mixer:
    if not settings.is_recurrent(layer, True):
        return Attention(rotary=settings.position_embedding_type == "rope")
    heads, values = settings.mamba_n_heads, settings.mamba_expand * settings.hidden_size
    if values % heads or settings.mamba_d_head not in ("auto", values // heads):
        raise UsageError("mamba_n_heads * mamba_d_head must equal mamba_expand * hidden_size")
    if heads % settings.mamba_n_groups:
        raise UsageError("mamba_n_groups does not divide mamba_n_heads")
    return Mamba2(
        heads=heads,
        key_heads=settings.mamba_n_groups,
        key_dim=settings.mamba_d_state,
        value_dim=values // heads,
        taps=settings.mamba_d_conv,
        convolution_bias=settings.mamba_conv_bias,
        projection_bias=settings.mamba_proj_bias,
    )


def _granite_feed_forward(settings: Any, layer: int) -> FeedForward:
    """Without experts, the shared expert is the MLP."""
    return top_k_experts(settings, layer) if settings.num_local_experts else Mlp()


def _granite_mlp_width(settings: Any) -> int:
    has_experts = settings.num_local_experts > 0
    return settings.intermediate_size if has_experts else settings.shared_intermediate_size


EXPERT_KEYS = ("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size")
DELTANET_KEYS = (
    *("attention_bias", "layer_types", "full_attention_interval", "partial_rotary_factor"),
    *("linear_num_key_heads", "linear_num_value_heads", "linear_conv_kernel_dim"),
    *("linear_key_head_dim", "linear_value_head_dim"),
)
DELTANET_DEFAULTS = {
    **{"max_position_embeddings": 32768, "num_key_value_heads": 4},
    **{"head_dim": 256, "partial_rotary_factor": 0.25},
}
QWEN_EXPERTS_DEFAULTS = DELTANET_DEFAULTS | {
    **{"num_key_value_heads": 2, "intermediate_size": 5632},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}
QWEN3_5 = Family(
    "Qwen3_5ForCausalLM",
    gguf=("qwen35",),
    reads=(*DELTANET_KEYS, "mrope_section"),
    defaults=DELTANET_DEFAULTS,
    always={"query_key_norm": True},
    mixer=_qwen_mixer,
    layer_types={FULL: FULL, RECURRENT: RECURRENT},
    gguf_names={"mlp_norm": "post_attention_norm"},
    norm_offset=1.0,
)

CONVOLUTION_KEYS = ("layer_types", "conv_L_cache", "conv_bias")
LFM2_DEFAULTS = {
    **{"max_position_embeddings": 128_000, "num_key_value_heads": 8},
    **{"rope_theta": 1e6, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
}
LFM2_ALIASES = {"norm_eps": "rms_norm_eps", "tie_embedding": "tie_word_embeddings"}
LFM2_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
LFM2 = Family(
    "Lfm2ForCausalLM",
    gguf=("lfm2",),
    reads=(
        *(*CONVOLUTION_KEYS, "full_attn_idxs"),
        *("block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    ),
    aliases=LFM2_ALIASES | {"block_ff_dim": "intermediate_size"},
    defaults=LFM2_DEFAULTS | {"intermediate_size": 12288, "block_ffn_dim_multiplier": 1.0},
    always={"query_key_norm": True},
    mixer=_lfm2_mixer,
    mlp_width=_lfm2_mlp_width,
    layer_types={FULL: FULL, "conv": RECURRENT},
    names={
        **{"final_norm": "model.embedding_norm", "output": "self_attn.out_proj"},
        **{"attention_norm": "operator_norm", "mlp_norm": "ffn_norm"},
        **{"query_norm": "self_attn.q_layernorm", "key_norm": "self_attn.k_layernorm"},
        **{ours: f"feed_forward.{theirs}" for ours, theirs in LFM2_MATRICES.items()},
    },
    gguf_names={"final_norm": "token_embd_norm"},
)

FAMILIES = {
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": dataclasses.replace(
        QWEN3_5,
        architecture="Qwen3_5MoeForCausalLM",
        gguf=("qwen35moe",),
        reads=(*QWEN3_5.reads, *EXPERT_KEYS, "shared_expert_intermediate_size"),
        defaults=QWEN_EXPERTS_DEFAULTS | {"num_local_experts": 256, "num_experts_per_tok": 8},
        feed_forward=_qwen3_5_experts,
        mlp_width=lambda settings: settings.moe_intermediate_size,
        stacked_names=STACKED_NAMES,
    ),
    "qwen3_next": dataclasses.replace(
        QWEN3_5,
        architecture="Qwen3NextForCausalLM",
        gguf=("qwen3next",),
        reads=(
            *(*DELTANET_KEYS, *EXPERT_KEYS, "shared_expert_intermediate_size"),
            *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
        ),
        defaults=QWEN_EXPERTS_DEFAULTS
        | {"num_local_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
        feed_forward=qwen3_experts,
        names=dict.fromkeys(("mixer_in", "mixer_gate"), "linear_attn.in_proj_qkvz")
        | dict.fromkeys(("mixer_beta", "mixer_step"), "linear_attn.in_proj_ba"),
        gguf_names={**QWEN3_5.gguf_names, "mixer_beta": "ssm_ba", "mixer_step": "ssm_ba"},
        stacked_names=STACKED_NAMES,
    ),
    "lfm2": LFM2,
    "lfm2_moe": dataclasses.replace(
        LFM2,
        architecture="Lfm2MoeForCausalLM",
        gguf=("lfm2moe",),
        reads=(
            *(*CONVOLUTION_KEYS, *EXPERT_KEYS, "num_dense_layers"),
            *("norm_topk_prob", "use_expert_bias", "routed_scaling_factor"),
        ),
        aliases=LFM2_ALIASES,
        defaults=LFM2_DEFAULTS
        | {"num_local_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True}
        | {"moe_intermediate_size": 1792},
        feed_forward=_lfm2_experts,
        mlp_width=Family.mlp_width,
        names={
            **LFM2.names,
            **{"router": "feed_forward.gate", "selection_bias": "feed_forward.expert_bias"},
            **{f"expert_{n}": f"feed_forward.experts.{{}}.{w}" for n, w in LFM2_MATRICES.items()},
        },
        stacked_names=stack_names(
            *(f"feed_forward.{n}" for n in ("gate", "experts.gate_up_proj", "experts.down_proj"))
        ),
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        gguf=("granitehybrid",),
        gguf_interleaves=True,
        reads=(
            *("attention_bias", "layer_types", "position_embedding_type", *MULTIPLIERS),
            *(*EIGHT_EXPERTS, "shared_intermediate_size"),
            *("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv"),
            *("mamba_expand", "mamba_conv_bias", "mamba_proj_bias"),
        ),
        aliases={"layers_block_type": "layer_types"},
        defaults=GRANITE_DEFAULTS | EIGHT_EXPERTS | {"shared_intermediate_size": 1024},
        mixer=_granite_mixer,
        feed_forward=_granite_feed_forward,
        mlp_width=_granite_mlp_width,
        layer_types={"attention": FULL, "mamba": RECURRENT, FULL: FULL, RECURRENT: RECURRENT},
        names=GRANITE_NAMES | {n: GRANITE_NAMES[f"shared_{n}"] for n in ("gate", "up", "down")},
        stacked_names=GRANITE_STACKED_NAMES,
    ),
}
