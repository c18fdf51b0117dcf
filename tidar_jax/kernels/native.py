"""Finds the compiled CPU kernels, picks an instruction set and registers them with XLA."""

import ctypes
import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from tidar_jax.errors import UsageError

# A few cores already saturate the memory bandwidth, and more only add synchronisation.
MAX_DEFAULT_THREADS = 8
INSTRUCTION_SETS = ("portable", "dotprod", "avx2", "avxvnni", "avx512", "avx512vnni")
"""From slowest to fastest. `dotprod` is Arm's, and the later ones are x86's."""


def instruction_set() -> str | None:
    """The best instruction set that the CPU has and TIDAR_KERNELS allows, or None if none."""
    choice = os.environ.get("TIDAR_KERNELS", "auto")
    if choice not in (choices := ("auto", *INSTRUCTION_SETS, "off")):
        raise UsageError(f"TIDAR_KERNELS must be one of {', '.join(choices)}, not {choice!r}")
    if choice == "off" or not _path("portable").exists():
        return None
    try:
        usable = _library("portable").tidar_instruction_sets()
    except OSError as error:  # for example, built against another C++ runtime
        warnings.warn(f"the CPU kernels do not load: {error}", stacklevel=2)
        return None
    allowed = INSTRUCTION_SETS[: None if choice == "auto" else INSTRUCTION_SETS.index(choice) + 1]
    runnable = [name for bit, name in enumerate(allowed) if usable >> bit & 1]
    return [name for name in runnable if _path(name).exists()][-1]


def kernel(name: str, result_shapes: Any, **options: Any) -> Callable[..., Any]:
    """Returns a C++ kernel as a JAX function. `name` is its symbol in `cpu/handlers.cc`."""
    target = _register(name, instruction_set())
    return jax.ffi.ffi_call(target, result_shapes, vmap_method="sequential", **options)


def _path(instructions: str) -> Path:
    return Path(__file__).with_name(f"libtidar_{instructions}.so")


@functools.cache
def _library(instructions: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_path(instructions)))


@functools.cache
def _register(name: str, instructions: str) -> str:
    library = _library(instructions)
    library.tidar_start(thread_count())
    target = f"{name}_{instructions}"
    handler = jax.ffi.pycapsule(getattr(library, name))
    jax.ffi.register_ffi_target(target, handler, platform="cpu")
    return target


def thread_count() -> int:
    if chosen := os.environ.get("TIDAR_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 256:
            raise UsageError(f"TIDAR_THREADS must be a number from 1 to 256, not {chosen!r}")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_DEFAULT_THREADS)
