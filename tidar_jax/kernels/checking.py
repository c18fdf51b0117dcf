"""Compares a fast kernel with its reference implementation before the kernel is used."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from tidar_jax.errors import first_line


class Check(NamedTuple):
    name: str
    difference: float | None
    """The largest difference from the reference's result, relative to its largest value."""
    tolerance: float
    problem: str | None

    def passed_or_warn(self) -> bool:
        """Returns whether the check passed. If not, it warns that the reference runs instead."""
        if self.problem:
            notice = (
                f"{self.name} failed its check ({self.problem}), so plain JAX runs in its place"
            )
            warnings.warn(notice, stacklevel=1)
        return not self.problem


def compare(name: str, both: Callable[[], tuple[Any, Any]], tolerance: float) -> Check:
    """`both` returns the kernel's result and the reference implementation's."""
    where = jax.default_device.value

    def run() -> Any:
        with jax.default_device(where):  # each thread has its own
            return jax.device_get(both())

    try:
        with ThreadPoolExecutor(1) as thread:  # outside any trace or mesh that the caller is in
            ours, expected = thread.submit(run).result()
    except Exception as error:  # each compiler and library has its own
        return Check(name, None, tolerance, first_line(error))
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True)
    as_floats = ((np.asarray(a, "f4"), np.asarray(b, "f4")) for a, b in pairs)
    worst = float(np.max([abs(a - b).max() / abs(b).max() for a, b in as_floats]))
    problem = None if worst <= tolerance else f"it differs from the reference by {worst:.1e}"
    return Check(name, worst if np.isfinite(worst) else None, tolerance, problem)


def random_arrays(dtype: Any, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]
