"""Makes the drafts for some rows' next step, from the model's drafter and from prompt lookup."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding import chain, tree
from tidar_jax.decoding.settings import Features, Plan
from tidar_jax.decoding.sources.prompt_lookup import PromptLookup
from tidar_jax.decoding.sources.source import DraftRequest, Recent, Source
from tidar_jax.decoding.state import NO_ROW, DecodeState, Draft, Indices, Rows, put
from tidar_jax.model.params import Params

LOOKUP_WINDOW = 8192
"""Prompt lookup searches this many of the latest tokens."""


def draft(
    params: Params,
    state: DecodeState,
    chosen: Indices,
    plan: Plan,
    features: Features = Features.ALL,
    min_probability: Any = 0,
) -> tuple[DecodeState, Draft]:
    """Drafts that are less likely than `min_probability` may be left without children."""
    rows, size, drafter = state.rows.take(chosen, features), plan.draft_len - 1, params.drafter
    recent = _recent(state, chosen, rows, size)
    sources: list[Source] = []  # where two sources offer a draft, the later one wins
    if drafter.is_learned:
        state, source = drafter.propose(params, state, DraftRequest(chosen, rows, recent, plan))
        sources.append(source)
    if drafter.lookup_match:
        sources.append(PromptLookup(recent, drafter.lookup_match))

    if plan.layout == "tree" and not all(source.is_deterministic for source in sources):
        drafted, tips = tree.grow(sources, recent, size, min_probability)
    else:
        drafted, states, tips = chain.draw(sources, recent, size)
        if states is not None:
            state = state.replace(draft_states=put(state.draft_states, chosen, states))
    state = sources[0].finish(state, tips)
    return state.replace(draft=put(state.draft, chosen, drafted)), drafted


def _recent(state: DecodeState, chosen: Indices, rows: Rows, drafts: int) -> Recent:
    # A guided request's two rows must agree, so both search the conditional row's text.
    row, length = (x[rows.guidance.conditional] for x in (chosen, rows.length + 1))
    size = min(LOOKUP_WINDOW, state.text.shape[1])
    start = jnp.clip(length + drafts - size, 0, state.text.shape[1] - size)

    def window(row: Array, start: Array) -> Array:
        return jax.lax.dynamic_slice(state.text, (row, start), (1, size))[0]

    row = jnp.where(row == NO_ROW, 0, row)
    text, length = jax.vmap(window)(row, start), length - start
    if state.reference is None:
        return Recent(text, length)
    # The row's own text comes last, so it wins among equally long matches.
    return Recent(jnp.hstack([state.reference[row], text]), state.reference.shape[1] + length)
