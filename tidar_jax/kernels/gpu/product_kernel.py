"""The H100's kernel for every product with weights: bfloat16 or quantised, dense or grouped.

A program is one warpgroup. It multiplies a tile of 64 outputs by a tile of rows, a step of inputs
at a time, while the copies for the next steps are in flight:

    memory --TMA--> a ring of stages in shared memory --(unpack in registers)--> wgmma --> float32

The weights are `wgmma`'s left operand, which may come from registers. The rows are its right one,
whose size may be as small as 8. Each result is one sum over the inputs in their order, so it does
not depend on the size of the tile of rows, nor on the other rows.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels.gpu.tiling import (
    BLOCK_INPUTS,
    LANES,
    SLICE_INPUTS,
    TILE_OUTPUTS,
    Tiled,
    read_code,
)
from tidar_jax.kernels.quantized import BLOCK_FORMATS

DENSE_NAME, GROUPED_NAME = "tidar_dense_product", "tidar_grouped_product"
MULTIPROCESSORS = 132
SHARED_MEMORY_BYTES = 216 * 1024
"""For the stages on one multiprocessor. It has 228 KiB, and each program needs a few besides."""
MAX_RESIDENT_PROGRAMS = 4
MAX_STAGES = 8
MAX_WGMMA_ROWS = 256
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
    splits: int
    step_inputs: int
    steps: int
    """In one split."""
    stages: int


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
    grid = (splits, sum(output_tiles), min(row_tiles, enough) if visits else row_tiles)

    if format == "bfloat16":
        is_long = tile_rows <= 64 and inputs // splits % (2 * SLICE_INPUTS) == 0
        step_inputs = SLICE_INPUTS * (2 if is_long else 1)
        blocks = [jax.ShapeDtypeStruct((TILE_OUTPUTS, step_inputs), jnp.bfloat16)]
    else:
        step_inputs, leading = BLOCK_INPUTS, len(matrices[0].shape)
        blocks = [jax.ShapeDtypeStruct(a.shape[leading:], a.dtype) for a in matrices[0].arrays]
    blocks.append(jax.ShapeDtypeStruct((tile_rows, step_inputs), jnp.bfloat16))
    steps = inputs // splits // step_inputs
    stages = min(steps, _stages(blocks, int(np.prod(grid))))

    plan = _Plan(format, tile_rows, output_tiles, splits, step_inputs, steps, stages)
    shape = (splits, row_tiles, tile_rows, sum(output_tiles) * TILE_OUTPUTS)
    return plgpu.kernel(
        functools.partial(_program, plan, grid),
        out_type=jax.ShapeDtypeStruct(shape, dtype),
        scratch_types=[
            [_ring(block, stages) for block in blocks],
            plgpu.Barrier(num_arrivals=len(blocks), num_barriers=stages),
        ],
        grid=(int(np.prod(grid)),),
        grid_names=("program",),
        kernel_name=GROUPED_NAME if visits else DENSE_NAME,
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(rows, [matrix.arrays for matrix in matrices], visits)


def _stages(blocks: list[jax.ShapeDtypeStruct], programs: int) -> int:
    """A program gets its share of a multiprocessor's shared memory, or else three stages."""
    stage_bytes = sum(block.size * block.dtype.itemsize for block in blocks)
    fitting = SHARED_MEMORY_BYTES // stage_bytes
    resident = min(pl.cdiv(programs, MULTIPROCESSORS), MAX_RESIDENT_PROGRAMS, max(fitting // 3, 1))
    return min(fitting // resident, MAX_STAGES)


def _ring(block: jax.ShapeDtypeStruct, stages: int) -> Any:
    swizzled = (plgpu.TilingTransform((ROW_ALIGNMENT, SLICE_INPUTS)), plgpu.SwizzleTransform(128))
    transforms = swizzled if block.dtype == jnp.bfloat16 else ()
    return plgpu.SMEM((stages, *block.shape), block.dtype, transforms=transforms)


def _program(
    plan: _Plan,
    grid: tuple[int, int, int],
    rows: Any,
    matrices: Any,
    visits: Any,
    results: Any,
    rings: Any,
    arrived: Any,
) -> None:
    # Programs that read the same weights are neighbours, so that the later ones hit the L2 cache.
    rest, first_tile = _divide(jax.lax.axis_index("program"), grid[2])
    split, output_tile = _divide(rest, grid[1])

    def run(row_tile: Any, first_row: Any, expert: tuple[Any, ...]) -> None:
        def fetch(step: Any, stage: Any) -> None:
            block = split * plan.steps + step
            inputs = pl.ds(block * plan.step_inputs, plan.step_inputs)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=arrived.at[stage])
            copy(rows.at[pl.ds(first_row, plan.tile_rows), inputs], rings[-1].at[stage])

            def fetch_weights(arrays: Any, tile: Any) -> None:
                outputs = pl.ds(tile * TILE_OUTPUTS, TILE_OUTPUTS)
                index = (outputs, inputs) if plan.format == "bfloat16" else (tile, block)
                for array, ring in zip(arrays, rings[:-1], strict=True):
                    copy(array.at[(*expert, *index)], ring.at[stage])

            starts = itertools.accumulate(plan.output_tiles, initial=0)
            for arrays, (start, end) in zip(matrices, itertools.pairwise(starts), strict=True):
                is_in_matrix = (output_tile >= start) & (output_tile < end)
                pl.when(is_in_matrix)(functools.partial(fetch_weights, arrays, output_tile - start))

        outputs = pl.ds(output_tile * TILE_OUTPUTS, TILE_OUTPUTS)
        _multiply_tile(plan, fetch, rings, arrived, results.at[split, row_tile, :, outputs])

    if visits is None:
        run(first_tile, first_tile * plan.tile_rows, ())
        return

    @pl.loop(0, _divide(visits.count[0] - first_tile + grid[2] - 1, grid[2])[0])
    def _(turn: Any) -> None:
        visit = first_tile + turn * grid[2]
        first_row = pl.multiple_of(visits.first_rows[visit], ROW_ALIGNMENT)
        run(visit, first_row, (visits.experts[visit],))


def _multiply_tile(
    plan: _Plan, fetch: Callable[[Any, Any], None], rings: Any, arrived: Any, result: Any
) -> None:
    """`fetch(step, stage)` starts the copies of a step into a stage of the rings."""
    part_rows = plan.tile_rows // pl.cdiv(plan.tile_rows, MAX_WGMMA_ROWS)
    parts = [pl.ds(start, part_rows) for start in range(0, plan.tile_rows, part_rows)]
    slices = [pl.ds(start, SLICE_INPUTS) for start in range(0, plan.step_inputs, SLICE_INPUTS)]
    # A step's products may run on during the next step, unless they read registers that it reuses.
    lag = 1 if plan.format == "bfloat16" else 0

    def accumulate(*sums: Any) -> None:
        @pl.loop(0, plan.steps)
        def _(step: Any) -> None:
            stage = _divide(step, plan.stages)[1]
            plgpu.barrier_wait(arrived.at[stage])
            if plan.format == "bfloat16":
                weights = (rings[0].at[stage, :, inputs] for inputs in slices)
            else:
                weights = _dequantize(plan.format, *(ring.at[stage] for ring in rings[:-1]))
            for left, inputs in zip(weights, slices, strict=True):
                for total, part in zip(sums, parts, strict=True):
                    plgpu.wgmma(total, left, rings[-1].at[stage, part, inputs].transpose((1, 0)))
            plgpu.wgmma_wait(lag * len(slices) * len(parts))
            if not lag:
                plgpu.commit_smem()  # orders the reads of the codes before the next copy's writes
            finished = step - lag

            @pl.when((finished >= 0) & (finished + plan.stages < plan.steps))
            def _() -> None:
                fetch(finished + plan.stages, _divide(finished, plan.stages)[1])

        for total, part in zip(sums, parts, strict=True):
            _store_transposed(result.at[part], total[...].astype(result.dtype))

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


def _dequantize(format: str, codes: Any, scales: Any, sub_scales: Any = None) -> Any:
    """Yields a block's weights in bfloat16, in registers, a slice of the inputs at a time."""
    block = BLOCK_FORMATS[format]
    layout = plgpu.Layout.WGMMA
    words = [plgpu.load(codes.at[i], layout=layout, optimized=False) for i in range(block.bits)]

    @functools.cache
    def read(factors: Any, index: int) -> Array:
        source = (scales, sub_scales)[factors].at[index]
        return plgpu.load(source, layout=layout.reduce(1), optimized=False).astype(jnp.float32)

    def for_each_input(by_output: Array) -> Array:
        spread = jax.lax.broadcast_in_dim(by_output, (TILE_OUTPUTS, LANES), (0,))
        return plgpu.layout_cast(spread, layout)

    groups = scales.shape[0] if sub_scales is None else sub_scales.shape[0] // block.scales
    codes_per_group = BLOCK_INPUTS // groups // LANES
    # Converting an integer is slow. Under this exponent, a code reads as the float 2^bits + code.
    exponent = np.float32(1 << block.bits).view(np.uint32)
    columns = []
    for group in range(groups):
        scale = read(0, group) if sub_scales is None else read(0, 0) * read(1, group)
        offset = scale * float((1 << block.bits) + block.zero)
        if block.scales == 2:
            offset += read(0, 1) * read(1, groups + group)
        scale, offset = for_each_input(scale), for_each_input(offset)
        for index in range(group * codes_per_group, (group + 1) * codes_per_group):
            code = read_code(words, index, block.bits, to_bit=23 - block.bits) | exponent
            weights = jax.lax.bitcast_convert_type(code, jnp.float32) * scale - offset
            columns.append(weights.astype(jnp.bfloat16))
        if len(columns) * LANES == SLICE_INPUTS:
            yield jnp.concatenate(columns, axis=1)
            columns = []


def _divide(number: Any, by: int) -> tuple[Array, Array]:
    """`divmod` for a number that is not negative, without the code that handles signs."""
    return jax.lax.div(number, np.int32(by)), jax.lax.rem(number, np.int32(by))
