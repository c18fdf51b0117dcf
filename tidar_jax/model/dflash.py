"""A DFlash drafter (arXiv 2602.06036): a small transformer that borrows the backbone's embedding.

Its layers run a block, and never the text. A text token's keys and values come from the backbone's
hidden states, joined into one vector that all of its layers share:

    some layers' outputs → join → norm → each layer's key and value → the drafter's own pages
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.kernels.matmul import project
from tidar_jax.model import rope
from tidar_jax.model.cache import Cache
from tidar_jax.model.config import DFlashConfig
from tidar_jax.model.layout import Layout
from tidar_jax.model.weights import Weights, rms_norm

STORE = "drafter"
"""The name of the cache store for its keys and values."""
OWN = "own_"
"""Begins the names of its layers and final norm, which must not pass for the backbone's."""


def context(
    weights: Weights,
    config: DFlashConfig,
    outputs: Float[Array, "layers batch tokens width"],
    rotation: rope.Rotation,
) -> list[tuple[Array, Array]]:
    """For each of its layers, the keys and values of a pass's tokens."""
    network = config.network
    [joined] = project(jnp.concatenate(list(outputs), axis=-1), [weights["join"]])
    joined = rms_norm(joined, network.norm_eps, weights["join_norm"])
    layers = [weights[f"{OWN}layer_{index}"] for index in range(network.layers)]
    # In one call: XLA would run several side by side, on the same cores.
    halves = project(joined, [layer[name] for layer in layers for name in ("key", "value")])
    result = []
    for layer, keys, values in zip(layers, halves[::2], halves[1::2], strict=True):
        keys, values = keys + layer.get("key_bias", 0), values + layer.get("value_bias", 0)
        heads = keys.reshape(*keys.shape[:2], -1, network.head_dim)
        heads = rope.rotate(rms_norm(heads, network.norm_eps, layer["key_norm"]), rotation)
        result.append((heads.reshape(keys.shape), values))
    return result


def write(cache: Cache, layout: Layout, context: list[tuple[Array, Array]], dtype: Any) -> Cache:
    for layer, (keys, values) in enumerate(context):
        cache = cache.write(STORE, layer, layout, keys.astype(dtype), values.astype(dtype))
    return cache


def as_transformer(weights: Weights) -> Weights:
    """From a model's weights, those of the transformer that runs a block."""
    drafter = weights["drafter"]
    own = {name.removeprefix(OWN): drafter[name] for name in drafter if name.startswith(OWN)}
    backbone = own | {"embedding": weights["backbone"]["embedding"]}
    return {"backbone": backbone, "drafter": {"masks": drafter["masks"]}}


def own_shapes(transformer: Weights, config: DFlashConfig) -> Weights:
    """From the shapes of that transformer's weights, those that the drafter holds."""
    backbone, width = transformer["backbone"], config.network.width
    join = jax.ShapeDtypeStruct((width, len(config.target_layers) * width), jnp.float32)
    return {OWN + name: backbone[name] for name in backbone if name != "embedding"} | {
        "join": nn.LogicallyPartitioned(join, ("embed", None)),
        "join_norm": backbone["final_norm"],
    }
