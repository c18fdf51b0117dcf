"""How modules declare their weights, and the norm that they all use."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.kernels import sums
from tidar_jax.kernels.matmul import Matrix, take_rows

Weights = dict[str, Any]
"""A nested dictionary of arrays. Matrices are `[outputs, inputs]`, as in Hugging Face's files."""

Axes = tuple[str | None, ...]
small_normal = nn.initializers.normal(0.02)
fan_in_normal = nn.initializers.lecun_normal(in_axis=-1, out_axis=-2)


def declare(
    module: nn.Module, name: str, init: Callable[..., Any], shape: tuple[int, ...], axes: Axes
) -> Any:
    """Declares a parameter with logical sharding axes.

    `module.param` checks shapes, and so would reject a matrix that is packed for the CPU kernels.
    """

    def create() -> nn.LogicallyPartitioned:
        return nn.LogicallyPartitioned(init(module.make_rng("params"), shape, jnp.float32), axes)

    return module.variable("params", name, create).value


def look_up(table: Matrix, index: Int[Array, "*batch"]) -> Float[Array, "*batch width"]:
    """An embedding lookup that never gathers the table.

    Under FSDP, each device looks up its columns for all the tokens of its group, and the group then
    exchanges them.
    """
    inner = [None] * (index.ndim - 1)
    rows = nn.with_logical_constraint(take_rows(table, index), ("replica", *inner, "embed"))
    return nn.with_logical_constraint(rows, ("batch", *inner, None))


def rms_norm(
    x: Float[Array, "*batch width"],
    eps: float,
    scale: Float[Array, " width"] | None = None,
    batch_invariant: bool = False,
) -> Float[Array, "*batch width"]:
    wide = x.astype(jnp.float32)
    mean = sums.mean_square(wide) if batch_invariant else jnp.mean(wide * wide, -1, keepdims=True)
    normed = wide * jax.lax.rsqrt(mean + eps)
    return (normed if scale is None else normed * scale).astype(x.dtype)
