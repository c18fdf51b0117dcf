"""The order of Gated DeltaNet's value heads.

Checkpoints group them by their key head: 0 0 1 1. llama.cpp's converter tiles Qwen3.5's: 0 1 0 1.
A model runs in the order that it was loaded in, and only an export reorders its weights.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from tidar_jax.checkpoints.families import FAMILIES
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred, fetch, floats, format_of
from tidar_jax.model.layer import GatedDeltaNet, LayerSpec, specs_of
from tidar_jax.model.weights import Weights

TILED = ("qwen35", "qwen35moe")
"""The GGUF architectures whose heads are tiled."""


def with_order(config: BackboneConfig, tiled: bool) -> BackboneConfig:
    """Sets the order in each layer where the two differ."""

    def changed(spec: LayerSpec) -> LayerSpec:
        mixer = spec.mixer
        if not isinstance(mixer, GatedDeltaNet) or mixer.key_heads in (1, mixer.heads):
            return spec
        return dataclasses.replace(spec, mixer=dataclasses.replace(mixer, tiled_heads=tiled))

    return dataclasses.replace(config, layer_specs=tuple(map(changed, config.layer_specs)))


def for_gguf(model: StoredModel) -> StoredModel:
    """Call it before quantising, since it moves the columns of a matrix."""
    family = FAMILIES.get(str(model.config.family))
    return reordered(model, tiled=bool(family and {*family.gguf} & {*TILED}))


def reordered(model: StoredModel, tiled: bool) -> StoredModel:
    config, backbone = with_order(model.config, tiled), dict(model.backbone)
    for index, (old, new) in enumerate(zip(specs_of(model.config), specs_of(config), strict=True)):
        if old != new and isinstance(new.mixer, GatedDeltaNet):
            backbone[f"layer_{index}"] = _layer(backbone[f"layer_{index}"], new.mixer)
    return dataclasses.replace(model, config=config, backbone=backbone)


def _layer(weights: Weights, mixer: GatedDeltaNet) -> Weights:
    """Returns a layer's weights in the order of `mixer`, from those in the other order."""
    grid = (mixer.key_heads, -1) if mixer.tiled_heads else (-1, mixer.key_heads)
    heads = np.arange(mixer.heads).reshape(grid).T.ravel()
    values = np.arange(mixer.heads * mixer.value_dim).reshape(mixer.heads, -1)[heads].ravel()
    queries_and_keys = 2 * mixer.key_heads * mixer.key_dim
    channels = np.concatenate([np.arange(queries_and_keys), queries_and_keys + values])
    rows = {
        **dict.fromkeys(("mixer_beta", "mixer_step", "step_offset", "decay_rate"), heads),
        **{"mixer_in": channels, "mixer_gate": values},
        "convolution": np.arange(mixer.taps * len(channels)).reshape(mixer.taps, -1)[:, channels],
    }

    def moved(weight: Any, order: np.ndarray) -> Any:
        return fetch(weight)[order.ravel()]

    result = dict(weights)
    for name, order in rows.items():
        read = functools.partial(moved, weights[name], order)
        result[name] = Deferred(weights[name].shape, format_of(weights[name]), read)
    out = weights["mixer_out"]
    format = "float32" if format_of(out) in BLOCK_FORMATS else format_of(out)
    return result | {"mixer_out": Deferred(out.shape, format, lambda: floats(out)[:, values])}
