"""Builds a chain of drafts. At each depth, the last source that offers a draft supplies it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding.branching import unrolls_loops
from tidar_jax.decoding.sources.source import Drawn, Recent, Source
from tidar_jax.decoding.state import NO_TOKEN, Draft


def draw(sources: Sequence[Source], recent: Recent, size: int) -> tuple[Draft, Array | None, Any]:
    """Returns the chain, the states that the first source sampled from, if it has any, and its tip.
    The other sources draw from the text alone."""
    first, *others = sources
    row, tip = jnp.arange(len(recent.text)), first.tips(1)

    def extend(carry: tuple[Array, Any], depth: Array) -> tuple[Any, Any]:
        text, tip = carry
        so_far = Recent(text, recent.length + depth)
        tip = first.advance(tip, so_far.last_token[:, None], depth)
        drawn = first.draw(tip, so_far, depth)
        is_deterministic = jnp.full(drawn.tokens.shape, first.is_deterministic)
        for source in others:
            proposal = source.draw(None, so_far, depth)
            tokens, probability = (
                jnp.where(proposal.offered, proposal[i], drawn[i]) for i in range(2)
            )
            drawn = Drawn(tokens, probability, drawn.offered | proposal.offered, drawn.states)
            is_deterministic = jnp.where(
                proposal.offered, source.is_deterministic, is_deterministic
            )
        text = text.at[row, so_far.length].set(drawn.tokens[:, 0], mode="drop")
        return (text, tip), (drawn, is_deterministic)

    if not others and (drawn := first.chain(size)):
        is_deterministic = jnp.full(drawn.tokens.shape, first.is_deterministic)
    else:
        (_, tip), by_depth = jax.lax.scan(
            extend, (recent.text, tip), jnp.arange(size), unroll=unrolls_loops()
        )
        drawn, is_deterministic = jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), by_depth)
    assert drawn
    tokens = jnp.where(drawn.offered, drawn.tokens, NO_TOKEN)
    parents = jnp.broadcast_to(jnp.arange(size), tokens.shape)
    probability = jnp.cumprod(drawn.probability, axis=1)
    return Draft(tokens, parents, probability, is_deterministic), drawn.states, tip
