"""A tree of drafts: the K - 1 likeliest guesses, at whatever depth.

    anchor ─┬─ " the" ─┬─ " sky" ── " is"       Confident drafts form a chain.
            │          └─ " sun"                Uncertain ones get siblings.
            └─ " a"

A beam search over all the sources' guesses proposes more than fit, and the likeliest are kept. A
draft is never likelier than its parent, so the kept drafts form a tree. The first few of them also
form a tree, so a step may verify only those.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding.branching import unrolls_loops
from tidar_jax.decoding.sources.source import Recent, Source
from tidar_jax.decoding.state import NO_TOKEN, Draft

BEAM = 3
ANCHOR = -1


class Guesses(NamedTuple):
    tokens: Any
    probability: Any
    """The probability that the guess and all of its ancestors are accepted."""
    parents: Any
    """An index into all the guesses, by depth and then by place in the beam, or ANCHOR."""
    from_lookup: Any


class Search(NamedTuple):
    """The state of the beam search."""

    depth: Any
    tips: Guesses
    memories: list
    """Each source's state for the tips."""
    guesses: Guesses
    """`[batch, depths, beam]`. A depth that was not reached has probability 0."""


def grow(
    sources: Sequence[Source], recent: Recent, size: int, min_probability: Any = 0
) -> tuple[Draft, Any]:
    """Returns the tree, and the first source's last tips. The tree branches to the depth that every
    source can reach, and continues in chains.

    On a CPU, the search stops early if no tip of any row has `min_probability`, since their
    children would be too unlikely to verify. With such a limit, it also stops if all of a row's
    tips together could not repay the time of one more depth.
    """
    (text, length), batch = recent, len(recent.text)
    depths = min(source.depths for source in sources if source.depths)
    beam, row = min(BEAM, size), jnp.arange(batch)[:, None]
    depth_cost = sum(source.depth_cost for source in sources) * (min_probability > 0)

    def is_worth_deepening(search: Search) -> Array:
        is_likely = search.tips.probability.max() >= min_probability
        is_likely &= search.tips.probability.sum(1).max() >= depth_cost
        return (search.depth < depths) & (is_likely | (search.depth == 0))

    def deepen(search: Search) -> Search:
        depth, tips, memories, guesses = search
        pairs = zip(sources, memories, strict=True)
        memories = [source.advance(memory, tips.tokens, depth) for source, memory in pairs]
        tokens, probability, is_deterministic = _children(sources, memories, tips.tokens, depth)
        probability, best = jax.lax.top_k(
            (tips.probability[..., None] * probability).reshape(batch, -1), beam
        )
        tip, child = jnp.divmod(best, tokens.shape[2])
        parents = jnp.where(depth > 0, (depth - 1) * beam + tip, ANCHOR)
        tips = Guesses(tokens[row, tip, child], probability, parents, is_deterministic[child])
        pairs = zip(sources, memories, strict=True)
        memories = [source.follow(memory, tip, tips.tokens) for source, memory in pairs]
        guesses = jax.tree.map(lambda old, new: old.at[:, depth].set(new), guesses, tips)
        return Search(depth + 1, tips, memories, guesses)

    place = jnp.tile(jnp.arange(beam), (batch, 1))
    anchor = text[row, length[:, None] - 1 + 0 * place]
    start = Guesses(anchor, (place == 0).astype(jnp.float32), place, place < 0)
    memories = [source.tips(beam) for source in sources]
    empty = jax.tree.map(lambda x: jnp.zeros((batch, depths, beam), x.dtype), start)
    search = Search(jnp.int32(0), start, memories, empty)
    if unrolls_loops():
        search = jax.lax.fori_loop(0, depths, lambda _, so_far: deepen(so_far), search, unroll=True)
    else:
        search = jax.lax.while_loop(is_worth_deepening, deepen, search)
    depth, tips, memories, guesses = search
    guesses = jax.tree.map(lambda x: x.reshape(batch, -1), guesses)

    if deeper := sources[-1].run_on(memories[-1], size - depths):
        last_tips = tips.probability * (depth == depths)
        probability = last_tips[..., None] * jnp.cumprod(deeper[1], axis=2)
        parents = place[..., None] + beam * jnp.arange(depths - 1, size - 1)
        guesses = jax.tree.map(
            lambda first, rest: jnp.hstack([first, rest.swapaxes(1, 2).reshape(batch, -1)]),
            guesses,
            Guesses(
                deeper[0], probability, parents, (probability > 0) & sources[-1].is_deterministic
            ),
        )
    return _likeliest(guesses, size), memories[0]


def _children(
    sources: Sequence[Source], memories: list, previous: Array, depth: Array
) -> tuple[Array, Array, Array]:
    """Every source's guesses after each tip, their probabilities, and which are deterministic.

    A later source's probability is deducted from the earlier sources' guesses. If both make the
    same guess, the two are merged into the later one.
    """
    tokens, probability = sources[0].children(memories[0], previous, depth)
    is_deterministic = [sources[0].is_deterministic] * tokens.shape[2]
    for source, memory in zip(sources[1:], memories[1:], strict=True):
        source_tokens, source_probability = source.children(memory, previous, depth)
        probability = probability * (1 - source_probability.sum(-1, keepdims=True))
        same = (source_tokens[..., None] == tokens[..., None, :]) & (source_probability > 0)[
            ..., None
        ]
        source_probability += (probability[..., None, :] * same).sum(-1)
        tokens, probability = (
            jnp.dstack([tokens, source_tokens]),
            jnp.dstack([probability * ~same.any(2), source_probability]),
        )
        is_deterministic += [source.is_deterministic] * source_tokens.shape[2]
    return tokens, probability, jnp.array(is_deterministic)


def _likeliest(guesses: Guesses, size: int) -> Draft:
    """With fewer guesses than `size`, the last places stay empty."""
    missing = max(size - guesses.probability.shape[1], 0)
    guesses = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, missing))), guesses)
    probability, kept = jax.lax.top_k(guesses.probability, size)  # in a tie, a parent comes first
    tokens, _, parents, from_lookup = (jnp.take_along_axis(x, kept, 1) for x in guesses)
    is_parent = (parents[:, :, None] == kept[:, None, :]) & jnp.tri(size, k=-1, dtype=bool)
    parents = (is_parent * jnp.arange(1, size + 1)).max(-1)
    return Draft(jnp.where(probability > 0, tokens, NO_TOKEN), parents, probability, from_lookup)
