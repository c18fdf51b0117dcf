"""A chain of drafts: from a block's final states, or by copying alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.decoding import copying
from tidar_jax.decoding.guidance import Guidance, Scores, guide
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.state import NO_TOKEN, Draft, Rows
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import read_out

States = Float[Array, "batch drafts width"]


class Recent(NamedTuple):
    """The end of each row's text, up to its anchor, with room after it for the drafts."""

    text: Array
    length: Array


def draft_scores(params: Params, states: States, guidance: Guidance) -> Scores:
    return guide(read_out(states, params.draft_readout), guidance)


def from_masks(params: Params, rows: Rows, recent: Recent, block: States) -> tuple[Draft, States]:
    """`block` has a mask for each draft. Also returns the states that they were drawn from."""
    count, copy_match = block.shape[1], params.drafting.copy_match
    indices, row = rows.next_indices(count), jnp.arange(len(block))

    def draw(masks: Array, previous: Array, indices: Array) -> tuple[Array, Array, Array]:
        states = params.draft_states(masks, previous)
        scores = draft_scores(params, states, rows.guidance)
        sure = jnp.exp(scores.max(-1) - jax.nn.logsumexp(scores, -1))
        return sample(scores, params.draft_vocabulary, indices, rows.settings), sure, states

    if not (params.drafting.head_width or copy_match):  # no draft needs the one before it
        tokens, sure, states = draw(block, jnp.zeros_like(indices), indices)
        return _chain(tokens, sure, jnp.zeros(tokens.shape, bool)), states

    def extend(text: Array, depth: Array) -> tuple[Array, tuple[Array, ...]]:
        known = recent.length + depth
        drawn = draw(block[:, depth, None], text[row, known - 1, None], indices[:, depth, None])
        (token, sure, state), copied = (x[:, 0] for x in drawn), jnp.zeros(len(row), bool)
        if copy_match:
            copy, matched = copying.continuation(text, known)
            copied = matched >= copy_match
            token, sure = (
                jnp.where(copied, copy, token),
                jnp.where(copied, copying.chance(matched), sure),
            )
        return text.at[row, known].set(token, mode="drop"), (token, sure, copied, state)

    _, by_depth = jax.lax.scan(extend, recent.text, jnp.arange(count))
    *parts, states = (x.swapaxes(0, 1) for x in by_depth)
    return _chain(*parts), states


def by_copying(recent: Recent, size: int) -> Draft:
    """Prompt lookup, for a model with no masks."""
    tokens, sure = copying.copied_tokens(*recent, size)
    return _chain(jnp.where(sure > 0, tokens, NO_TOKEN), sure, jnp.ones(tokens.shape, bool))


def _chain(tokens: Array, sure: Array, copied: Array) -> Draft:
    parents = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return Draft(tokens, parents, jnp.cumprod(sure, axis=1), copied)
