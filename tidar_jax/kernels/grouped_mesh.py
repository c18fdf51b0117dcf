"""The grouped product on several devices. Each device multiplies by its own part of the experts.

XLA cannot partition loops that pick an expert by index, and would gather every expert on every
device. So the split is written out. What happens on a mesh axis depends on what it splits:

    it splits                       example               the devices
    the experts and the batch       expert, in training   gather tokens, and scatter the sums back
    the experts' width and batch    fsdp, in training     gather their own experts' matrices
    the experts or their width      all, in decoding      add up their partial outputs
    the batch                       data                  work independently

A device gets all the tokens of its group, and skips those that chose none of its experts. So the
shapes do not depend on the routing, and no token is dropped.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.quantized import Quantized

MeshAxes = tuple[str, ...]


class ColumnRange(struct.PyTreeNode):
    """A device's columns of a quantised stack that stays whole, since a split would cut a block."""

    stack: Quantized
    start: Int[Array, ""]
    size: int = struct.field(pytree_node=False)


def split_over_mesh(
    product: Callable[..., Array],
    x: Float[Array, "batch tokens width"],
    chosen: Int[Array, "batch tokens per_token"],
    weights: Float[Array, "batch tokens per_token"],
    gate: Any,
    up: Any,
    down: Any,
    biases: Any,
) -> Float[Array, "batch tokens width"]:
    """Runs `product` on each device's part of the other arguments, and adds up the results.

    `product` must skip a chosen expert whose number equals the count of the experts that it gets.
    """
    batch_axes = _mesh_axes("batch")
    if len(x) % _devices(batch_axes):
        batch_axes = ()
    expert_axes = _mesh_axes("expert")
    width_axes = tuple(axis for axis in _mesh_axes("expert_mlp") if axis not in batch_axes)
    token_axes = tuple(axis for axis in expert_axes if axis in batch_axes)
    summed_axes = tuple(axis for axis in (*expert_axes, *width_axes) if axis not in token_axes)
    cuts_a_block = isinstance(down, Quantized) and down.words.shape[2] % _devices(width_axes) != 0

    def on_one_device(
        x: Array, chosen: Array, weights: Array, gate: Any, up: Any, down: Any, biases: Any
    ) -> Array:
        local_experts, local_width, _ = gate.shape
        if token_axes:
            x, chosen, weights = jax.lax.all_gather((x, chosen, weights), token_axes, tiled=True)
        if expert_axes:
            chosen -= local_experts * jax.lax.axis_index(expert_axes)
            chosen = jnp.where((chosen >= 0) & (chosen < local_experts), chosen, local_experts)
        if cuts_a_block:
            down = ColumnRange(down, local_width * jax.lax.axis_index(width_axes), local_width)
        output = product(x, chosen, weights, gate, up, down, biases)
        if token_axes:
            output = jax.lax.psum_scatter(output, token_axes, tiled=True)
        return jax.lax.psum(output, summed_axes)

    by_batch, by_outputs = PartitionSpec(batch_axes), PartitionSpec(expert_axes, width_axes)
    by_inputs = PartitionSpec(expert_axes, None, () if cuts_a_block else width_axes)
    return jax.shard_map(
        on_one_device,
        in_specs=(by_batch, by_batch, by_batch, by_outputs, by_outputs, by_inputs, by_outputs),
        out_specs=by_batch,
        check_vma=False,
    )(x, chosen, weights, gate, up, down, biases)


def _mesh_axes(logical_axis: str) -> MeshAxes:
    """The mesh axes of more than one device that split a logical axis."""
    [axes] = nn.logical_to_mesh_axes((logical_axis,)) or [None]
    axes = (axes,) if isinstance(axes, str) else axes or ()
    return tuple(axis for axis in axes if _devices((axis,)) > 1)


def _devices(axes: MeshAxes) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)
