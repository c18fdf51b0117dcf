"""A chain of drafts for the next step, from a block's final states or by copying alone."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.decoding.copying import continuation, copied_tokens
from tidar_jax.decoding.guidance import Guidance, Scores, guide
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.state import NO_TOKEN, DecodeState, Draft
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import read_out


def draft_scores(
    params: Params, states: Float[Array, "batch tokens width"], guidance: Guidance
) -> Scores:
    return guide(read_out(states, params.draft_readout), guidance)


def chain(params: Params, state: DecodeState, block: Float[Array, "batch drafts width"]) -> Draft:
    """`block` has a mask for each token after the anchor."""
    assert isinstance(state.draft, Draft)
    count, copy_match = block.shape[1], params.drafting.copy_match
    indices, rows = state.next_indices(count), jnp.arange(len(block))

    def draw(masks: Array, previous: Array, indices: Array) -> tuple[Array, Array]:
        states = params.draft_states(masks, previous)
        scores = draft_scores(params, states, state.guidance)
        return sample(scores, params.draft_vocabulary, indices, state.settings), states

    if not (params.drafting.head_width or copy_match):  # no draft needs the one before it
        tokens, states = draw(block, jnp.zeros_like(indices), indices)
        return state.draft.replace(tokens=tokens, states=states)

    def extend(text: Array, slot: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        known = state.cache.length + 1 + slot
        drawn = draw(block[:, slot, None], text[rows, known - 1, None], indices[:, slot, None])
        (token, drawn_from), copied = (x[:, 0] for x in drawn), jnp.zeros(len(rows), bool)
        if copy_match:
            # A guided request's two rows must agree, so both copy from the conditional one.
            copy, matched = (x[state.guidance.conditional] for x in continuation(text, known))
            copied = matched >= copy_match
            token = jnp.where(copied, copy, token)
        return text.at[rows, known].set(token, mode="drop"), (token, drawn_from, copied)

    _, by_slot = jax.lax.scan(extend, state.tokens, jnp.arange(count))
    tokens, states, copied = (x.swapaxes(0, 1) for x in by_slot)
    return state.draft.replace(tokens=tokens, states=states, copied=copied)


def copied_chain(state: DecodeState) -> Draft:
    """Prompt lookup, for a model with no masks."""
    assert isinstance(state.draft, Draft)
    # A guided request's two rows must agree, so both copy from the conditional one.
    text, length = (x[state.guidance.conditional] for x in (state.tokens, state.cache.length + 1))
    tokens, found = copied_tokens(text, length, state.plan.draft_len - 1)
    tokens = jnp.where(found[:, None], tokens, NO_TOKEN)
    return state.draft.replace(tokens=tokens, copied=jnp.ones(tokens.shape, bool))
