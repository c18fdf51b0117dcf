"""Coordinates the processes of a multi-host job. All must make the same calls in the same order."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tidar_jax.errors import UsageError


class OtherHostError(UsageError):
    pass


def join(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Starts `jax.distributed`, which detects missing arguments from Slurm, MPI or a TPU pod."""
    # JAX would handle SIGTERM itself. Training instead tells all hosts through its batches.
    jax.config.update("jax_enable_preemption_service", False)
    detection = None if None in (coordinator, processes, process) else "deactivate"
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            local_gpus(os.environ),
            cluster_detection_method=detection,
        )
    except (ValueError, IndexError) as error:
        raise UsageError(
            f"cannot join the other hosts ({error}); "
            "give --coordinator HOST:PORT, --processes N and --process I"
        ) from None


def local_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This Slurm task's share of the visible GPUs, or None to leave the choice to JAX.

    JAX would take only one GPU per task, leaving the others idle on a node with fewer tasks than
    GPUs.
    """
    visible = len(list(filter(None, environment.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    by_node = environment.get("SLURM_STEP_TASKS_PER_NODE")
    # The ranks of mpirun inherit the variables of its launcher, which is one task on each node.
    under_mpirun = "OMPI_COMM_WORLD_SIZE" in environment
    if not (visible and by_node) or under_mpirun or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", by_node)  # "2(x3),1" is 2, 2, 2, 1
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    tasks, task = counts[int(environment["SLURM_NODEID"])], int(environment["SLURM_LOCALID"])
    if visible < tasks or "SLURM_GPUS_PER_TASK" in environment:  # only this task's GPUs are visible
        return list(range(visible))
    return list(range(task * visible // tasks, (task + 1) * visible // tasks))


def is_primary() -> bool:
    return jax.process_index() == 0


def on_any(flag: bool) -> bool:
    return bool(_from_each(np.array(flag)).any())


def same_on_all(text: str) -> bool:
    digests = _from_each(np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8))
    return bool((digests == digests[0]).all())


def barrier() -> None:
    """Waits for the other hosts, or fails if one of them has failed inside `together`."""
    if on_any(False):
        raise OtherHostError("another host has stopped; its log gives the cause")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Makes a `UsageError` or `OSError` on one host stop all hosts, so none is left waiting."""
    try:
        yield
    except (UsageError, OSError) as error:
        if not isinstance(error, OtherHostError):
            on_any(True)
        raise error if isinstance(error, UsageError) else UsageError(str(error)) from None
    barrier()


def fetch(tree: Any) -> Any:
    """Gathers each array in full on every host, wherever its shards are."""

    def whole(array: Any) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(whole, tree)


def _from_each(value: np.ndarray) -> np.ndarray:
    return value[None] if jax.process_count() == 1 else multihost_utils.process_allgather(value)
