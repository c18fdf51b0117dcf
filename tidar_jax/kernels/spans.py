"""Attention for the training layout, which skips the parts of the score matrix that are masked.

Each token attends to one span of real tokens, and a mask token also attends to its block. With a
block after every second real token, about a quarter of the scores are needed:

        a b c d  M M M M
    a   x . . .  . . . .
    b   x x . .  . . . .
    c   x x x .  . . . .
    d   x x x x  . . . .
    M   x . . .  x x . .
    M   x . . .  x x . .
    M   x x x .  . . x x
    M   x x x .  . . x x
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from tidar_jax import device
from tidar_jax.kernels.attention import Keys, Queries, Sinks, attend, with_gradients
from tidar_jax.kernels.checking import Check, compare, random_arrays

MAX_BANDS = 4
SPLASH_TILE, TPU_LANES = 512, 128


class Spans(struct.PyTreeNode):
    """A compact description of the attention mask. It is made dense only where a kernel must."""

    first: Int[Array, "batch tokens"]
    """The first real token that each token attends to: the start of its document."""
    last: Int[Array, "batch tokens"]
    """The last real token that it attends to: the token itself, or a mask token's origin."""
    real_len: int = struct.field(pytree_node=False)
    block_len: int = struct.field(pytree_node=False, default=1)
    stride: int | None = struct.field(pytree_node=False, default=None)
    """If set, block b follows the real token `b * stride` in every row."""
    windowed: bool = struct.field(pytree_node=False, default=False)
    """`first` may be later than the start of a document."""

    def within(self, window: Any) -> "Spans":
        """Applies a sliding window of positions. A mask token still attends to its whole block."""
        past_real = jnp.arange(self.first.shape[1]) - self.real_len
        ahead = jnp.where(past_real < 0, 0, 1 + past_real % self.block_len)
        first = jnp.maximum(self.first, self.last + ahead - window + 1)
        return self.replace(first=first, windowed=True)

    def head(self, size: int) -> "Spans":
        return self.replace(first=self.first[:, :size], last=self.last[:, :size])

    def dense(self, queries: range, keys: np.ndarray) -> Bool[Array, "batch queries keys"]:
        first, last = (x[:, queries.start : queries.stop, None] for x in (self.first, self.last))
        return (first <= keys) & (keys <= last) | self.same_block(jnp.array(queries), keys)

    def same_block(self, queries: Any, keys: Any) -> Any:
        query_block, key_block = ((x - self.real_len) // self.block_len for x in (queries, keys))
        return (query_block[:, None] == key_block) & (key_block >= 0)


def attend_spans(
    queries: Queries, keys: Keys, values: Keys, spans: Spans, sinks: Sinks = None
) -> Queries:
    has_masks = queries.shape[1] > spans.real_len
    regular = (spans.stride or not has_masks) and not spans.windowed and sinks is None
    if device.current().platform == "tpu" and regular and check().passed_or_warn():
        return splash_attention(queries, keys, values, spans)
    return banded_attention(queries, keys, values, spans, sinks)


def banded_attention(
    queries: Queries, keys: Keys, values: Keys, spans: Spans, sinks: Sinks = None
) -> Queries:
    """Calls `attend` once for each band of queries, with only the keys that the band can use."""
    mixed = []
    for band, key_ranges in bands(spans):
        odd = sum(map(len, key_ranges)) % 2  # cuDNN needs an even number of keys: add a masked one
        band_keys, band_values = (
            jnp.concatenate(
                [x[:, run.start : run.stop] for run in [*key_ranges, range(odd)]], axis=1
            )
            for x in (keys, values)
        )
        visible = spans.dense(band, np.concatenate([*key_ranges, np.full(odd, -1)]))
        band_queries = queries[:, band.start : band.stop]
        mixed.append(attend(band_queries, band_keys, band_values, visible, sinks))
    return jnp.concatenate(mixed, axis=1)


def bands(spans: Spans) -> Iterator[tuple[range, list[range]]]:
    """Yields ranges of queries, each with the ranges of keys that those queries can attend to."""
    real_len, size = spans.real_len, spans.first.shape[1]
    shortest = device.current().shortest_band

    def split(start: int, stop: int, unit: int) -> list[range]:
        step = unit * math.ceil(max(shortest, (stop - start) / MAX_BANDS) / unit)
        return [range(at, min(at + step, stop)) for at in range(start, stop, step)]

    for band in split(0, real_len, 1):
        yield band, [range(band.stop)]
    for band in split(real_len, size, spans.block_len):
        blocks = (band.stop - real_len) // spans.block_len
        reach = (blocks - 1) * spans.stride + 1 if spans.stride else real_len
        yield band, [range(reach), band]


def splash_attention(
    queries: Queries, keys: Keys, values: Keys, spans: Spans, *, interpret: bool = False
) -> Queries:
    """The TPU's kernel. It skips the tiles that a static mask hides. Segment ids separate the
    documents."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, size, _, head_dim = queries.shape
    tile = min(SPLASH_TILE, size + -size % TPU_LANES)
    padded = size + -size % tile
    mask = splash.NumpyMask(_grid_mask(padded, spans))

    def one_row(queries: Array, keys: Array, values: Array, segments: Array) -> Array:
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([mask] * queries.shape[1]),
            block_sizes=splash.BlockSizes(tile, tile, tile, tile, tile, tile, tile, tile),
            interpret=interpret,
        )
        by_head = (x.swapaxes(0, 1) for x in (queries, keys, values))
        return kernel(*by_head, splash.SegmentIds(segments, segments)).swapaxes(0, 1)

    def pad(x: Array, value: int = 0) -> Array:
        widths = [(0, 0), (0, padded - size)] + [(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, widths, constant_values=value)

    run = jax.vmap(one_row)
    if not jax.sharding.get_abstract_mesh().empty:  # XLA cannot partition a Pallas kernel
        heads = nn.logical_to_mesh_axes(("batch", None, "heads", None))
        specs = (heads, heads, heads, nn.logical_to_mesh_axes(("batch", None)))
        run = jax.shard_map(run, in_specs=specs, out_specs=heads, check_vma=False)
    return run(pad(queries * head_dim**-0.5), pad(keys), pad(values), pad(spans.first, -1))[
        :, :size
    ]


@functools.cache
def check(interpret: bool = False) -> Check:
    """Compares outputs and gradients on two documents with a block after every fourth token."""
    arrays = random_arrays(jnp.bfloat16, (1, 256, 2, 128), *[(1, 256, 1, 128)] * 2)
    last: Any = np.hstack([np.arange(128), np.arange(128) // 4 * 4]).astype(np.int32)[None]

    def on_spans(version: Any, queries: Array, keys: Array, values: Array, last: Array) -> Array:
        return version(queries, keys, values, Spans(last // 64 * 64, last, 128, 4, 4))

    versions = (functools.partial(splash_attention, interpret=interpret), banded_attention)
    versions = [functools.partial(on_spans, version) for version in versions]  # type: ignore[assignment]
    return compare("splash attention", lambda: with_gradients(versions, arrays, last), 0.05)


def _grid_mask(size: int, spans: Spans) -> np.ndarray:
    """The mask of a row that holds one document. Padding counts as further blocks."""
    index = np.arange(size)
    origin = (index - spans.real_len) // spans.block_len * (spans.stride or 0)
    last = np.where(index < spans.real_len, index, np.minimum(origin, spans.real_len - 1))
    return (index <= last[:, None]) | spans.same_block(index, index)
