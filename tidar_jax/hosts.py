"""What the processes of one job do together. Each must make the same calls in the same order."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tidar_jax.errors import UsageError


class OtherHostError(UsageError):
    pass


def join(coordinator: str | None, processes: int | None, process: int | None) -> None:
    """Starts `jax.distributed`, which finds what is not given from Slurm, MPI or a TPU pod."""
    # JAX would take SIGTERM for itself; training passes it on through its batches.
    jax.config.update("jax_enable_preemption_service", False)
    detection = None if None in (coordinator, processes, process) else "deactivate"
    try:
        jax.distributed.initialize(
            coordinator, processes, process, cluster_detection_method=detection
        )
    except (ValueError, IndexError) as error:
        raise UsageError(
            f"cannot join the other hosts ({error}); "
            "give --coordinator HOST:PORT, --processes N and --process I"
        ) from None


def is_primary() -> bool:
    return jax.process_index() == 0


def on_any(flag: bool) -> bool:
    return bool(_from_each(np.array(flag)).any())


def same_on_all(text: str) -> bool:
    digests = _from_each(np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8))
    return bool((digests == digests[0]).all())


def meet() -> None:
    """Waits for the other hosts, or fails if one of them has failed inside `together`."""
    if on_any(False):
        raise OtherHostError("another host has stopped; its log gives the cause")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """A mistake that one host finds in here ends them all, and leaves none waiting."""
    try:
        yield
    except (UsageError, OSError) as error:
        if not isinstance(error, OtherHostError):
            on_any(True)
        raise error if isinstance(error, UsageError) else UsageError(str(error)) from None
    meet()


def fetch(tree: Any) -> Any:
    """Whole arrays on every host, wherever their shards are."""

    def whole(array: Any) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(whole, tree)


def _from_each(value: np.ndarray) -> np.ndarray:
    return value[None] if jax.process_count() == 1 else multihost_utils.process_allgather(value)
