"""Turns a block's final states into the next step's drafts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.decoding.copying import continuation
from tidar_jax.decoding.guidance import Guidance, Scores, guide
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.state import DecodeState, Draft
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import read_out


def draft_scores(
    params: Params, states: Float[Array, "batch tokens width"], guidance: Guidance
) -> Scores:
    return guide(read_out(states, params.draft_readout), guidance)


def redraft(
    params: Params, state: DecodeState, block: Float[Array, "batch masks width"]
) -> DecodeState:
    """Drafts the tokens after the anchor, from the block that follows the cached tokens.

    They are its last K - 1 masks in both recipes: a joint block's first mask predicts the anchor.
    """
    count, copy_match = state.plan.draft_len - 1, params.drafting.copy_match
    if not count:
        return state
    block, indices = block[:, -count:], state.next_indices(count)

    def draw(masks: Array, previous: Array, indices: Array) -> Draft:
        states = params.draft_states(masks, previous)
        scores = draft_scores(params, states, state.guidance)
        tokens = sample(scores, params.draft_vocabulary, indices, state.settings)
        return Draft(tokens, states, jnp.zeros(tokens.shape, bool))

    if not (params.drafting.head_width or copy_match):  # no draft needs the one before it
        return state.replace(draft=draw(block, jnp.zeros_like(indices), indices))

    rows = jnp.arange(len(block))

    def extend(text: Array, slot: Array) -> tuple[Array, Draft]:
        known = state.cache.length + 1 + slot
        draft = draw(block[:, slot, None], text[rows, known - 1, None], indices[:, slot, None])
        if copy_match:
            # A guided request's two rows must agree, so both copy from the conditional one.
            copy, matched = (x[state.guidance.conditional, None] for x in continuation(text, known))
            copied = matched >= copy_match
            draft = draft.replace(tokens=jnp.where(copied, copy, draft.tokens), copied=copied)
        return text.at[rows, known].set(draft.tokens[:, 0], mode="drop"), draft

    _, by_slot = jax.lax.scan(extend, state.tokens, jnp.arange(count))
    return state.replace(draft=jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), by_slot))
