"""A step's work: rows that decode and parts of prompts, which go through the model as one list.

segment   row   tokens
0         3     a d d d                  an anchor and its drafts
1         5     a                        a row that is not drafting
2         0     t t t t t t t t          a part of a prompt, in as many segments as it needs
3         0     t t t
list            a d d d a t t t t t t t t t t t . . . .
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tidar_jax.decoding.settings import Features, Plan
from tidar_jax.decoding.state import NO_ROW, DecodeState, Rows
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params

NO_GRAMMAR_MASK = -1


class Shape(NamedTuple):
    """A step's static arguments, apart from the shapes of the arrays in `Work`."""

    tokens: int
    """The number of entries for real tokens in the token list."""
    width: int
    """The most real tokens in one segment."""
    masks: int = 0
    """The number of entries for mask tokens in the token list."""
    plan: Plan = Plan(1)
    """The plan of the rows whose masks are in this pass."""
    features: Features = Features.ALL


class Constrained(NamedTuple):
    """For the rows that have a grammar, the host has chosen the drafts and made each one's mask."""

    first_grammar_mask: Any
    """For each row, the index of its anchor's grammar mask, or NO_GRAMMAR_MASK. The masks of its
    drafts follow that one."""
    drafts: Any
    parents: Any
    grammar_masks: Any
    """`[tokens, words]`: a bit for each token id that may come next."""


class Work(NamedTuple):
    """What the host sends for a step. `rows` and `chunks[:, 0]` are padded with NO_ROW."""

    rows: Any
    counts: Any
    """For each row: the most real tokens that it may verify."""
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
    """Returns a cache with one batch entry per segment: decoding rows, then prompt segments."""
    every_row, starts = jnp.hstack([work.rows, work.chunks[:, 0]]), work.chunks[:, 1]
    return state.cache_of(every_row, jnp.hstack([rows.length, starts]))


def text_at(state: DecodeState, rows: Array, start: Array, size: int) -> Int[Array, "rows size"]:
    tokens = state.text.at[rows[:, None], start[:, None] + jnp.arange(size)].get(mode="clip")
    # XLA would repeat this read after the step's write, and copy every row's text to allow that.
    return jax.lax.optimization_barrier(tokens)


def run(
    params: Params,
    state: DecodeState,
    work: Work,
    shape: Shape,
    cache: Cache,
    layout: Layout,
    tokens: Int[Array, "rows tokens"],
    valid: Bool[Array, "rows tokens"],
) -> tuple[Layout, Any]:
    """Runs the forward pass. `layout` covers all segments. `tokens` and `valid`, which is false for
    padding, cover the decoding rows, and the prompt segments are appended here."""
    row, start, count = work.chunks.T
    size = tokens.shape[1]
    tokens = jnp.vstack([tokens, text_at(state, row, start, size)])
    valid = jnp.vstack([valid, (jnp.arange(size) < count[:, None]) & (row != NO_ROW)[:, None]])
    is_prompt = (jnp.arange(len(valid)) >= len(work.rows))[:, None]
    layout = layout.replace(cacheable=jnp.where(is_prompt, valid, layout.cacheable))
    layout = layouts.without_padding(layout, valid, shape.tokens, shape.masks)
    return layout, params.forward(jnp.where(valid, tokens, 0), layout, cache)
