"""Stacks the weights of consecutive layers, so that one `lax.scan` runs them all.

A stack is named after its first layer, and its arrays gain a leading axis. Files always store
layers separately. Layers also stay separate on a single CPU, and for decoding on a GPU, where a
scan would copy each layer's weights before using them.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from tidar_jax import device
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import format_of, is_weight
from tidar_jax.model.layer import recurrent_layers, shared_kv_layers, specs_of
from tidar_jax.model.weights import Weights

LAYER_KEY = re.compile(r"(layer|adapters)_(\d+)")


def wanted(decoding: bool) -> bool:
    return device.current().scans_in_decoding if decoding else device.current().scans_layers


def stacks_of(
    config: BackboneConfig,
    backbone: Weights,
    entry_layer: int,
    *,
    decoding: bool,
    uses_fsdp: bool = False,
) -> list[range]:
    """The runs of layers to stack: same parts and formats, and on one side of the entry layer.

    A CPU stacks nothing unless FSDP has sharded the weights, because outside a scan XLA would
    gather all layers at once.
    """
    if not (wanted(decoding) or uses_fsdp):
        return []

    # Each of these leaves arrays of its own for later, which a scan cannot carry.
    alone = {*recurrent_layers(config), *shared_kv_layers(config)}

    def kind(index: int) -> Any:
        spec = specs_of(config)[index]
        if index in alone:
            return None
        formats = jax.tree.map(format_of, backbone[f"layer_{index}"], is_leaf=is_weight)
        return index >= entry_layer, spec.mixer.without_positions(), spec.feed_forward, formats

    indices = sorted(int(found[2]) for found in map(LAYER_KEY.fullmatch, backbone) if found)
    runs = (list(run) for key, run in itertools.groupby(indices, kind) if key)
    return [range(run[0], run[-1] + 1) for run in runs]


def stack(tree: Any, stacks: list[range], join: Callable[..., Any]) -> Any:
    """Stacks the layers found at any depth of `tree`. `join` stacks one weight across layers."""

    def stacked(node: Weights) -> Weights:
        if not stacks:
            return node
        result = {k: stack(v, stacks, join) for k, v in node.items() if not LAYER_KEY.fullmatch(k)}
        stacked_layers = {index for layers in stacks for index in layers}
        for name, found in ((name, LAYER_KEY.fullmatch(name)) for name in node):
            if found and int(found[2]) not in stacked_layers:
                result[name] = node[name]
        for prefix, layers in itertools.product(("layer", "adapters"), stacks):
            if f"{prefix}_{layers[0]}" in node:
                members = (node[f"{prefix}_{index}"] for index in layers)
                result[f"{prefix}_{layers[0]}"] = jax.tree.map(join, *members, is_leaf=is_weight)
        return result

    return _each_dictionary(stacked, tree)


def unstack(tree: Any, stacks: list[range], split: Callable[[Any], list[Any]]) -> Any:
    """The inverse of `stack`. `split` takes one stacked weight, and returns it per layer."""

    def unstacked(node: Weights) -> Weights:
        result = {}
        for name, value in node.items():
            found = LAYER_KEY.fullmatch(name)
            if found and any(int(found[2]) in layers for layers in stacks):
                parts = {key: split(weight) for key, weight in value.items()}
                for offset, weights in enumerate(zip(*parts.values(), strict=True)):
                    layer = f"{found[1]}_{int(found[2]) + offset}"
                    result[layer] = dict(zip(parts, weights, strict=True))
            else:
                result[name] = unstack(value, stacks, split)
        return result

    return _each_dictionary(unstacked, tree)


def join(*layers: jax.Array) -> jax.Array:
    """Stacks arrays and frees the inputs, so that only one stack at a time is held twice."""
    stacked = _stack_on(with_layers(layers[0].sharding))(layers)
    for layer in layers:
        layer.delete()
    return stacked


def split(stacked: jax.Array) -> list[jax.Array]:
    return _unstack_on(_of_one_layer(stacked))(stacked)


def split_to_host(stacked: jax.Array) -> list[jax.Array]:
    """Splits a stack into host memory, so that the devices never hold the state twice."""
    host = _of_one_layer(stacked).with_memory_kind("pinned_host")
    return jax.block_until_ready(jax.device_put(split(stacked), host))


def _of_one_layer(stacked: Any) -> NamedSharding:
    return NamedSharding(stacked.sharding.mesh, PartitionSpec(*stacked.sharding.spec[1:]))


@functools.cache
def _unstack_on(where: NamedSharding) -> Callable[..., list[jax.Array]]:
    return jax.jit(lambda stacked: list(stacked), out_shardings=where)


@functools.cache
def _stack_on(where: NamedSharding) -> Callable[..., jax.Array]:
    return jax.jit(jnp.stack, out_shardings=where)


def stacked_shape(*shapes: Any) -> jax.ShapeDtypeStruct:
    first = shapes[0]
    where = first.sharding and with_layers(first.sharding)
    return jax.ShapeDtypeStruct((len(shapes), *first.shape), first.dtype, sharding=where)


def with_layers(where: Any) -> NamedSharding:
    return NamedSharding(where.mesh, PartitionSpec(None, *where.spec))


def stack_size(layer: Weights) -> int | None:
    """The number of layers in a stack, or None for an unstacked layer."""
    shape = layer["attention_norm"].shape
    return shape[0] if len(shape) == 2 else None


def _each_dictionary(function: Callable[[Weights], Weights], tree: Any) -> Any:
    def visit(node: Any) -> Any:
        return function(node) if isinstance(node, dict) else node

    return jax.tree.map(visit, tree, is_leaf=lambda node: not isinstance(node, tuple))
