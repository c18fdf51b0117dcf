"""Makes the drafts for some rows' next step, from the drafter, prompt lookup and a prediction."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding import chain, tree
from tidar_jax.decoding.branching import only_if
from tidar_jax.decoding.settings import Features, Plan
from tidar_jax.decoding.sources.prediction import WINDOW_LEN, predicted_chain
from tidar_jax.decoding.sources.prompt_lookup import PromptLookup
from tidar_jax.decoding.sources.source import DraftRequest, Drawn, Recent, Source
from tidar_jax.decoding.state import NO_ROW, DecodeState, Draft, Indices, put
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
    # A guided request's two rows must agree, so both draft from the conditional row's text.
    row = jnp.where(chosen == NO_ROW, 0, chosen)[rows.guidance.conditional]
    recent = _recent(state, row, (rows.length + 1)[rows.guidance.conditional], size)
    passages_len, window = 0, None
    if state.reference is not None:
        passages, window = state.reference[row, :-WINDOW_LEN], state.reference[row, -WINDOW_LEN:]
        # The row's own text comes last, so it wins among equally long matches.
        passages_len = passages.shape[1]
        recent = Recent(jnp.hstack([passages, recent.text]), passages_len + recent.length)
    sources: list[Source] = []  # where two sources offer a draft, the later one wins
    if drafter.is_learned:
        state, source = drafter.propose(params, state, DraftRequest(chosen, rows, recent, plan))
        sources.append(source)
    if drafter.lookup_match:
        sources.append(
            PromptLookup(recent, drafter.lookup_match, passages_len, drafter.copy_window)
        )

    if plan.layout == "tree" and not all(source.is_deterministic for source in sources):
        drafted, tips = tree.grow(sources, recent, size, min_probability)
    else:
        drafted, states, tips = chain.draw(sources, recent, size)
        if states is not None:
            state = state.replace(draft_states=put(state.draft_states, chosen, states))
    state = sources[0].finish(state, tips)
    if window is not None and features == Features.ALL:
        drafted = _with_prediction(drafted, predicted_chain(window, recent, rows.reply_len, size))
    return state.replace(draft=put(state.draft, chosen, drafted)), drafted


def _with_prediction(drafted: Draft, predicted: Drawn) -> Draft:
    return only_if(
        predicted.offered.any(),
        lambda: tree.with_chain(drafted, chain.as_draft(predicted)),
        lambda: drafted,
    )


def _recent(state: DecodeState, row: Indices, length: Indices, drafts: int) -> Recent:
    size = min(LOOKUP_WINDOW, state.text.shape[1])
    start = jnp.clip(length + drafts - size, 0, state.text.shape[1] - size)

    def window(row: Array, start: Array) -> Array:
        return jax.lax.dynamic_slice(state.text, (row, start), (1, size))[0]

    return Recent(jax.vmap(window)(row, start), length - start)
