"""Makes the drafts that some rows' next step will verify, from the sources that the model has."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding import chain, tree
from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.sources import dflash, masks, prompt_lookup
from tidar_jax.decoding.sources.source import Drafting, Prepare, Recent
from tidar_jax.decoding.state import NO_ROW, DecodeState, Draft, Indices, Rows, put
from tidar_jax.model.config import DrafterConfig
from tidar_jax.model.params import Params

LOOKUP_WINDOW = 8192
"""Drafts are copied from this many of the latest tokens."""


def sources_of(config: DrafterConfig) -> list[Prepare]:
    """Where two have a draft, the later one goes first."""
    trained: Prepare = dflash.prepare if config.dflash else masks.prepare
    return [trained] * bool(config.mask_embeddings) + [prompt_lookup.prepare] * bool(
        config.copy_match
    )


def draft(
    params: Params, state: DecodeState, chosen: Indices, plan: Plan
) -> tuple[DecodeState, Draft]:
    rows, size, sources = state.rows.take(chosen), plan.draft_len - 1, []
    recent = _recent(state, chosen, rows, size)
    for prepare in sources_of(params.drafting):
        state, source = prepare(params, state, Drafting(chosen, rows, recent, plan))
        sources.append(source)

    if plan.layout == "tree" and not all(source.certain for source in sources):
        drafted = tree.grow(sources, recent, size)
    else:
        drafted, states = chain.draw(sources, recent, size)
        if states is not None:
            state = state.replace(draft_states=put(state.draft_states, chosen, states))
    return state.replace(draft=put(state.draft, chosen, drafted)), drafted


def _recent(state: DecodeState, chosen: Indices, rows: Rows, room: int) -> Recent:
    # A guided request's two rows must agree, so both copy from the conditional one.
    row, length = (x[rows.guidance.conditional] for x in (chosen, rows.length + 1))
    size = min(LOOKUP_WINDOW, state.text.shape[1])
    start = jnp.clip(length + room - size, 0, state.text.shape[1] - size)

    def window(row: Array, start: Array) -> Array:
        return jax.lax.dynamic_slice(state.text, (row, start), (1, size))[0]

    return Recent(jax.vmap(window)(jnp.where(row == NO_ROW, 0, row), start), length - start)
