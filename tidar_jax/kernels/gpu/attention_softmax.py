"""The arithmetic of the H100's attention kernels: a softmax that grows by a block of keys.

A warpgroup has ROWS queries of one KV head: a token's heads, and then the next token's. Rows never
mix, so those past the warpgroup's tokens may hold anything.

The sums of a wide head do not fit in the registers. So its values are cut into slices, and each
slice counts as a KV head of its own that has the whole head's queries and keys.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels.paged import MASKED_SCORE

ROWS = 64
"""The height of a `wgmma`."""
KEYS_PER_BLOCK = 64
DTYPE = jnp.bfloat16
MATRIX = plgpu.Layout.WGMMA
WIDE_HEAD, SLICES, WIDE_SUFFIX = 512, 4, "_wide"


class Softmax(NamedTuple):
    """Like `paged.Softmax`, in registers."""

    mixed: list[Array]
    """In pieces of some columns each."""
    top: Array
    total: Array


def slices_of(head_dim: int) -> int:
    return SLICES if head_dim == WIDE_HEAD else 1


def launch(program: Any, name: str, slices: int, programs: int, **options: Any) -> Any:
    return plgpu.kernel(
        program,
        grid=(programs,),
        grid_names=("program",),
        kernel_name=name + WIDE_SUFFIX * (slices > 1),
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        **options,
    )


def program_index(*sizes: int) -> list[Array]:
    """This program's place in a grid whose last axes have these sizes."""
    index = [jax.lax.axis_index("program")]
    for size in reversed(sizes):
        index[:1] = jax.lax.div(index[0], size), jax.lax.rem(index[0], size)
    return index


def operand(*shape: int) -> Any:
    """Shared memory in the order that `wgmma` reads."""
    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    return plgpu.SMEM(shape, DTYPE, transforms=swizzled)


def load(source: Any) -> Array:
    """Reads a matrix, or a number for each row, from memory that is in row-major order."""
    return load_as(source, MATRIX if source.ndim == 2 else MATRIX.reduce(1))


def load_as(source: Any, layout: Any) -> Array:
    read: Any = plgpu.load  # its signature differs in jax 0.10, which cannot run these kernels
    return read(source, layout=layout, optimized=False)


def store(target: Any, values: Array) -> None:
    """The reverse of `load`. From jax 0.12, an assignment refuses memory in that order."""
    if unoptimized := getattr(plgpu, "store", None):
        unoptimized(target, values, optimized=False)
    else:
        target[...] = values


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def spread(by_row: Array, columns: int) -> Array:
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(by_row, (ROWS, columns), (0,)), MATRIX)


def empty(value_dim: int) -> Softmax:
    pieces = [jnp.zeros((ROWS, columns.size), jnp.float32) for columns in _pieces(value_dim)]
    top, total = (
        plgpu.layout_cast(jnp.full(ROWS, initial, jnp.float32), MATRIX.reduce(1))
        for initial in (MASKED_SCORE, 0)
    )
    return Softmax([plgpu.layout_cast(piece, MATRIX) for piece in pieces], top, total)


def add_block(
    softmax: Softmax, queries: Any, keys: Any, values: Any, weights: Any, visible: Array
) -> Softmax:
    """The four arrays are `operand`s, and `weights` is scratch. The values must be finite. A row
    that attends to none of these keys keeps its bits."""
    head_dim = queries.shape[1]
    scores = _product(queries, keys.transpose((1, 0))) * head_dim**-0.5
    scores = jnp.where(visible, scores, MASKED_SCORE)
    top = jnp.maximum(softmax.top, scores.max(1))
    unnormalised = jnp.where(visible, jnp.exp(scores - spread(top, KEYS_PER_BLOCK)), 0.0)
    weights[...] = unnormalised.astype(DTYPE)
    plgpu.commit_smem()
    rescale = jnp.exp(softmax.top - top)
    mixed = [
        piece * spread(rescale, columns.size) + _product(weights, values.at[:, columns])
        for piece, columns in zip(softmax.mixed, _pieces(values.shape[1]), strict=True)
    ]
    return Softmax(mixed, top, softmax.total * rescale + unnormalised.sum(1))


def finish(softmax: Softmax, results: Any, log_sum_exp: Any) -> None:
    """Stores the results in shared memory, from where the caller copies the rows that it owns."""
    total = jnp.maximum(softmax.total, 1.0)  # the top key adds 1, so this changes only an empty sum
    for piece, columns in zip(softmax.mixed, _pieces(results.shape[1]), strict=True):
        store(results.at[:, columns], (piece * spread(1 / total, columns.size)).astype(DTYPE))
    store(log_sum_exp, softmax.top + jnp.log(total))
    plgpu.commit_smem()


def _pieces(head_dim: int) -> list[Any]:
    """A wide head is multiplied in pieces, since its sums would not fit in the registers twice."""
    size = min(head_dim, 128)
    return [pl.ds(start, size) for start in range(0, head_dim, size)]


def _product(left: Any, right: Any) -> Array:
    def multiply(total: Any) -> Array:
        plgpu.wgmma(total, left, right)
        return total[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, right.shape[1]), jnp.float32))
