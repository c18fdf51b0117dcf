"""Writes the keys of `hf_settings.PartSettings` for a model. The families' entries read them."""

from typing import Any

from tidar_jax.checkpoints.huggingface.hf_settings import Raw
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import (
    Attention,
    Experts,
    ExpertsBesideMlp,
    GatedDeltaNet,
    Mamba2,
    Mlp,
    ShortConvolution,
    specs_of,
)


def part_keys(config: BackboneConfig) -> Raw:
    """Returns all families' keys. Each kind of part is described by its first instance."""
    parts = [part for spec in specs_of(config) for part in spec.parts]
    keys: Raw = {
        "final_logit_softcapping": config.logit_cap,
        "hidden_size_per_layer_input": config.layer_embedding_width,
        "vocab_size_per_layer_input": config.vocab_size,
        "block_auto_adjust_ff_dim": False,
        "enable_moe_block": any(isinstance(part, ExpertsBesideMlp) for part in parts),
        "num_dense_layers": sum(isinstance(part, Mlp) for part in parts),
        "use_double_wide_mlp": any(map(_has_own_mlp_width, parts)),
    }
    for part in reversed(parts):
        keys |= _keys_of(part, config)
    return keys | _attention_keys([part for part in parts if isinstance(part, Attention)], config)


def _has_own_mlp_width(part: Any) -> bool:
    return bool(part.width if isinstance(part, Mlp) else getattr(part, "mlp_width", None))


def _keys_of(part: Any, config: BackboneConfig) -> Raw:
    if isinstance(part, GatedDeltaNet):
        return {
            "linear_num_value_heads": part.heads,
            "linear_num_key_heads": part.key_heads,
            "linear_key_head_dim": part.key_dim,
            "linear_value_head_dim": part.value_dim,
            "linear_conv_kernel_dim": part.taps,
        }
    if isinstance(part, Mamba2):
        return {
            "mamba_n_heads": part.heads,
            "mamba_n_groups": part.key_heads,
            "mamba_d_state": part.key_dim,
            "mamba_d_head": part.value_dim,
            "mamba_expand": part.heads * part.value_dim // config.width,
            "mamba_d_conv": part.taps,
            "mamba_conv_bias": part.convolution_bias,
            "mamba_proj_bias": part.projection_bias,
        }
    if isinstance(part, ShortConvolution):
        return {"conv_L_cache": part.taps, "conv_bias": part.bias}
    if isinstance(part, Experts):
        return {
            "shared_expert_intermediate_size": part.shared_width,
            "use_expert_bias": part.selection_bias,
            "routed_scaling_factor": part.routed_scale,
            "swiglu_limit": part.clamp,
            "swiglu_alpha": part.sharpness,
        }
    return {}


def _attention_keys(layers: list[Attention], config: BackboneConfig) -> Raw:
    full = next((layer for layer in layers if not layer.window), Attention())
    return {
        "position_embedding_type": "rope" if full.rotary else "nope",
        "global_head_dim": full.head_dim or config.head_dim,
        "num_global_key_value_heads": full.kv_heads or config.kv_heads,
        "attention_k_eq_v": full.keys_as_values,
        "num_kv_shared_layers": sum(layer.kv_layer is not None for layer in layers),
    }
