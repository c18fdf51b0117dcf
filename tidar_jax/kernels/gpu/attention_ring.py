"""Copies blocks of keys and values into shared memory, a page at a time, ahead of their use."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels.gpu.attention_softmax import KEYS_PER_BLOCK, Softmax, iota, operand
from tidar_jax.kernels.paged_tokens import PAGE_SIZE

STAGES = 2
"""With more, two programs with heads of 128 would not fit on one multiprocessor."""
PAGES_PER_BLOCK = KEYS_PER_BLOCK // PAGE_SIZE


def scratch(head_dim: int, value_dim: int, sharers: int) -> dict[str, Any]:
    """The first fields of a `Ring`."""
    stages = STAGES if head_dim == value_dim else 1  # two blocks of wide keys do not fit
    return {
        "stages": tuple(operand(stages, KEYS_PER_BLOCK, size) for size in (head_dim, value_dim)),
        "arrived": plgpu.Barrier(num_arrivals=2 * PAGES_PER_BLOCK, num_barriers=stages),
        "together": plgpu.Barrier(num_arrivals=sharers),
    }


class Ring(NamedTuple):
    """All of a program's warpgroups make the same calls. The first writes to the stages."""

    stages: Any
    """The keys' and the values'."""
    arrived: Any
    together: Any
    columns: Any
    """The KV head's part of a row of keys, and of a row of values."""
    sharers: int
    """The number of warpgroups."""

    def loop(
        self,
        keys_values: tuple[Any, Any],
        steps: Array,
        row_of: Callable[[Array, int], Array],
        add_block: Callable[[Array, Softmax, Any, Any], Softmax],
        softmax: Softmax,
    ) -> Softmax:
        """Calls `add_block(step, softmax, keys, values)` for the block of each step.
        `row_of(step, index)` is the row at which one of that block's pages begins."""
        stages = self.stages[0].shape[0]

        def fetch(step: Array) -> None:
            stage = jax.lax.rem(step, stages)

            @pl.when(_is_first() & (step < steps))
            def _() -> None:
                rows = [row_of(step, index) for index in range(PAGES_PER_BLOCK)]
                for index, row in enumerate(rows):
                    page = pl.ds(pl.multiple_of(row, PAGE_SIZE), PAGE_SIZE)
                    for half, source in enumerate(keys_values):
                        plgpu.copy_gmem_to_smem(
                            source.at[page, self.columns[half]],
                            self.stages[half].at[stage, pl.ds(index * PAGE_SIZE, PAGE_SIZE)],
                            self.arrived.at[stage],
                        )

        def one_step(step: Array, softmax: Softmax) -> Softmax:
            stage = jax.lax.rem(step, stages)
            plgpu.barrier_wait(self.arrived.at[stage])
            softmax = add_block(step, softmax, *(half.at[stage] for half in self.stages))
            self._wait_for_sharers()
            fetch(step + stages)
            return softmax

        pl.loop(0, stages)(fetch)
        return jax.lax.fori_loop(0, steps, one_step, softmax)

    def keep_rows(self, values: Any, start: Array, end: Array) -> None:
        """Sets the other rows of a block's values to zero."""

        @pl.when(_is_first())
        def _() -> None:
            row = iota(values.shape, 0)
            values[...] = jnp.where((row >= start) & (row < end), values[...], 0)
            plgpu.commit_smem()

        self._wait_for_sharers()

    def _wait_for_sharers(self) -> None:
        if self.sharers > 1:
            plgpu.barrier_arrive(self.together)
            plgpu.barrier_wait(self.together)


def _is_first() -> Array:
    return jax.lax.axis_index("warpgroup") == 0
