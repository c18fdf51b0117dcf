"""Layouts: everything that tells training, prefill, AR and TiDAR apart.

A forward pass holds clean tokens and, after them, the drafting side: blocks of masks. One rule
places every block. It follows a clean token, its origin; it sees what the origin sees, and itself.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from tidar_jax.kernels.spans import Spans


class Layout(struct.PyTreeNode):
    position: Int[Array, "batch tokens"]
    sees: Bool[Array, "batch tokens tokens"]
    """`sees[row, i, j]`: token i attends to token j of this pass."""
    sees_cached: Int[Array, "batch tokens"]
    """A token also attends to this many slots from the start of the cache."""
    cacheable: Bool[Array, "batch tokens"]
    """False for padding and for the drafting side, which later passes must never see."""

    # The last tokens of the pass are the drafting side: they get the adapters and may join late.
    masked: Bool[Array, "batch drafting"]
    """Takes the mask embedding in place of its token's."""
    slot: Int[Array, "batch drafting"]
    """Its place within its block."""
    origin: Int[Array, "batch drafting"]
    """The index of the clean token that its block follows."""

    spans: Spans | None = None
    """For training rows: `sees` in brief. Attention reads this, and `sees` is never computed."""

    @property
    def drafting_len(self) -> int:
        return self.slot.shape[1]

    @property
    def clean_len(self) -> int:
        return self.position.shape[1] - self.drafting_len


def causal(
    start: Int[Array, " batch"], size: int, real: Int[Array, " batch"] | None = None
) -> Layout:
    """`size` tokens after `start` cached ones. Only the first `real` are not padding."""
    index = jnp.broadcast_to(jnp.arange(size), (len(start), size))
    nothing = index[:, :0]
    return Layout(
        position=start[:, None] + index,
        sees=index[:, None, :] <= index[:, :, None],
        sees_cached=jnp.broadcast_to(start[:, None], index.shape),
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
    slot = jnp.arange(parents.shape[1] + 1)
    sees = (slot == slot[:, None]) | (slot == jnp.pad(parents, ((0, 0), (1, 0)))[..., None])
    for _ in range(max(len(slot) - 2, 0).bit_length()):  # each round doubles the reach
        sees = (sees[:, :, :, None] & sees[:, None]).any(2)
    return causal(start, len(slot)).replace(sees=sees, position=start[:, None] + sees.sum(-1) - 1)


def packed(document: Int[Array, "batch tokens"]) -> Layout:
    """Training rows. Each document counts its positions from 0 and sees no other."""
    batch, size = document.shape
    layout = causal(jnp.zeros(batch, jnp.int32), size)
    index = layout.position
    first = jax.lax.cummax(jnp.where(document != jnp.roll(document, 1, axis=1), index, 0), axis=1)
    sees = layout.sees & (index[:, None, :] >= first[:, :, None])
    return layout.replace(sees=sees, position=index - first, spans=Spans(first, index, size))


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
    clean_sees = jnp.pad(clean.sees, ((0, 0), (0, 0), (0, slot.shape[1])))
    masks_see = jnp.concatenate([clean.sees[rows, origin], same_block], axis=2)
    if spans := clean.spans:
        first = jnp.hstack([spans.first, spans.first[rows, origin]])
        spans = Spans(first, jnp.hstack([spans.last, origin]), clean.clean_len, block_len, stride)
    return Layout(
        position=jnp.hstack([clean.position, clean.position[rows, origin] + 1 + slot]),
        sees=jnp.concatenate([clean_sees, masks_see], axis=1),
        sees_cached=jnp.hstack([clean.sees_cached, clean.sees_cached[rows, origin]]),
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
    origins = jnp.broadcast_to(jnp.arange(draft_len), (len(start), draft_len))
    clean = causal(start, draft_len)
    return add_blocks(clean, origins, block_len) if block_len else clean


def blocks_alone(origins: Int[Array, "batch blocks"], block_len: int) -> Layout:
    """Blocks whose clean tokens are all in the cache; each origin is a cache slot."""
    origin, slot, same_block = _blocks(origins, block_len)
    return Layout(
        position=origin + 1 + slot,
        sees=same_block,
        sees_cached=origin + 1,
        cacheable=jnp.zeros(slot.shape, bool),
        masked=jnp.ones(slot.shape, bool),
        slot=slot,
        origin=origin,
    )


def _blocks(origins: Int[Array, "batch blocks"], block_len: int) -> tuple[Array, Array, Array]:
    """For each mask: its origin, its slot, and which masks share its block."""
    origin = jnp.repeat(origins, block_len, axis=1)
    block, slot = jnp.divmod(jnp.broadcast_to(jnp.arange(origin.shape[1]), origin.shape), block_len)
    return origin, slot, block[:, None, :] == block[:, :, None]
