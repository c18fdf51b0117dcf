"""The least that a step must move: each weight that it uses, once, and its row's cache."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from tidar_jax.bench.compiled.steps import CONTEXT_LEN, DTYPE, StepKind
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import format_of, is_weight
from tidar_jax.model.layer import (
    Experts,
    attention_layers,
    recurrent_layers,
    specs_of,
    weight_specs,
)
from tidar_jax.model.weights import Weights


def bytes_needed(config: BackboneConfig, weights: Weights, kind: StepKind) -> int:
    """Counts the weights as a file stores them, so that a kernel's padding is a cost."""
    backbone, entry_layer, total = weights["backbone"], kind.drafter.entry_layer, 0.0
    for index in range(entry_layer if kind.is_drafting else 0, config.layers):
        tokens = kind.real_tokens + kind.masks * (index >= entry_layer)
        for name, spec in weight_specs(config, index).items():
            size = _stored_bytes(backbone[f"layer_{index}"][name])
            total += size * _share_chosen(spec.active_share, tokens)
        total += _cache_bytes(config, index)
    readout = backbone.get("readout", backbone["embedding"])
    if kind.is_drafting:
        rest = {"drafter": weights["drafter"], "readout": weights.get("shortlist", readout)}
        return round(total + _stored_bytes(rest))
    return round(
        total + _stored_bytes(readout) + _stored_bytes(backbone.get("layer_projection", {}))
    )


def _cache_bytes(config: BackboneConfig, index: int) -> int:
    """Keys and values are read. A recurrent state, in float32, is read and then written."""
    if state := recurrent_layers(config).get(index):
        return 2 * 4 * (math.prod(state.tail) + math.prod(state.matrix or [0]))
    layer = attention_layers(config)[index]
    per_token = 2 * math.prod(layer.kv_shape(config)) * jnp.dtype(DTYPE).itemsize
    return per_token * min(layer.window or CONTEXT_LEN, CONTEXT_LEN)


def experts_chosen(config: BackboneConfig, tokens: int) -> int | None:
    """The most experts that any layer reads for this many tokens, or None if it has none."""
    parts = (spec.feed_forward for spec in specs_of(config))
    experts = (part for part in parts if isinstance(part, Experts))
    chosen = (part.count * _share_chosen(part.per_token / part.count, tokens) for part in experts)
    return max(map(round, chosen), default=None)


def _share_chosen(share_of_one: float, tokens: int) -> float:
    """The expected share of a layer's experts in use, if each token chooses its own at random."""
    return 1 - (1 - share_of_one) ** tokens


def _stored_bytes(tree: Any) -> int:
    def shapes(weight: Any) -> Any:
        format = format_of(weight)
        if format in BLOCK_FORMATS:
            return Quantized.abstract(weight.shape, format)
        return jax.ShapeDtypeStruct(weight.shape, jnp.dtype(format))

    return size_in_bytes(jax.tree.map(shapes, tree, is_leaf=is_weight))


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
