"""The mesh, and the one table that maps the model's logical axes onto it."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from pydantic import Field

from tidar_jax.errors import Section, UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import axis_size
from tidar_jax.model.layer import attention_layers, weight_specs
from tidar_jax.model.transformer import Transformer

log = logging.getLogger(__name__)
REPLICA_AXES = ("data", "expert")
"""The mesh axes along which all weights except the experts' are replicated."""
BATCH_AXES = (*REPLICA_AXES, "fsdp")


class MeshSection(Section):
    """How to split the work. The batch is split over the devices that are left."""

    fsdp: int = Field(default=1, ge=1)
    """Devices that each hold a part of every weight, and each work on different rows."""
    tensor: int = Field(default=1, ge=1)
    """Devices that share the work on each row, by heads, MLP width and vocabulary."""
    expert: int = Field(default=1, ge=1)
    """Devices that each hold and run some of a mixture's experts. In training, each also works on
    different rows."""


def make_mesh(fsdp: int, tensor: int, devices: list[Any] | None = None, expert: int = 1) -> Mesh:
    """A data x expert x FSDP x tensor mesh. The data axis takes the devices that are left."""
    # Under Explicit axes, logical constraints fail inside Linen's transforms.
    return Mesh(
        arrange(devices or jax.devices(), expert, fsdp, tensor),
        (*BATCH_AXES, "tensor"),
        (AxisType.Auto,) * 4,
    )


def arrange(devices: list[Any], expert: int, fsdp: int, tensor: int) -> np.ndarray:
    """Returns a grid of devices in which only the data axis crosses between a TPU's slices."""
    needed = expert * fsdp * tensor
    # jax.make_mesh refuses several nodes or slices, and a mesh axis that is part of a torus's.
    slices = (
        len({getattr(device, "slice_index", 0) for device in devices})
        if devices[0].platform == "tpu"
        else 1
    )
    if len(devices) // slices % needed:
        sizes = (
            f"mesh.expert {expert} x " * (expert > 1) + f"mesh.fsdp {fsdp} x mesh.tensor {tensor}"
        )
        raise UsageError(
            f"{sizes} needs a multiple of {needed} devices, "
            f"and there are {len(devices) // slices}{' in a slice' if slices > 1 else ''}"
        )
    shape = (len(devices) // slices // needed, expert, fsdp, tensor)
    if slices > 1:
        return mesh_utils.create_hybrid_device_mesh(
            shape, (slices, 1, 1, 1), devices, allow_split_physical_axes=True
        )
    return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)


@contextlib.contextmanager
def on_mesh(mesh: Mesh, module: Transformer) -> Iterator[None]:
    """Maps logical axes to mesh axes. A size that does not divide is replicated, with a notice."""
    if mesh.shape["expert"] > 1 and "expert" not in _layer_axis_sizes(module.config):
        log.warning("The model has no experts, so mesh.expert splits none of its weights")
    for _, axis, what, size in _table(module):
        if size % mesh.shape[axis]:
            notice = "mesh.%s %d does not divide the %s (%d), so that dimension is replicated"
            log.warning(notice, axis, mesh.shape[axis], what, size)
    with jax.set_mesh(mesh), nn.logical_axis_rules(rules(mesh, module)):
        yield


def rules(mesh: Mesh, module: Transformer, batch: int = 0) -> list[tuple[str, Any]]:
    """Returns pairs of a logical axis and its mesh axes. A `batch` that does not divide over the
    devices, as is usual in decoding, is not split: every device then works on all the rows."""
    split: list[tuple[str, Any]] = [
        (name, axis) for name, axis, _, size in _table(module) if not size % mesh.shape[axis]
    ]
    expert_width = _layer_axis_sizes(module.config).get("expert_mlp", 0)
    if not expert_width % (mesh.shape["tensor"] * mesh.shape["fsdp"]):
        # The first rule wins, so FSDP splits an expert by its inner width and not by `embed`.
        # Each device can then run its part, and a decode step gathers no weights.
        split.insert(0, ("expert_mlp", ("tensor", "fsdp")))
    rows = [("batch", BATCH_AXES), ("replica", REPLICA_AXES)]
    return split if batch % (mesh.size // mesh.shape["tensor"]) else [*rows, *split]


def _table(module: Transformer) -> list[tuple[str, str, str, int]]:
    """For each logical axis: its mesh axis, its description in a notice, and its size."""
    config, sizes = module.config, _layer_axis_sizes(module.config)
    drafter = module.drafter.weight_specs(config)
    layer_heads = [layer.kv_shape(config)[0] for layer in attention_layers(config).values()]
    return [
        ("embed", "fsdp", "width", config.width),
        ("heads", "tensor", "KV heads", math.gcd(config.kv_heads, *layer_heads)),
        ("mlp", "tensor", "MLP width", math.gcd(config.mlp_width, sizes.get("mlp", 0))),
        ("expert", "expert", "experts", sizes.get("expert", 0)),
        ("expert_mlp", "tensor", "experts' width", sizes.get("expert_mlp", 0)),
        ("shared_mlp", "tensor", "shared expert's width", sizes.get("shared_mlp", 0)),
        ("vocab", "tensor", "vocabulary", config.vocab_size),
        ("draft_head", "tensor", "drafter's head width", axis_size(drafter, "draft_head")),
    ]


@functools.cache
def _layer_axis_sizes(config: BackboneConfig) -> dict[str | None, int]:
    """The size of each logical axis in the layers. Of several sizes, it is the common divisor."""
    sizes: dict[str | None, int] = {}
    for index in range(config.layers):
        for spec in weight_specs(config, index).values():
            for axis, size in zip(spec.axes, spec.shape, strict=True):
                sizes[axis] = math.gcd(size, sizes.get(axis, 0))
    return sizes


def put(weight: np.ndarray, like: Any) -> jax.Array:
    """Sends each device only its shard of a host array."""
    return jax.make_array_from_callback(
        like.shape, like.sharding, lambda shard: np.array(weight[shard], like.dtype)
    )


def sharded_shapes(boxed: Any, mesh: Mesh) -> Any:
    """Returns each weight's shape and sharding, given weights boxed with their logical axes."""

    def shape(box: Any) -> jax.ShapeDtypeStruct:
        where = NamedSharding(mesh, nn.logical_to_mesh_axes(box.names) or PartitionSpec())
        return jax.ShapeDtypeStruct(box.value.shape, box.value.dtype, sharding=where)

    return jax.tree.map(shape, boxed, is_leaf=lambda node: isinstance(node, nn.Partitioned))


def by_vocabulary(readout: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Shards the output head by vocabulary, and returns it with a function that gathers batch rows.

    Under FSDP, gathering the head would cost more than gathering the tokens. So each device
    computes the logits of its whole group's tokens, for its part of the vocabulary.
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    if sizes.get("fsdp", 1) == 1 or readout.shape[0] % (sizes["fsdp"] * sizes["tensor"]):
        return readout, lambda rows: rows
    split = jax.lax.with_sharding_constraint(readout, PartitionSpec(("tensor", "fsdp")))
    return split, lambda rows: jax.lax.with_sharding_constraint(rows, PartitionSpec(REPLICA_AXES))


def shard_over_replicas(gradient: jax.Array, of_weight: NamedSharding) -> jax.Array:
    """Shards a gradient like its weight, and also over the devices that replicate the weight."""
    mesh, given = of_weight.mesh, [*of_weight.spec, *[None] * gradient.ndim][: gradient.ndim]
    spec = [(axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in given]
    for axis in (axis for axis in BATCH_AXES if not any(axis in axes for axes in spec)):
        for at in reversed(range(gradient.ndim)):
            if not gradient.shape[at] % math.prod(mesh.shape[name] for name in (*spec[at], axis)):
                spec[at] += (axis,)
                break
    return jax.lax.with_sharding_constraint(gradient, NamedSharding(mesh, PartitionSpec(*spec)))


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def batch_shards() -> int:
    """How many ways the mesh in use splits a batch."""
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape.get(axis, 1) for axis in BATCH_AXES)
