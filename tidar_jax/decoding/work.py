"""A step's work: rows that decode and parts of prompts, which go through the model as one list.

segment   row   tokens
0         3     a d d d                  an anchor and its drafts
1         5     a                        a row that is not drafting
2         0     t t t t t t t t          a part of a prompt, in as many segments as it needs
3         0     t t t
list            a d d d a t t t t t t t t t t t . . . .
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.state import NO_ROW, DecodeState, Rows
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params

NO_MASK = -1


class Shape(NamedTuple):
    """All that is static in a step, beside the lengths of its work's arrays."""

    tokens: int
    """Room in the list for clean tokens."""
    width: int
    """The most of them in one segment."""
    masks: int = 0
    """Room in the list for masks."""
    plan: Plan = Plan(1)
    """Of the rows whose masks are in this pass."""
    extras: bool = True
    """Whether it has what few requests use, and takes long to compile: rejection, penalties,
    grammars and the scoring of prompts."""


class Constrained(NamedTuple):
    """For the rows that have a grammar, the host has chosen the drafts and made each one's mask."""

    first_mask: Any
    """For each row: its anchor's line of `masks`, with the drafts' after it. Else NO_MASK."""
    drafts: Any
    parents: Any
    masks: Any
    """`[tokens, words]`: a bit for each token id that may come next."""


class Work(NamedTuple):
    """What the host sends for a step. Both lists are padded with NO_ROW."""

    rows: Any
    counts: Any
    """For each row: the most clean tokens that it may have."""
    with_masks: Any
    chunks: Any
    """`[segments, 3]`: a prompt's row, its first position to read, and a count."""
    table_updates: Any = None
    """For each segment: an entry's index, then each group's table entries from that index on."""
    constrained: Constrained | None = None


def with_table_updates(state: DecodeState, work: Work) -> DecodeState:
    if work.table_updates is None:
        return state
    rows = jnp.hstack([work.rows, work.chunks[:, 0]])
    groups = jnp.arange(state.tables.shape[1])
    first, entries = work.table_updates[:, 0], work.table_updates[:, 1:]
    entries = entries.reshape(len(rows), len(groups), -1)
    at = (rows[:, None, None], groups[:, None], first[:, None, None] + jnp.arange(entries.shape[2]))
    return state.replace(tables=state.tables.at[at].set(entries, mode="drop"))


def cache_for(state: DecodeState, work: Work, rows: Rows) -> Cache:
    """With a line for each segment: the rows that decode, and then the prompts'."""
    every_row, starts = jnp.hstack([work.rows, work.chunks[:, 0]]), work.chunks[:, 1]
    return state.cache_of(every_row, jnp.hstack([rows.length, starts]))


def text_at(state: DecodeState, rows: Array, start: Array, size: int) -> Int[Array, "rows size"]:
    return state.text.at[rows[:, None], start[:, None] + jnp.arange(size)].get(mode="clip")


def run(
    params: Params,
    state: DecodeState,
    work: Work,
    shape: Shape,
    cache: Cache,
    layout: Layout,
    tokens: Int[Array, "rows tokens"],
    real: Bool[Array, "rows tokens"],
) -> tuple[Layout, Any]:
    """The forward pass. `layout` has every segment; `tokens` and `real` lack only the prompts'."""
    row, start, count = work.chunks.T
    size = tokens.shape[1]
    tokens = jnp.vstack([tokens, text_at(state, row, start, size)])
    real = jnp.vstack([real, (jnp.arange(size) < count[:, None]) & (row != NO_ROW)[:, None]])
    layout = layouts.without_padding(layout, real, shape.tokens, shape.masks)
    return layout, params.forward(jnp.where(real, tokens, 0), layout, cache)
