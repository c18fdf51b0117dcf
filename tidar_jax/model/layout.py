"""Layouts: the positions and the attention mask of one forward pass.

Training, prefill, autoregressive (AR) decoding and TiDAR all call the same forward function, and
differ only in the layout that they pass to it.

A pass holds real tokens (prompt, reply and drafts), followed by the mask tokens, which are also
called the drafting side. Masks come in blocks. Each block follows one real token, its origin, and
attends to everything that the origin attends to and to the block itself.

In decoding, each entry of the batch axis is a segment: some tokens of one sequence, such as its
drafts or a chunk of its prompt. Segments differ in length, so the layers can receive their tokens
flattened into one list without padding (`TokenList`).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int

from tidar_jax.kernels.spans import Spans


class TokenList(struct.PyTreeNode):
    """A layout's tokens flattened into one list without padding.

    The real tokens come first, in order, and then the masks.
    """

    segment: Int[Array, " entries"]
    """The segment that each entry comes from, or -1 for an unused entry."""
    index: Int[Array, " entries"]
    """The entry's index within its segment."""
    entry: Int[Array, "batch tokens"]
    """The inverse mapping: each layout token's index in the list, or -1 for padding."""
    real_len: int = struct.field(pytree_node=False)
    """The number of entries reserved for real tokens. The masks start at this index."""


class Layout(struct.PyTreeNode):
    """For each token of a pass: its position, what it attends to, and whether it is cached."""

    position: Int[Array, "batch tokens"]
    attention_mask: Bool[Array, "batch tokens tokens"]
    """`attention_mask[row, i, j]`: token i attends to token j of this pass."""
    cached_len: Int[Array, "batch tokens"]
    """The number of earlier tokens, already in the KV cache, that each token also attends to."""
    cacheable: Bool[Array, "batch tokens"]
    """Whether the token is sure to stay in the cache: a draft stays only if it is accepted, and
    padding and masks never do."""

    # These fields describe the drafting side, the last tokens of the pass. Only those tokens go
    # through the drafter's adapters, and they may skip the first layers.
    masked: Bool[Array, "batch drafting"]
    """Whether the token uses the mask embedding instead of its token embedding."""
    slot: Int[Array, "batch drafting"]
    """The token's index within its block. In the model's code, "slot" always means this."""
    origin: Int[Array, "batch drafting"]
    """The index of the real token that the block follows."""

    spans: Spans | None = None
    """For training rows: `attention_mask` as index ranges, so that it is never materialised."""
    token_list: TokenList | None = None
    """If set, the layers run on this flat list, and hidden states have the shape `[1, entries,
    width]` instead of `[batch, tokens, width]`."""

    @property
    def drafting_len(self) -> int:
        return self.slot.shape[1]

    @property
    def real_len(self) -> int:
        return self.position.shape[1] - self.drafting_len

    @property
    def flat_real_len(self) -> int:
        """The index at which the masks begin along the token axis of the hidden states."""
        return self.token_list.real_len if self.token_list else self.real_len

    def earliest(self, window: Any) -> Int[Array, "batch tokens"]:
        """The first position in each token's sliding window."""
        return jnp.maximum(self.position - window + 1, 0)

    def windowed_mask(self, window: Any) -> Bool[Array, "batch tokens tokens"]:
        """`attention_mask` restricted to a sliding window, or unchanged if `window` is None."""
        if window is None:
            return self.attention_mask
        return self.attention_mask & (
            self.position[:, None, :] >= self.earliest(window)[:, :, None]
        )

    def text_len(self) -> Int[Array, "batch tokens"]:
        """The length of the text that each token belongs to, up to the end of this pass."""
        real = slice(self.real_len)
        start = self.spans.first if self.spans else jnp.zeros_like(self.position)
        rows, length = jnp.arange(len(start))[:, None], self.position + 1
        return jnp.zeros_like(start).at[rows, start[:, real]].max(length[:, real])[rows, start]

    def real_part(self) -> "Layout":
        """The layout of the real tokens alone, for the layers that the masks skip."""
        size, token_list = self.real_len, self.token_list
        if token_list:
            segment, index = (
                token_list.segment[: token_list.real_len],
                token_list.index[: token_list.real_len],
            )
            token_list = TokenList(segment, index, token_list.entry[:, :size], token_list.real_len)
        return Layout(
            self.position[:, :size],
            self.attention_mask[:, :size, :size],
            self.cached_len[:, :size],
            self.cacheable[:, :size],
            self.masked[:, :0],
            self.slot[:, :0],
            self.origin[:, :0],
            self.spans and self.spans.head(size),
            token_list,
        )

    def segment_and_index(self) -> tuple[Array, Array]:
        """For each hidden state: its token's segment (-1 if unused) and index in that segment."""
        if self.token_list:
            return self.token_list.segment[None], self.token_list.index[None]
        segment, index = jnp.indices(self.position.shape)
        return segment, index

    def flatten(self, values: Array) -> Array:
        """Reorders per-token values from `[batch, tokens]` into the order of the hidden states."""
        return values[self.segment_and_index()] if self.token_list else values

    def by_segment(self, values: Array) -> Array:
        """The inverse of `flatten`. Padding receives an arbitrary token's value."""
        return values[0, jnp.maximum(self.token_list.entry, 0)] if self.token_list else values

    def as_list(self) -> "Layout":
        """The same layout with a `TokenList`. If it has none, the list holds all of its tokens."""
        if self.token_list:
            return self
        batch, size = self.position.shape
        order = np.argsort(np.arange(batch * size) % size >= self.real_len, kind="stable")
        arrays = (order // size, order % size, np.argsort(order).reshape(batch, size))
        segment, index, entry = (jnp.asarray(array, jnp.int32) for array in arrays)
        return self.replace(token_list=TokenList(segment, index, entry, batch * self.real_len))

    def to_list(self, states: Array) -> Array:
        """Reorders values from the order of the hidden states into that of `as_list`."""
        if self.token_list:
            return states[0]
        sides = jnp.split(states, [self.real_len], axis=1)
        return jnp.concatenate([jax.lax.collapse(side, 0, 2) for side in sides])

    def drafting_side(self) -> tuple[Array, Array, Array]:
        """`masked`, `slot` and `origin`, in the order and indices of the hidden states."""
        if not self.token_list:
            return self.masked, self.slot, self.origin
        segment, index = (x[:, self.token_list.real_len :] for x in self.segment_and_index())
        at = (segment, index - self.real_len)
        return self.masked[at], self.slot[at], self.token_list.entry[segment, self.origin[at]]


def causal(
    start: Int[Array, " batch"], size: int, real: Int[Array, " batch"] | None = None
) -> Layout:
    """A causal layout of `size` tokens after `start` cached ones.

    If `real` is given, all but the first `real` tokens of each row are padding.
    """
    index = jnp.broadcast_to(jnp.arange(size), (len(start), size))
    empty = index[:, :0]
    return Layout(
        position=start[:, None] + index,
        attention_mask=index[:, None, :] <= index[:, :, None],
        cached_len=jnp.broadcast_to(start[:, None], index.shape),
        cacheable=index < (size if real is None else real[:, None]),
        masked=empty.astype(bool),
        slot=empty,
        origin=empty,
    )


def tree(start: Int[Array, " batch"], parents: Int[Array, "batch drafts"]) -> Layout:
    """An anchor and a tree of drafts, where each attends to its ancestors. For parents 0, 1, 0:

        a b c d     position
    a   x . . .     0
    b   x x . .     1
    c   x x x .     2
    d   x . . x     1
    """
    index, ancestor = jnp.arange(parents.shape[1] + 1), jnp.pad(parents, ((0, 0), (1, 0)))
    rows, attention_mask = (
        jnp.arange(len(ancestor))[:, None],
        index == index[None, :, None] + 0 * ancestor[..., None],
    )
    for _ in range(parents.shape[1].bit_length()):  # each round doubles the depth covered
        attention_mask, ancestor = (
            attention_mask | attention_mask[rows, ancestor],
            ancestor[rows, ancestor],
        )
    return causal(start, len(index)).replace(
        attention_mask=attention_mask,
        position=start[:, None] + attention_mask.sum(-1) - 1,
        cacheable=jnp.broadcast_to(index == 0, ancestor.shape),
    )


def packed(document: Int[Array, "batch tokens"]) -> Layout:
    """Packed training rows. Each document starts at position 0 and attends only to itself."""
    batch, size = document.shape
    layout = causal(jnp.zeros(batch, jnp.int32), size)
    index = layout.position
    first = jax.lax.cummax(jnp.where(document != jnp.roll(document, 1, axis=1), index, 0), axis=1)
    attention_mask = layout.attention_mask & (index[:, None, :] >= first[:, :, None])
    return layout.replace(
        attention_mask=attention_mask, position=index - first, spans=Spans(first, index, size)
    )


def add_blocks(
    base: Layout, origins: Int[Array, "batch blocks"], block_len: int, stride: int | None = None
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

    Pass `stride` if the origins are its multiples, in order. The kernels can then skip more work.
    """
    origin, slot, same_block = _blocks(origins, block_len)
    rows = jnp.arange(len(origins))[:, None]
    real_mask = jnp.pad(base.attention_mask, ((0, 0), (0, 0), (0, slot.shape[1])))
    block_mask = jnp.concatenate([base.attention_mask[rows, origin], same_block], axis=2)
    if spans := base.spans:
        first = jnp.hstack([spans.first, spans.first[rows, origin]])
        spans = Spans(first, jnp.hstack([spans.last, origin]), base.real_len, block_len, stride)
    return Layout(
        position=jnp.hstack([base.position, base.position[rows, origin] + 1 + slot]),
        attention_mask=jnp.concatenate([real_mask, block_mask], axis=1),
        cached_len=jnp.hstack([base.cached_len, base.cached_len[rows, origin]]),
        cacheable=jnp.hstack([base.cacheable, jnp.zeros(slot.shape, bool)]),
        masked=jnp.ones(slot.shape, bool),
        slot=slot,
        origin=origin,
        spans=spans,
    )


def quadratic(start: Int[Array, " batch"], draft_len: int, block_len: int) -> Layout:
    """The paper's decode step: the anchor and its drafts, and a block for each possible outcome.

    Block r follows the token at index r, so it supplies the next drafts if r drafts are accepted.
    """
    base = causal(start, draft_len)
    return block_after_each(base, draft_len, block_len) if block_len else base


def block_after_each(base: Layout, count: int, block_len: int) -> Layout:
    """Adds a block after each of the first `count` tokens."""
    return add_blocks(base, jnp.tile(jnp.arange(count), (len(base.position), 1)), block_len)


def blocks_alone(origins: Int[Array, "batch blocks"], block_len: int) -> Layout:
    """A layout of masks only, whose real tokens are all cached. Each origin is a position."""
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
    layout: Layout, valid: Bool[Array, "batch tokens"], real_entries: int, mask_entries: int
) -> Layout:
    """Adds a `TokenList` of the tokens for which `valid` is true.

    They must fit in `real_entries` and `mask_entries`, and must not attend to any token that is
    left out.
    """
    size, parts = layout.real_len, []
    sides = (
        (valid[:, :size], real_entries, 0, 0),
        (valid[:, size:], mask_entries, size, real_entries),
    )
    for flags, entries, first_index, first_entry in sides:
        if flags.size:
            segment, index, found = first_true(flags, entries)
            entry = jnp.where(flags, first_entry + jnp.cumsum(flags).reshape(flags.shape) - 1, -1)
            parts.append((jnp.where(found, segment, -1), first_index + index, entry))
    segment, index, entry = (jnp.hstack(both) for both in zip(*parts, strict=True))
    return layout.replace(token_list=TokenList(segment, index, entry, real_entries))


def _blocks(origins: Int[Array, "batch blocks"], block_len: int) -> tuple[Array, Array, Array]:
    """For each mask: its origin, its slot, and which masks share its block."""
    origin = jnp.repeat(origins, block_len, axis=1)
    block, slot = jnp.divmod(jnp.broadcast_to(jnp.arange(origin.shape[1]), origin.shape), block_len)
    return origin, slot, block[:, None, :] == block[:, :, None]


def first_true(flags: Bool[Array, "rows columns"], size: int) -> tuple[Array, Array, Array]:
    """The row and column of the first `size` true flags, and whether each of them exists."""
    method = "compare_all" if size * flags.size <= 1 << 22 else "sort"
    found = jnp.searchsorted(jnp.cumsum(flags), jnp.arange(1, size + 1), method=method)
    row, column = jnp.divmod(jnp.minimum(found, flags.size - 1), flags.shape[1])
    return row, column, found < flags.size
