"""Skips work that no row needs, on a device where that pays.

A GPU cannot branch on a computed value by itself. The host must wait for the value, and that splits
the step's CUDA graph. So an accelerator does all the work that its program has, and the host picks
a program with no more `Features` than the step's requests need.
"""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Bool

from tidar_jax import device


def only_if(
    needed: Bool[Array, ""], compute: Callable[[], Any], shortcut: Callable[[], Any]
) -> Any:
    """`compute` must be right even where it is not needed."""
    if device.current().branches_cheaply:
        return jax.lax.cond(needed, compute, shortcut)
    return compute()


def unrolls_loops() -> bool:
    """The host launches each turn of a GPU's loop, even if their number is known."""
    return not device.current().branches_cheaply
