"""Settings that depend on the machine: the default dtype, memory, and the compilation cache."""

import contextlib
import ctypes
import functools
import logging
import math
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from etils import epath

from tidar_jax import device, files
from tidar_jax.errors import UsageError

log = logging.getLogger(__name__)
HOST_CACHE_BYTES, MIN_HOST_CACHE_BYTES = 2 << 30, 256 << 20
PROCESS_BYTES = 1 << 30
"""About what Python, JAX and the compiled programs take."""
CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
GPU_FILES = (Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so"))
"""NVIDIA's driver creates the first file on Linux, and the second under WSL."""
GPU_UNUSED = (
    "this machine has a GPU, and JAX runs on the CPU. Install the extra `cuda`, "
    "or `cuda12` if the driver is older than 580. To stay on the CPU, set JAX_PLATFORMS=cpu"
)
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h


def gpu_unused() -> bool:
    """JAX falls back to the CPU if it lacks CUDA, or if the driver is too old for its CUDA."""
    chosen = jax.config.jax_platforms == "cpu"  # type: ignore[attr-defined]
    chosen |= os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return device.current().is_host and not chosen and any(path.exists() for path in GPU_FILES)


@functools.cache
def _warn_if_gpu_unused() -> None:
    if gpu_unused():
        log.warning("WARNING: %s", GPU_UNUSED)


def compute_dtype(requested: Any) -> Any:
    _warn_if_gpu_unused()
    if requested is None:
        requested = device.current().default_dtype
    for dtype in (jnp.float32, jnp.bfloat16):
        if requested in (dtype.dtype.name, dtype):
            return dtype
    raise UsageError(f"dtype must be 'float32' or 'bfloat16', not {requested!r}")


def cache_budget(devices: Sequence[Any]) -> int:
    """The bytes that the KV cache may take on each device: half of the fullest's free memory."""
    memories = [one.memory_stats() or {} for one in devices]
    if any("bytes_limit" not in stats for stats in memories):
        return HOST_CACHE_BYTES
    return min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in memories) // 2


def host_cache_limit(weights: Any, replicas: int) -> int:
    """The most that each replica's KV cache may take on a CPU: half of the memory that the weights
    leave. What other programs use now is ignored, so that each start gets the same context."""
    weight_bytes = sum(array.nbytes for array in jax.tree.leaves(weights))
    left = (host_memory() - PROCESS_BYTES) // replicas - weight_bytes
    return max(left // 2, MIN_HOST_CACHE_BYTES)


def host_memory() -> int:
    """The machine's memory, or the limit of this process's container if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in CGROUPS.read_text().splitlines() if CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # version 1, or version 2
        # A parent's limit applies too, and a container sees its own group at the root.
        for group in (own := Path(path.lstrip("/")), *own.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((CGROUP_ROOT / controllers / group / name).read_text()))
    return min(limits)


def check_fits(needed: int, what: str, advice: str) -> None:
    """An accelerator reports that it is out of memory, but a host would swap or be killed."""
    if device.current().is_host and needed > (memory := host_memory()):
        raise UsageError(
            f"{what} would take {needed / 1e9:,.0f} GB, and this machine has {memory / 1e9:.0f}; "
            f"{advice}"
        )


def keep_freed_memory() -> None:
    """Lets a training step on a CPU reuse the last one's scratch memory. Call it before any JAX.

    glibc hands a large block back to the system when it is freed, and faulting it in again takes a
    quarter of each step. It can keep blocks only for the main thread, so the steps run there.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if device.current().is_host and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def processor() -> str:
    with contextlib.suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return platform.machine()


def keep_compilations() -> None:
    """Lets later processes reuse what this one compiles, unless the user chose a folder."""
    _replace_damaged_compilations()
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = files.cache_folder() / "xla"
    writable = files.can_write(folder)
    if writable or os.access(folder, os.R_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        # With the CPU kernels a whole step compiles in about JAX's threshold of a second.
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            seconds = 0.05 if writable else math.inf
            jax.config.update("jax_persistent_cache_min_compile_time_secs", seconds)
        if not writable:  # XLA aborts if it cannot write its cache of GPU tuning results
            jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


@functools.cache
def _replace_damaged_compilations() -> None:
    """JAX writes a cache entry in place, so a kill or a full disk leaves a partial one. It then
    warns at each start, and never overwrites it. There is no public hook, so this wraps its reader.
    """
    cache = sys.modules.get("jax._src.compilation_cache")
    if (read := getattr(cache, "get_executable_and_time", None)) is None:
        return

    def read_or_delete(key: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            return read(key, *arguments, **keywords)
        except Exception:  # each decompressor raises a different type
            folder = epath.Path(jax.config.jax_compilation_cache_dir)  # type: ignore[attr-defined]
            (folder / f"{key}-cache").unlink()
            return None, None

    cache.get_executable_and_time = read_or_delete  # type: ignore[union-attr]
