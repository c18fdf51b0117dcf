"""The mesh, and the one table that maps the model's logical axes onto it."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tidar_jax.errors import UsageError
from tidar_jax.model.transformer import Transformer

log = logging.getLogger(__name__)
BATCH_AXES = ("data", "fsdp")


def make_mesh(fsdp: int, tensor: int) -> Mesh:
    """A data x FSDP x tensor mesh; the data axis takes the devices that are left."""
    devices, needed = jax.device_count(), fsdp * tensor
    if devices % needed:
        raise UsageError(
            f"mesh.fsdp {fsdp} x mesh.tensor {tensor} needs a multiple of {needed} devices, "
            f"and there are {devices}"
        )
    # Under Explicit axes, the default, logical constraints fail inside Linen's transforms.
    return jax.make_mesh(
        (devices // needed, fsdp, tensor), (*BATCH_AXES, "tensor"), (AxisType.Auto,) * 3
    )


@contextlib.contextmanager
def on_mesh(mesh: Mesh, module: Transformer) -> Iterator[None]:
    """Maps logical axes to mesh axes. A size that does not divide is replicated, with a notice."""
    config = module.config
    table = (
        ("embed", "fsdp", "width", config.width),
        ("heads", "tensor", "KV heads", config.kv_heads),
        ("mlp", "tensor", "MLP width", config.mlp_width),
        ("vocab", "tensor", "vocabulary", config.vocab_size),
        ("draft_head", "tensor", "drafter's head width", module.drafting.head_width),
    )
    rules: list[tuple[str, Any]] = [("batch", BATCH_AXES)]
    for logical, axis, what, size in table:
        if size % mesh.shape[axis]:
            notice = "mesh.%s %d does not divide the %s (%d), so that dimension is replicated"
            log.warning(notice, axis, mesh.shape[axis], what, size)
        else:
            rules.append((logical, axis))
    with jax.set_mesh(mesh), nn.logical_axis_rules(rules):
        yield


def sharded_shapes(boxed: Any, mesh: Mesh) -> Any:
    """A shape with a sharding for each weight of a tree that is boxed with its logical axes."""

    def shape(box: Any) -> jax.ShapeDtypeStruct:
        where = NamedSharding(mesh, nn.logical_to_mesh_axes(box.names) or PartitionSpec())
        return jax.ShapeDtypeStruct(box.value.shape, box.value.dtype, sharding=where)

    return jax.tree.map(shape, boxed, is_leaf=lambda node: isinstance(node, nn.Partitioned))


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_shards() -> int:
    """How many ways the mesh in use splits a batch."""
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape.get(axis, 1) for axis in BATCH_AXES)
