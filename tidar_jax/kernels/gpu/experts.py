"""A mixture of experts on an H100. It reads only the chosen experts, and the host never waits.

A pair is one token with one of its chosen experts. The pairs' rows are sorted by expert, with no
gaps. A visit multiplies a tile of those rows by one expert. A tile must start at a multiple of 8,
so it may hold rows of other experts too, whose results are not used:

    sorted pairs    0 0 0 2 2 2 2 2 2 2 3 3 . . . .     (tiles of 8, for the example)
    visit 0         0 0 0 - - - - -
    visit 1         - - - 2 2 2 2 2
    visit 2                         2 2 - - - - - -
    visit 3                         - - 3 3 - - - -

The kernel reads the number of visits from the device's memory, so its work follows the routing.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.gating import Activation, gated
from tidar_jax.kernels.gpu.product import in_launches, pad_rows
from tidar_jax.kernels.gpu.product_kernel import ROW_ALIGNMENT, Visits, launch
from tidar_jax.kernels.gpu.tiling import Tiled, round_up

MAX_TILE_ROWS = 128


@functools.partial(jax.jit, static_argnames="activation")
def mix_experts(
    x: Float[Array, "batch tokens width"],
    chosen: Int[Array, "batch tokens per_token"],
    weights: Float[Array, "batch tokens per_token"],
    gate: Any,
    up: Any,
    down: Any,
    activation: Activation,
    biases: tuple[Array, Array] | None = None,
) -> Float[Array, "batch tokens width"]:
    """`kernels.grouped.apply_experts` for `Tiled` stacks."""
    if not all(isinstance(stack, Tiled) for stack in (gate, up, down)):
        raise ValueError("either all three stacks of a layer's experts are tiled, or none is")
    experts, per_token, pairs = gate.shape[0], chosen.shape[-1], chosen.size
    tile_rows = _tile_rows(pairs // per_token, per_token, experts)
    sorted_experts, order = jax.lax.sort_key_val(chosen.ravel(), jnp.arange(pairs))
    visits, places = _plan_visits(sorted_experts, experts, tile_rows)

    def multiply(rows: Array, stacks: list[Tiled], wanted: Array, dtype: Any) -> list[Array]:
        def run(alike: list[Tiled]) -> Array:
            padded = pad_rows(rows, round_up(pairs, ROW_ALIGNMENT) + tile_rows, alike[0])
            results = launch(padded, alike, visits, tile_rows=tile_rows, splits=1, dtype=dtype)
            return results.reshape(-1, results.shape[-1]).at[wanted].get(mode="fill", fill_value=0)

        return in_launches(stacks, run)

    rows = x.reshape(-1, x.shape[-1])[order // per_token]
    projections = multiply(rows, [gate, up], places, x.dtype)
    if biases:
        by_pair = (bias.at[sorted_experts].get(mode="clip").astype(x.dtype) for bias in biases)
        projections = [y + bias for y, bias in zip(projections, by_pair, strict=True)]
    by_token = jax.lax.sort_key_val(order, places)[1].reshape(chosen.shape)
    [results] = multiply(gated(activation, *projections), [down], by_token, x.dtype)
    # A weight of 16 bits makes the product exact, whether or not XLA fuses it with the sum.
    short = jax.lax.reduce_precision(weights.astype(jnp.float32), 8, 15)
    weighted = jnp.unstack(results * short[..., None], axis=-2)
    return functools.reduce(jnp.add, weighted).astype(x.dtype)  # `sum` would leave the order to XLA


def _tile_rows(tokens: int, per_token: int, experts: int) -> int:
    """An expert is read again for each tile, so a tile has room for twice the average of pairs."""
    expected = min(tokens, max(16, 2 * tokens * per_token // experts))
    return min(round_up(expected + ROW_ALIGNMENT - 1, ROW_ALIGNMENT), MAX_TILE_ROWS)


def _plan_visits(
    sorted_experts: Int[Array, " pairs"], experts: int, tile_rows: int
) -> tuple[Visits, Int[Array, " pairs"]]:
    """Also returns each pair's row among the visits' results. For padding, it is out of range."""
    pairs = len(sorted_experts)
    bounds = jnp.searchsorted(sorted_experts, jnp.arange(experts + 1), method="compare_all")
    starts, ends = bounds[:-1] // ROW_ALIGNMENT * ROW_ALIGNMENT, bounds[1:]
    tiles = jnp.where(ends > bounds[:-1], (ends - starts + tile_rows - 1) // tile_rows, 0)
    visits_so_far = jnp.cumsum(tiles)
    # Added to a sorted pair's row, this gives its row among the results.
    shifts = (visits_so_far - tiles) * tile_rows - starts

    in_use = min(experts, pairs)
    most = min(pairs, in_use + (pairs + in_use * (ROW_ALIGNMENT - 2)) // tile_rows)
    numbers = jnp.arange(most)
    visited = jnp.searchsorted(visits_so_far, numbers, side="right", method="compare_all")
    visits = Visits(visits_so_far[-1:], visited, numbers * tile_rows - shifts[visited])
    places = jnp.arange(pairs) + shifts[sorted_experts]
    return visits, jnp.where(sorted_experts < experts, places, most * tile_rows)
