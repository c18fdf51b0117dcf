"""The tensors that a GGUF file fuses, orders or shapes differently from our weights."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from tidar_jax.checkpoints.families import Family
from tidar_jax.checkpoints.gguf.gguf_file import Tensor
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred, floats
from tidar_jax.model.layer import Attention, GatedDeltaNet, Mamba2, specs_of, weight_specs
from tidar_jax.model.parts.recurrent import RecurrentMixer

ROTATED = ("attn_q", "attn_k")
FUSED = {
    "attn_qkv": ("query", "key", "value"),
    "ffn_up": ("gate", "up"),
    "attn_qkv_gate": ("mixer_in", "mixer_gate"),
    "ssm_beta_alpha": ("mixer_beta", "mixer_step"),
}
"""Tensors that may hold several projections, one after another. A fused MLP has no ffn_gate."""
CONVOLUTIONS = ("ssm_conv1d.weight", "shortconv.conv.weight")
SHARED_KV_MODULES = ("attn_k", "attn_v", "attn_k_norm")
"""A file may have these in a layer that reads another's keys and values, and so never uses them."""


def unfused(found: dict[str, Tensor], config: BackboneConfig, path: Path) -> dict[str, Tensor]:
    """Splits fused tensors into one per projection. Any layer's weights or biases may be fused."""
    result, layers = dict(found), [weight_specs(config, at) for at in range(config.layers)]
    for layer, fused, kind in itertools.product(range(config.layers), FUSED, ("weight", "bias")):
        name = f"blk.{layer}.{fused}.{kind}"
        specs = [layers[layer][part] for part in FUSED[fused] if part in layers[layer]]
        parts = {f"blk.{layer}.{spec.gguf_name}.{kind}": spec.shape[0] for spec in specs}
        if not parts or name not in found or any(part in found for part in parts if part != name):
            continue
        (wanted, rows), mixer = (sum(parts.values()), found[name].shape[0]), _mixer(name, config)
        if fused == "attn_qkv" and mixer.kv_layer is not None:  # its keys and values are unused
            rows = min(rows, wanted)
        if rows != wanted:
            if name in parts:  # it is not fused, and its neighbour is missing
                continue
            raise UsageError(f"{path} has {name} with {rows} rows; its config implies {wanted}")
        tensor, start = result.pop(name), 0
        for part, count in parts.items():
            result[part], start = tensor.rows(start, count), start + count
    return result


def without_unused(found: dict[str, Tensor], config: BackboneConfig) -> dict[str, Tensor]:
    unused = {
        f"blk.{index}.{module}.weight"
        for index, spec in enumerate(specs_of(config))
        if isinstance(spec.mixer, Attention) and spec.mixer.kv_layer is not None
        for module in SHARED_KV_MODULES
    }
    return {name: found[name] for name in found if name not in unused}


def row_order(family: Family, name: str, config: BackboneConfig, rows: int) -> np.ndarray | None:
    """Returns our row index for each row of the file's tensor, or None if the order is the same."""
    module, mixer = name.split(".")[-2], _mixer(name, config)
    if family.gguf_interleaves and module in ROTATED:
        return np.arange(rows).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
    if isinstance(mixer, GatedDeltaNet) and module in ("ssm_in", "ssm_ba"):
        # Qwen3-Next's fused projections are ordered first by their key head.
        keys, values = mixer.key_heads * mixer.key_dim, mixer.heads * mixer.value_dim
        cuts = np.cumsum([keys, keys, values] if module == "ssm_in" else [mixer.heads])
        projections = np.split(np.arange(rows), cuts)
        return np.hstack([part.reshape(mixer.key_heads, -1) for part in projections]).ravel()
    return None


def shape_in_file(name: str, shape: tuple[int, ...], config: BackboneConfig) -> tuple[int, ...]:
    """Returns the shape that llama.cpp expects of a tensor that has our `shape`."""
    mixer = _mixer(name, config)
    if isinstance(mixer, RecurrentMixer) and name.endswith(CONVOLUTIONS):
        recurrence = mixer.recurrence(config)
        return recurrence.channels, recurrence.taps
    if isinstance(mixer, Mamba2) and name.endswith(("ssm_a", "ssm_d")):
        return (*shape, 1)
    if isinstance(mixer, Mamba2) and name.endswith("ssm_norm.weight"):
        return mixer.key_heads, shape[0] // mixer.key_heads
    return shape[1:] if name.endswith("ffn_gate_inp_shexp.weight") else shape


def in_our_shape(
    name: str, tensor: Deferred, shape: tuple[int, ...], config: BackboneConfig, path: Path
) -> Deferred:
    """The inverse of `in_file_shape`."""
    if (expected := shape_in_file(name, shape, config)) == shape:
        return tensor
    # The converter keeps some axes of size 1, and the quantiser drops them.
    if [n for n in tensor.shape if n > 1] != [n for n in expected if n > 1]:
        raise UsageError(
            f"{path} has {name} of shape {tensor.shape}; its config implies {expected}"
        )

    def read() -> np.ndarray:
        values = floats(tensor).astype(np.float32).reshape(expected)
        if not np.isfinite(values).all():
            raise UsageError(f"{path} is damaged: {name} is not finite")
        return (values.T if name.endswith(CONVOLUTIONS) else values).reshape(shape)

    return Deferred(shape, "float32", read)


def in_file_shape(name: str, weight: Any, config: BackboneConfig) -> Any:
    if (shape := shape_in_file(name, weight.shape, config)) == weight.shape:
        return weight
    values = floats(weight)
    return values.reshape(shape[::-1]).T if name.endswith(CONVOLUTIONS) else values.reshape(shape)


def _mixer(name: str, config: BackboneConfig) -> Any:
    """Returns the mixer of the layer that has this tensor, or None if it is not in a layer."""
    prefix, index = name.split(".")[:2]
    return specs_of(config)[int(index)].mixer if prefix == "blk" else None
