"""The mesh, and the one table that maps the model's logical axes onto it."""

from typing import Any

import flax.linen as nn
import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig

Rules = tuple[tuple[str, Any], ...]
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


def rules_for(config: BackboneConfig, mesh: Mesh) -> Rules:
    """Logical axis to mesh axis. A size that does not divide is refused."""
    table = (
        ("embed", "fsdp", "width", config.width),
        ("heads", "tensor", "KV heads", config.kv_heads),
        ("mlp", "tensor", "MLP width", config.mlp_width),
        ("vocab", "tensor", "vocabulary", config.vocab_size),
    )
    for _, axis, what, size in table:
        if size % mesh.shape[axis]:
            raise UsageError(
                f"mesh.{axis} {mesh.shape[axis]} does not divide the model's {what} ({size})"
            )
    return (("batch", BATCH_AXES), *((logical, axis) for logical, axis, _, _ in table))


def shardings_of(boxed: Any, mesh: Mesh, rules: Rules) -> Any:
    """A sharding for each leaf of a tree whose weights are boxed with their logical axes."""
    return nn.logical_to_mesh_sharding(nn.get_partition_spec(boxed), mesh, rules)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(BATCH_AXES))
