"""The H100's kernel for every product with weights: bfloat16 or quantised, dense or grouped.

A warpgroup multiplies a tile of 64 outputs by a tile of rows, a step of inputs at a time, while
the copies for the next steps are in flight:

    memory --TMA--> a ring of stages in shared memory --(unpack in registers)--> wgmma --> float32

The weights are `wgmma`'s left operand, which may come from registers. The rows are its right one,
whose size may be as small as 8. Each result is one sum over the inputs in their order, so it does
not depend on the size of the tile of rows, nor on the other rows.

A program is one warpgroup, or two that share a large tile of rows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels.gpu.tiling import BLOCK_INPUTS, SLICE_INPUTS, TILE_OUTPUTS, Tiled
from tidar_jax.kernels.gpu.unpacking import dequantize

DENSE_NAME, GROUPED_NAME = "tidar_dense_product", "tidar_grouped_product"
MULTIPROCESSORS = 132
SHARED_MEMORY_BYTES = 212 * 1024
"""For the stages on one multiprocessor. It has 228 KiB, and each program needs a few besides."""
MAX_RESIDENT_PROGRAMS = 4
MAX_STAGES = 8
MAX_WGMMA_ROWS = 256
FEW_ROWS = 64
"""Up to here, a step's rows are no larger than its weights in bfloat16."""
ROW_ALIGNMENT = 8
"""Shared memory is swizzled in groups of this many rows, and a copy takes whole groups."""


class Visits(NamedTuple):
    """The work of a grouped product. A visit multiplies one tile of rows by one expert."""

    count: Any
    """`[1]`: how many of the visits are to be made."""
    experts: Any
    first_rows: Any
    """Multiples of `ROW_ALIGNMENT`. The tiles of several visits may overlap."""


class _Plan(NamedTuple):
    format: str
    tile_rows: int
    output_tiles: tuple[int, ...]
    """For each matrix."""
    warpgroups: int
    step_inputs: int
    steps: int
    """In one split."""
    stages: int


class _Shared(NamedTuple):
    """What a program keeps in shared memory."""

    rows: Any
    """By stage."""
    weights: Any
    """A ring for each of a matrix's arrays, by warpgroup and stage."""
    arrived: Any
    """By stage: a barrier that its copies complete."""
    released: Any
    """A barrier at which two warpgroups meet before they overwrite rows."""


def max_tile_rows(format: str) -> int:
    """Registers limit bfloat16's tile. Shared memory limits the others, whose steps are longer."""
    return 288 if format == "bfloat16" else 144


@functools.partial(jax.jit, static_argnames=("tile_rows", "splits", "dtype"))
def launch(
    rows: Array,
    matrices: Sequence[Tiled],
    visits: Visits | None,
    *,
    tile_rows: int,
    splits: int,
    dtype: Any,
) -> Array:
    """Returns `[splits, tiles of rows, tile_rows, outputs]`, with the matrices side by side.

    The matrices have one format and one width, to which `rows` is padded. Without `visits`, the
    tiles of rows follow each other. With them, the results past `visits.count` are not written.
    """
    format, inputs = matrices[0].format, rows.shape[1]
    output_tiles = tuple(matrix.padded_shape[-2] // TILE_OUTPUTS for matrix in matrices)
    row_tiles = len(visits.experts) if visits else len(rows) // tile_rows
    # Most visits are not made, so a few programs loop over those that are.
    enough = pl.cdiv(MAX_RESIDENT_PROGRAMS * MULTIPROCESSORS, sum(output_tiles))
    side_by_side = min(row_tiles, enough) if visits else row_tiles
    # Sharing the rows halves their traffic from the L2 cache, but also the number of programs.
    fills_the_card = splits * sum(output_tiles) * side_by_side >= 1.4 * MULTIPROCESSORS
    warpgroups = 2 if tile_rows > FEW_ROWS and fills_the_card and sum(output_tiles) % 2 == 0 else 1
    grid = (splits, sum(output_tiles) // warpgroups, side_by_side)

    if format == "bfloat16":
        is_long = tile_rows <= FEW_ROWS and inputs // splits % (2 * SLICE_INPUTS) == 0
        step_inputs = SLICE_INPUTS * (2 if is_long else 1)
        blocks = [jax.ShapeDtypeStruct((TILE_OUTPUTS, step_inputs), jnp.bfloat16)]
    else:
        step_inputs, leading = BLOCK_INPUTS, len(matrices[0].shape)
        blocks = [jax.ShapeDtypeStruct(a.shape[leading:], a.dtype) for a in matrices[0].arrays]
    row_block = jax.ShapeDtypeStruct((tile_rows, step_inputs), jnp.bfloat16)
    copies = [row_block, *warpgroups * blocks]
    steps = inputs // splits // step_inputs
    stages = min(steps, _stages(copies, math.prod(grid)))

    plan = _Plan(format, tile_rows, output_tiles, warpgroups, step_inputs, steps, stages)
    shape = (splits, row_tiles, tile_rows, sum(output_tiles) * TILE_OUTPUTS)
    shared = _Shared(
        _ring(row_block, stages, is_operand=True),
        [_ring(block, warpgroups * stages, is_operand=format == "bfloat16") for block in blocks],
        plgpu.Barrier(num_arrivals=len(copies), num_barriers=stages),
        plgpu.Barrier(num_arrivals=warpgroups) if warpgroups > 1 else None,
    )
    return plgpu.kernel(
        functools.partial(_program, plan, grid),
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        scratch_types=[shared],
        grid=(math.prod(grid),),
        grid_names=("program",),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=GROUPED_NAME if visits else DENSE_NAME,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(rows, [matrix.arrays for matrix in matrices], visits)


def _stages(blocks: list[jax.ShapeDtypeStruct], programs: int) -> int:
    """A program gets its share of a multiprocessor's shared memory, or else three stages."""
    stage_bytes = sum(block.size * block.dtype.itemsize for block in blocks)
    fitting = SHARED_MEMORY_BYTES // stage_bytes
    resident = min(pl.cdiv(programs, MULTIPROCESSORS), MAX_RESIDENT_PROGRAMS, max(fitting // 3, 1))
    return min(fitting // resident, MAX_STAGES)


def _ring(block: jax.ShapeDtypeStruct, stages: int, is_operand: bool) -> Any:
    """An operand is read by `wgmma` itself, which wants it swizzled."""
    swizzled = (plgpu.TilingTransform((ROW_ALIGNMENT, SLICE_INPUTS)), plgpu.SwizzleTransform(128))
    transforms = swizzled if is_operand else ()
    return plgpu.SMEM((stages, *block.shape), block.dtype, transforms=transforms)


def _program(
    plan: _Plan,
    grid: tuple[int, int, int],
    rows: Any,
    matrices: Any,
    visits: Any,
    results: Any,
    shared: Any,
) -> None:
    # Programs that read the same weights are neighbours, so that the later ones hit the L2 cache.
    rest, first_tile = _divide(jax.lax.axis_index("program"), grid[2])
    split, output_group = _divide(rest, grid[1])
    warpgroup = jax.lax.axis_index("warpgroup")
    output_tile = output_group * plan.warpgroups + warpgroup

    def weights_in(stage: Any) -> list[Any]:
        return [ring.at[warpgroup * plan.stages + stage] for ring in shared.weights]

    def run(row_tile: Any, first_row: Any, expert: tuple[Any, ...]) -> None:
        def fetch(step: Any, stage: Any) -> None:
            block = split * plan.steps + step
            inputs = pl.ds(block * plan.step_inputs, plan.step_inputs)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=shared.arrived.at[stage])
            source = rows.at[pl.ds(first_row, plan.tile_rows), inputs]
            pl.when(warpgroup == 0)(lambda: copy(source, shared.rows.at[stage]))

            def fetch_weights(arrays: Any, tile: Any) -> None:
                outputs = pl.ds(tile * TILE_OUTPUTS, TILE_OUTPUTS)
                index = (outputs, inputs) if plan.format == "bfloat16" else (tile, block)
                for array, target in zip(arrays, weights_in(stage), strict=True):
                    copy(array.at[(*expert, *index)], target)

            starts = itertools.accumulate(plan.output_tiles, initial=0)
            for arrays, (start, end) in zip(matrices, itertools.pairwise(starts), strict=True):
                is_in_matrix = (output_tile >= start) & (output_tile < end)
                pl.when(is_in_matrix)(functools.partial(fetch_weights, arrays, output_tile - start))

        outputs = pl.ds(output_tile * TILE_OUTPUTS, TILE_OUTPUTS)
        _multiply_tile(plan, shared, fetch, weights_in, results.at[split, row_tile, :, outputs])

    if visits is None:
        run(first_tile, first_tile * plan.tile_rows, ())
        return

    @pl.loop(0, _divide(visits.count[0] - first_tile + grid[2] - 1, grid[2])[0])
    def _(turn: Any) -> None:
        visit = first_tile + turn * grid[2]
        first_row = pl.multiple_of(visits.first_rows[visit], ROW_ALIGNMENT)
        run(visit, first_row, (visits.experts[visit],))


def _multiply_tile(
    plan: _Plan,
    shared: Any,
    fetch: Callable[[Any, Any], None],
    weights_in: Callable[[Any], list[Any]],
    result: Any,
) -> None:
    """`fetch(step, stage)` starts the copies of a step into a stage of the rings."""
    part_rows = plan.tile_rows // pl.cdiv(plan.tile_rows, MAX_WGMMA_ROWS)
    parts = [pl.ds(start, part_rows) for start in range(0, plan.tile_rows, part_rows)]
    slices = [pl.ds(start, SLICE_INPUTS) for start in range(0, plan.step_inputs, SLICE_INPUTS)]
    # A step's products may run on during the next step, unless they read registers that it reuses.
    lag = 1 if plan.format == "bfloat16" else 0

    def meet() -> None:
        if shared.released is not None:
            plgpu.barrier_arrive(shared.released)
            plgpu.barrier_wait(shared.released)

    def accumulate(*sums: Any) -> None:
        @pl.loop(0, plan.steps)
        def _(step: Any) -> None:
            stage = _divide(step, plan.stages)[1]
            plgpu.barrier_wait(shared.arrived.at[stage])
            if plan.format == "bfloat16":
                weights = iter([weights_in(stage)[0].at[:, inputs] for inputs in slices])
            else:
                weights = dequantize(plan.format, *weights_in(stage))
            for left, inputs in zip(weights, slices, strict=True):
                for total, part in zip(sums, parts, strict=True):
                    plgpu.wgmma(total, left, shared.rows.at[stage, part, inputs].transpose((1, 0)))
            plgpu.wgmma_wait(lag * len(slices) * len(parts))
            if not lag:
                plgpu.commit_smem()  # orders the reads of the codes before the next copy's writes
            finished = step - lag

            @pl.when((finished >= 0) & (finished + plan.stages < plan.steps))
            def _() -> None:
                meet()
                fetch(finished + plan.stages, _divide(finished, plan.stages)[1])

        for total, part in zip(sums, parts, strict=True):
            _store_transposed(result.at[part], total[...].astype(result.dtype))

    meet()  # the other warpgroup may still be reading the rows of the last visit
    pl.loop(0, plan.stages)(lambda step: fetch(step, step))
    pl.run_scoped(accumulate, *(plgpu.ACC((TILE_OUTPUTS, part_rows), jnp.float32) for _ in parts))


def _store_transposed(target: Any, values: Array) -> None:
    """Stores straight from registers, which leaves all the shared memory to the stages."""
    target = target.transpose((1, 0))
    values = plgpu.layout_cast(values, plgpu.Layout.WGMMA_TRANSPOSED)
    if store := getattr(plgpu, "store", None):
        # From jax 0.12, an assignment must write whole sectors of 32 bytes. A warp here writes 16.
        store(target, values, optimized=False)
    else:
        target[...] = values


def _divide(number: Any, by: int) -> tuple[Array, Array]:
    """`divmod` for a number that is not negative, without the code that handles signs."""
    return jax.lax.div(number, np.int32(by)), jax.lax.rem(number, np.int32(by))
