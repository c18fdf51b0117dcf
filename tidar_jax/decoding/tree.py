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
from tidar_jax.model import layout as layouts

BEAM = 3
ANCHOR = -1


class Guesses(NamedTuple):
    tokens: Any
    probability: Any
    """The probability that the guess and all of its ancestors are accepted."""
    parents: Any
    """An index into all the guesses, by depth and then by place in the beam, or ANCHOR."""
    source: Any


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
        tokens, probability, origins = _children(sources, memories, tips.tokens, depth)
        probability, best = jax.lax.top_k(
            (tips.probability[..., None] * probability).reshape(batch, -1), beam
        )
        tip, child = jnp.divmod(best, tokens.shape[2])
        parents = jnp.where(depth > 0, (depth - 1) * beam + tip, ANCHOR)
        tips = Guesses(tokens[row, tip, child], probability, parents, origins[row, tip, child])
        pairs = zip(sources, memories, strict=True)
        memories = [source.follow(memory, tip, tips.tokens) for source, memory in pairs]
        guesses = jax.tree.map(lambda old, new: old.at[:, depth].set(new), guesses, tips)
        return Search(depth + 1, tips, memories, guesses)

    place = jnp.tile(jnp.arange(beam), (batch, 1))
    anchor = text[row, length[:, None] - 1 + 0 * place]
    start = Guesses(anchor, (place == 0).astype(jnp.float32), place, place.astype(jnp.int8))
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
        origins = _origins(sources[-1], memories[-1], deeper[0])
        guesses = jax.tree.map(
            lambda first, rest: jnp.hstack([first, rest.swapaxes(1, 2).reshape(batch, -1)]),
            guesses,
            Guesses(deeper[0], probability, parents, origins),
        )
    return _likeliest(guesses, size), memories[0]


def with_chain(tree: Draft, chain: Draft) -> Draft:
    """The likeliest drafts of a tree and of a chain of the same size, which was made apart from it.

    The tree's probabilities hold if the chain is wrong. A draft that is in both is the chain's. A
    row whose chain is empty keeps its tree as it is.
    """
    (batch, size), layout = tree.tokens.shape, layouts.tree(0 * tree.parents[:, 0], tree.parents)
    row, place = jnp.arange(batch)[:, None], jnp.arange(size)
    depth, ancestors = layout.position[:, 1:] - 1, layout.attention_mask[:, 1:, 1:]
    agrees = (tree.tokens == chain.tokens[row, depth]) & (tree.tokens != NO_TOKEN)
    in_chain = (agrees[:, None] | ~ancestors).all(-1)

    is_same = in_chain[:, None] & (depth[:, None] == place[:, None])
    in_tree = (is_same * tree.probability[:, None]).max(-1)
    # Rounding must not make a draft less likely than its children.
    in_either = jnp.maximum(1 - (1 - chain.probability) * (1 - in_tree), in_tree)
    shared = (ancestors & in_chain[:, None]).sum(-1)
    unshared = tree.probability * (1 - chain.probability.at[row, shared].get(mode="clip"))
    parents = jnp.where(shared == depth, depth - 1, size + tree.parents - 1)
    guesses = jax.tree.map(
        lambda *both: jnp.hstack(both),
        Guesses(chain.tokens, in_either, chain.parents - 1, chain.source),
        Guesses(
            tree.tokens, unshared * ~in_chain * (tree.tokens != NO_TOKEN), parents, tree.source
        ),
    )
    has_chain = chain.tokens[:, :1] != NO_TOKEN
    return jax.tree.map(
        lambda new, old: jnp.where(has_chain, new.astype(old.dtype), old),
        _likeliest(guesses, size),
        tree,
    )


def _children(
    sources: Sequence[Source], memories: list, previous: Array, depth: Array
) -> tuple[Array, Array, Array]:
    """Every source's guesses after each tip, their probabilities, and where they came from.

    A later source's probability is deducted from the earlier sources' guesses. If both make the
    same guess, the two are merged into the later one.
    """
    tokens, probability = sources[0].children(memories[0], previous, depth)
    origins = [_origins(sources[0], memories[0], tokens)]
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
        origins.append(_origins(source, memory, source_tokens))
    return tokens, probability, jnp.dstack(origins)


def _origins(source: Source, tips: Any, tokens: Array) -> Array:
    """`Draft.source` for the `[batch, beam, count]` tokens that a source has put after its tips."""
    return jnp.full(tokens.shape, jnp.asarray(source.source_after(tips))[..., None], jnp.int8)


def _likeliest(guesses: Guesses, size: int) -> Draft:
    """With fewer guesses than `size`, the last places stay empty."""
    missing = max(size - guesses.probability.shape[1], 0)
    guesses = jax.tree.map(lambda x: jnp.pad(x, ((0, 0), (0, missing))), guesses)
    probability, kept = jax.lax.top_k(guesses.probability, size)  # in a tie, a parent comes first
    tokens, _, parents, source = (jnp.take_along_axis(x, kept, 1) for x in guesses)
    is_parent = (parents[:, :, None] == kept[:, None, :]) & jnp.tri(size, k=-1, dtype=bool)
    parents = (is_parent * jnp.arange(1, size + 1)).max(-1)
    return Draft(jnp.where(probability > 0, tokens, NO_TOKEN), parents, probability, source)
