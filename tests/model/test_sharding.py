"""Stand-ins for the devices of a cluster, which `jax.make_mesh` refuses."""

import itertools
from dataclasses import dataclass

import pytest

from tidar_jax.errors import UsageError
from tidar_jax.model.sharding import arrange


@dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    platform: str
    device_kind: str
    coords: tuple = ()
    core_on_chip: int = 0


def torus(sizes, slices=1):
    places = itertools.product(range(slices), itertools.product(*map(range, sizes)))
    return [Device(i, part, "tpu", "TPU v5p", at) for i, (part, at) in enumerate(places)]


@pytest.mark.parametrize(
    ("devices", "shape"),
    [
        ([Device(i, i // 8, "gpu", "NVIDIA H200") for i in range(16)], (2, 2, 2, 2)),
        (torus((4, 4, 4)), (16, 1, 2, 2)),
        (torus((2, 2, 4), slices=2), (4, 1, 8, 1)),
    ],
    ids=["two GPU nodes", "a torus", "two slices"],
)
def test_only_the_data_axis_crosses_nodes_or_slices(devices, shape):
    grid = arrange(devices, *shape[1:])
    assert grid.shape == shape and set(grid.flat) == set(devices)
    assert all(len({device.slice_index for device in replica.flat}) == 1 for replica in grid)


def test_a_replica_larger_than_a_slice_is_refused():
    with pytest.raises(UsageError, match="there are 4 in a slice"):
        arrange(torus((2, 2, 1), slices=2), 2, 4, 1)
