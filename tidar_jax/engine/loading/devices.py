"""Decides which devices hold a model, and copies a loaded model to others."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, NamedSharding

from tidar_jax.errors import UsageError, validated
from tidar_jax.model.params import Params
from tidar_jax.model.sharding import MeshSection, make_mesh


class Placement(NamedTuple):
    """A mesh, or one device. With neither, the model goes to JAX's default device."""

    mesh: Mesh | None = None
    device: jax.Device | None = None


def placement(devices: Any, mesh: Mapping[str, int] | None) -> Placement:
    """Checks and combines these two arguments of `load`."""
    sizes = None if mesh is None else validated(MeshSection, mesh, "mesh.")
    if devices is None:
        return Placement(make_mesh(**sizes.model_dump()) if sizes else None)
    chosen = _local_devices(devices)
    # Splitting each row's work is the one layout in which more devices make a step faster.
    sizes = sizes or MeshSection(tensor=len(chosen))
    built = make_mesh(devices=chosen, **sizes.model_dump())
    return Placement(built) if built.size > 1 else Placement(device=chosen[0])


def replica_groups(count: int) -> list[list[jax.Device]]:
    """Divides the local devices evenly. Neighbours stay together, since their links are fastest."""
    devices = jax.local_devices()
    if len(devices) % count:
        advice = f"; JAX_NUM_CPU_DEVICES={count} makes more" * (devices[0].platform == "cpu")
        raise UsageError(
            f"{count} replicas need a multiple of {count} devices, "
            f"and this process has {len(devices)}{advice}"
        )
    size = len(devices) // count
    return [devices[at : at + size] for at in range(0, len(devices), size)]


def copied_to(params: Params, devices: Sequence[jax.Device]) -> Params:
    """The same weights on as many other devices. No file is read, and nothing quantised, again."""
    if params.mesh is None:
        [device] = devices
        return params.replace(weights=jax.device_put(params.weights, device), device=device)
    sizes = {axis: params.mesh.shape[axis] for axis in MeshSection.model_fields}
    mesh = make_mesh(devices=list(devices), **sizes)
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, x.sharding.spec), params.weights)
    return params.replace(weights=jax.device_put(params.weights, shardings), mesh=mesh)


def _local_devices(given: Any) -> list[jax.Device]:
    local, chosen = jax.local_devices(), []
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    for item in given if several else [given]:
        if isinstance(item, Integral) and not isinstance(item, bool):
            if not 0 <= int(item) < len(local):
                raise UsageError(
                    f"devices: there is no device {item}; this process has {len(local)}, "
                    "numbered from 0"
                )
            item = local[int(item)]
        if not isinstance(item, jax.Device) or item not in local:
            raise UsageError(
                f"devices: {item!r} is neither one of jax.local_devices() nor an index into them"
            )
        if item in chosen:
            raise UsageError(f"devices: device {local.index(item)} is given twice")
        chosen.append(item)
    if not chosen:
        raise UsageError("devices: give at least one, or None for JAX's default device")
    return chosen
