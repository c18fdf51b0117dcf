"""Layouts: everything that tells training, prefill, AR and TiDAR apart.

A forward pass holds clean tokens and, after them, the drafting side: blocks of masks. One rule
places every block. It follows a clean token, its origin; it sees what the origin sees, and itself.

In decoding, each line of a layout's batch is a segment: some tokens of one row, such as its drafts
or a part of its prompt. Segments differ in length, so the layers get their tokens as one list.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from tidar_jax.kernels.spans import Spans


class TokenList(struct.PyTreeNode):
    """A layout's tokens without its padding: the clean ones in order, and then the masks."""

    segment: Int[Array, " entries"]
    """-1 for an entry that is left over."""
    index: Int[Array, " entries"]
    """Within the segment."""
    entry: Int[Array, "batch tokens"]
    """The reverse: where in the list each token of the layout is. -1 for padding."""
    real_len: int = struct.field(pytree_node=False)


class Layout(struct.PyTreeNode):
    position: Int[Array, "batch tokens"]
    attention_mask: Bool[Array, "batch tokens tokens"]
    """`attention_mask[row, i, j]`: token i attends to token j of this pass."""
    cached_len: Int[Array, "batch tokens"]
    """A token also attends to this many earlier tokens: in a KV cache, all of its row's."""
    cacheable: Bool[Array, "batch tokens"]
    """False for padding and for the drafting side, which later passes must never see."""

    # The last tokens of the pass are the drafting side: they get the adapters and may join late.
    masked: Bool[Array, "batch drafting"]
    """Takes the mask embedding in place of its token's."""
    slot: Int[Array, "batch drafting"]
    """Its place within its block: the one meaning of "slot" in the model's code."""
    origin: Int[Array, "batch drafting"]
    """The index of the clean token that its block follows."""

    spans: Spans | None = None
    """For training rows: `attention_mask` as spans, so that it is never computed in full."""
    listed: TokenList | None = None
    """With one, a pass's states are `[1, entries, width]`, and not `[batch, tokens, width]`."""

    @property
    def drafting_len(self) -> int:
        return self.slot.shape[1]

    @property
    def real_len(self) -> int:
        return self.position.shape[1] - self.drafting_len

    @property
    def listed_real_len(self) -> int:
        """Where the drafting side begins in a pass's states."""
        return self.listed.real_len if self.listed else self.real_len

    def earliest(self, window: Any) -> Int[Array, "batch tokens"]:
        """The first position in each token's sliding window."""
        return jnp.maximum(self.position - window + 1, 0)

    def windowed_mask(self, window: Any) -> Bool[Array, "batch tokens tokens"]:
        if window is None:
            return self.attention_mask
        return self.attention_mask & (
            self.position[:, None, :] >= self.earliest(window)[:, :, None]
        )

    def text_len(self) -> Int[Array, "batch tokens"]:
        """Of each token's text, as far as this pass shows it."""
        clean = slice(self.real_len)
        start = self.spans.first if self.spans else jnp.zeros_like(self.position)
        rows, length = jnp.arange(len(start))[:, None], self.position + 1
        return jnp.zeros_like(start).at[rows, start[:, clean]].max(length[:, clean])[rows, start]

    def real_part(self) -> "Layout":
        """The pass before the masks have joined it."""
        size, listed = self.real_len, self.listed
        if listed:
            segment, index = listed.segment[: listed.real_len], listed.index[: listed.real_len]
            listed = TokenList(segment, index, listed.entry[:, :size], listed.real_len)
        return Layout(
            self.position[:, :size],
            self.attention_mask[:, :size, :size],
            self.cached_len[:, :size],
            self.cacheable[:, :size],
            self.masked[:, :0],
            self.slot[:, :0],
            self.origin[:, :0],
            self.spans and self.spans.head(size),
            listed,
        )

    def sources(self) -> tuple[Array, Array]:
        """For each of a pass's states: its segment or -1, and its index there."""
        if self.listed:
            return self.listed.segment[None], self.listed.index[None]
        segment, index = jnp.indices(self.position.shape)
        return segment, index

    def as_listed(self, values: Array) -> Array:
        """From one for each token of the layout, to one for each of a pass's states."""
        return values[self.sources()] if self.listed else values

    def by_segment(self, values: Array) -> Array:
        """The reverse. Padding gets the value of some token."""
        return values[0, jnp.maximum(self.listed.entry, 0)] if self.listed else values

    def tokens_in_use(self) -> Int[Array, " batch"]:
        """In each segment, all after these are padding."""
        batch, size = self.position.shape
        if not self.listed:
            return jnp.full(batch, size)
        return ((self.listed.entry >= 0) * jnp.arange(1, size + 1)).max(1)

    def drafting_side(self) -> tuple[Array, Array, Array]:
        """`masked`, `slot` and `origin`, for the states of a pass."""
        if not self.listed:
            return self.masked, self.slot, self.origin
        segment, index = (x[:, self.listed.real_len :] for x in self.sources())
        at = (segment, index - self.real_len)
        return self.masked[at], self.slot[at], self.listed.entry[segment, self.origin[at]]


def causal(
    start: Int[Array, " batch"], size: int, real: Int[Array, " batch"] | None = None
) -> Layout:
    """`size` tokens after `start` cached ones. Only the first `real` are not padding."""
    index = jnp.broadcast_to(jnp.arange(size), (len(start), size))
    nothing = index[:, :0]
    return Layout(
        position=start[:, None] + index,
        attention_mask=index[:, None, :] <= index[:, :, None],
        cached_len=jnp.broadcast_to(start[:, None], index.shape),
        cacheable=index < (size if real is None else real[:, None]),
        masked=nothing.astype(bool),
        slot=nothing,
        origin=nothing,
    )


def tree(start: Int[Array, " batch"], parents: Int[Array, "batch drafts"]) -> Layout:
    """An anchor and drafts that branch. Each sees its ancestors. With the parents 0, 1, 0:

        a b c d     position
    a   x . . .     0
    b   x x . .     1
    c   x x x .     2
    d   x . . x     1
    """
    index, above = jnp.arange(parents.shape[1] + 1), jnp.pad(parents, ((0, 0), (1, 0)))
    rows, attention_mask = (
        jnp.arange(len(above))[:, None],
        index == index[None, :, None] + 0 * above[..., None],
    )
    for _ in range(parents.shape[1].bit_length()):  # each round doubles the reach
        attention_mask, above = attention_mask | attention_mask[rows, above], above[rows, above]
    return causal(start, len(index)).replace(
        attention_mask=attention_mask, position=start[:, None] + attention_mask.sum(-1) - 1
    )


def packed(document: Int[Array, "batch tokens"]) -> Layout:
    """Training rows. Each document counts its positions from 0 and sees no other."""
    batch, size = document.shape
    layout = causal(jnp.zeros(batch, jnp.int32), size)
    index = layout.position
    first = jax.lax.cummax(jnp.where(document != jnp.roll(document, 1, axis=1), index, 0), axis=1)
    attention_mask = layout.attention_mask & (index[:, None, :] >= first[:, :, None])
    return layout.replace(
        attention_mask=attention_mask, position=index - first, spans=Spans(first, index, size)
    )


def add_blocks(
    clean: Layout, origins: Int[Array, "batch blocks"], block_len: int, stride: int | None = None
) -> Layout:
    """Adds a block of masks after each origin. With origins a and b, and blocks of two:

        a b c M M M M     position
    a   x . . . . . .     0
    b   x x . . . . .     1
    c   x x x . . . .     2
    M   x . . x x . .     1
    M   x . . x x . .     2
    M   x x . . . x x     2
    M   x x . . . x x     3

    `stride` promises that the origins are its multiples, in order, so that kernels can skip more.
    """
    origin, slot, same_block = _blocks(origins, block_len)
    rows = jnp.arange(len(origins))[:, None]
    real_mask = jnp.pad(clean.attention_mask, ((0, 0), (0, 0), (0, slot.shape[1])))
    masks_see = jnp.concatenate([clean.attention_mask[rows, origin], same_block], axis=2)
    if spans := clean.spans:
        first = jnp.hstack([spans.first, spans.first[rows, origin]])
        spans = Spans(first, jnp.hstack([spans.last, origin]), clean.real_len, block_len, stride)
    return Layout(
        position=jnp.hstack([clean.position, clean.position[rows, origin] + 1 + slot]),
        attention_mask=jnp.concatenate([real_mask, masks_see], axis=1),
        cached_len=jnp.hstack([clean.cached_len, clean.cached_len[rows, origin]]),
        cacheable=jnp.hstack([clean.cacheable, jnp.zeros(slot.shape, bool)]),
        masked=jnp.ones(slot.shape, bool),
        slot=slot,
        origin=origin,
        spans=spans,
    )


def quadratic(start: Int[Array, " batch"], draft_len: int, block_len: int) -> Layout:
    """The paper's decode step: the anchor and its drafts, and a block for each possible outcome.

    Block r follows verify token r, so it is the next draft if r drafts are accepted.
    """
    clean = causal(start, draft_len)
    return block_after_each(clean, draft_len, block_len) if block_len else clean


def block_after_each(clean: Layout, count: int, block_len: int) -> Layout:
    """Adds a block after each of the first `count` tokens."""
    return add_blocks(clean, jnp.tile(jnp.arange(count), (len(clean.position), 1)), block_len)


def blocks_alone(origins: Int[Array, "batch blocks"], block_len: int) -> Layout:
    """Blocks whose clean tokens are all in the cache; each origin is a position."""
    origin, slot, same_block = _blocks(origins, block_len)
    return Layout(
        position=origin + 1 + slot,
        attention_mask=same_block,
        cached_len=origin + 1,
        cacheable=jnp.zeros(slot.shape, bool),
        masked=jnp.ones(slot.shape, bool),
        slot=slot,
        origin=origin,
    )


def without_padding(
    layout: Layout, real: Bool[Array, "batch tokens"], real_entries: int, mask_entries: int
) -> Layout:
    """Lists the `real` tokens, which must fit, and must see no others."""
    size, parts = layout.real_len, []
    sides = (
        (real[:, :size], real_entries, 0, 0),
        (real[:, size:], mask_entries, size, real_entries),
    )
    for flags, entries, first_index, first_entry in sides:
        if flags.size:
            segment, index, found = first_true(flags, entries)
            entry = jnp.where(flags, first_entry + jnp.cumsum(flags).reshape(flags.shape) - 1, -1)
            parts.append((jnp.where(found, segment, -1), first_index + index, entry))
    segment, index, entry = (jnp.hstack(both) for both in zip(*parts, strict=True))
    return layout.replace(listed=TokenList(segment, index, entry, real_entries))


def _blocks(origins: Int[Array, "batch blocks"], block_len: int) -> tuple[Array, Array, Array]:
    """For each mask: its origin, its slot, and which masks share its block."""
    origin = jnp.repeat(origins, block_len, axis=1)
    block, slot = jnp.divmod(jnp.broadcast_to(jnp.arange(origin.shape[1]), origin.shape), block_len)
    return origin, slot, block[:, None, :] == block[:, :, None]


def first_true(flags: Bool[Array, "rows columns"], size: int) -> tuple[Array, Array, Array]:
    """The row and column of the first `size` true flags, and which of those there are."""
    method = "compare_all" if size * flags.size <= 1 << 22 else "sort"
    found = jnp.searchsorted(jnp.cumsum(flags), jnp.arange(1, size + 1), method=method)
    row, column = jnp.divmod(jnp.minimum(found, flags.size - 1), flags.shape[1])
    return row, column, found < flags.size
