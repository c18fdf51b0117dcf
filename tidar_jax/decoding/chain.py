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
        for source in others:
            proposal = source.draw(None, so_far, depth)
            replaced = {
                name: jnp.where(proposal.offered, getattr(proposal, name), getattr(drawn, name))
                for name in ("tokens", "probability", "offered", "source")
            }
            drawn = drawn._replace(**replaced)
        text = text.at[row, so_far.length].set(drawn.tokens[:, 0], mode="drop")
        return (text, tip), _with_each_source(drawn)

    if others or not (drawn := first.chain(size)):
        (_, tip), by_depth = jax.lax.scan(
            extend, (recent.text, tip), jnp.arange(size), unroll=unrolls_loops()
        )
        drawn = jax.tree.map(lambda x: x[:, :, 0].swapaxes(0, 1), by_depth)
    assert drawn
    return as_draft(drawn), drawn.states, tip


def as_draft(drawn: Drawn) -> Draft:
    tokens = jnp.where(drawn.offered, drawn.tokens, NO_TOKEN)
    parents = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    probability = jnp.cumprod(drawn.probability, axis=1)
    return Draft(tokens, parents, probability, _with_each_source(drawn).source)


def _with_each_source(drawn: Drawn) -> Drawn:
    return drawn._replace(source=jnp.full(drawn.tokens.shape, drawn.source, jnp.int8))
