"""Where the tokens of a pass find their keys, as index arrays that all layers share.

A real token's result must be the same bits in any pass, so the order of its sums may depend only on
positions in its own text. A tree of drafts is the obstacle: its keys are written in the order of
the list, and not at their positions. So a real token takes its keys in two parts (RECENT = 4):

    position    0 1 2 3 | 4 5 6 7 | 8 9
    text        t t t t | t t t a | c d        d's ancestors are a and c
    pages       t t t t | t t t a | b c d      b is another child of a
    in blocks   x x x x | x x                  read from the pages, at fixed positions
    recent                    t a   c d        gathered for this token, in the order of the text

No draft is deeper than RECENT, so the keys before the recent ones are always in place. Masks only
propose drafts. They take their row's committed keys in blocks, and the rest from the token list.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

PAGE_SIZE = 16
RECENT = 32
"""At least the most tokens in a tree of drafts."""
TILE_TOKENS = 16
"""The tokens that share one read of their row's pages."""


class Prefixes(NamedTuple):
    """Where each segment's keys and values are. This pass's real tokens are already written."""

    keys: Array
    """`[layers, pages, PAGE_SIZE, kv_heads * head_dim]`, like `values`."""
    values: Array
    layer: Any
    """The index along the first axis of `keys` and `values`."""
    tables: Array
    """`[segments, table_len]`: each segment's pages, in order."""
    lengths: Array
    """The tokens that each segment's row had before this pass."""
    earliest: Array | None = None
    """`[entries]`: the first position in each token's sliding window."""


class Tokens(struct.PyTreeNode):
    """A pass's tokens as one list: the real ones, segment by segment, and then the masks."""

    segment: Int[Array, " entries"]
    """-1 for an unused entry."""
    index: Int[Array, " entries"]
    """The token's index within its segment."""
    position: Int[Array, " entries"]
    attention_mask: Bool[Array, "segments tokens tokens"]
    real_len: int = struct.field(pytree_node=False)


class Tiles(NamedTuple):
    """Runs of consecutive entries from one segment. The tiles that are in use come first."""

    first: Array
    sizes: Array
    """Each tile's number of entries, or 0 if it is unused."""
    of_entry: Array
    place: Array
    """Each entry's index within its tile."""


def tiles_of(segment: Int[Array, " entries"], size: int, max_runs: int) -> Tiles:
    """Cuts each run of equal segments into tiles of at most `size` entries."""
    entry, used = jnp.arange(len(segment)), segment >= 0
    run_start = jax.lax.cummax(jnp.where(segment != jnp.roll(segment, 1), entry, 0))
    place = (entry - run_start) % size
    of_entry = jnp.maximum(jnp.cumsum(used & (place == 0)) - 1, 0)
    most = min(len(segment), (len(segment) + max_runs * (size - 1)) // size)
    tile, nothing = jnp.where(used, of_entry, most), jnp.zeros(most, jnp.int32)
    first = nothing.at[jnp.where(place == 0, tile, most)].add(entry, mode="drop")
    return Tiles(first, nothing.at[tile].add(1, mode="drop"), of_entry, place)


def block_range(prefixes: Prefixes, tokens: Tokens) -> tuple[Array, Array]:
    """For each entry: the start and the end of the positions that it takes in blocks."""
    real = jnp.arange(len(tokens.segment)) < tokens.real_len
    end = jnp.where(real, tokens.position + 1 - RECENT, prefixes.lengths[tokens.segment])
    return _earliest(prefixes, tokens), jnp.maximum(end, 0)


def recent_keys(prefixes: Prefixes, tokens: Tokens) -> tuple[Array, Array]:
    """For each real entry: the pool's rows that hold its last RECENT positions, and how many of
    those lie before its window or its text. These repeat the first row that it does attend to."""
    segment, index, position, earliest = (
        x[: tokens.real_len, None]
        for x in (tokens.segment, tokens.index, tokens.position, _earliest(prefixes, tokens))
    )
    start, length = position + 1 - RECENT, prefixes.lengths[segment]
    wanted = jnp.maximum(start + jnp.arange(RECENT), earliest)
    ancestors_up_to = jnp.cumsum(tokens.attention_mask[segment, index], axis=-1)
    ancestor = (ancestors_up_to <= (wanted - length)[..., None]).sum(-1)
    entry, offset = jnp.divmod(jnp.minimum(wanted, length) + ancestor, PAGE_SIZE)
    page = prefixes.tables.at[segment, entry].get(mode="clip")
    page = jnp.clip(page, 0, prefixes.keys.shape[1] - 1)  # padding may have no page
    return page * PAGE_SIZE + offset, jnp.maximum(earliest - start, 0)[:, 0]


def visible_to_masks(
    prefixes: Prefixes, tokens: Tokens, among: Int[Array, "masks entries"] | slice = slice(None)
) -> Bool[Array, "masks entries"]:
    """The entries that each mask attends to: among the whole list, or among those given for it."""
    segment, index, earliest = (
        x[tokens.real_len :, None]
        for x in (tokens.segment, tokens.index, _earliest(prefixes, tokens))
    )
    in_reach = (segment == tokens.segment[among]) & (tokens.position[among] >= earliest)
    return in_reach & (segment >= 0) & tokens.attention_mask[segment, index, tokens.index[among]]


def _earliest(prefixes: Prefixes, tokens: Tokens) -> Array:
    return jnp.zeros_like(tokens.position) if prefixes.earliest is None else prefixes.earliest
