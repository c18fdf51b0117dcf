"""A tree of drafts: the K - 1 likeliest guesses, at whatever depth.

    anchor ─┬─ " the" ─┬─ " sky" ── " is"       Sure drafts, such as a long copy, make a chain.
            │          └─ " sun"                Doubtful ones get siblings.
            └─ " a"

A beam search over the masks and the copies proposes more than fit, and the likeliest stay. A draft
is never likelier than its parent, so they form a tree. So do the first few of them, and a step may
verify only those.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.decoding import copying
from tidar_jax.decoding.chain import Recent, draft_scores
from tidar_jax.decoding.sampling import gumbel
from tidar_jax.decoding.state import NO_TOKEN, Draft, Rows
from tidar_jax.model.params import Params

BEAM = 3
ANCHOR = -1


class Guesses(NamedTuple):
    tokens: Any
    chance: Any
    """That it and all before it are accepted."""
    parents: Any
    """An index into all the guesses, by depth and then by place in the beam, or ANCHOR."""
    copied: Any


def grow(
    params: Params, rows: Rows, recent: Recent, block: Float[Array, "batch masks width"], size: int
) -> Draft:
    """`block` has a mask for each of the first depths. Deeper drafts are copies."""
    (batch, depths, _), (text, length) = block.shape, recent
    beam, row = min(BEAM, size), jnp.arange(batch)[:, None]
    copies = bool(params.drafting.copy_match)

    def deepen(carry: tuple[Guesses, Array], depth: Array) -> tuple[tuple[Guesses, Array], Guesses]:
        tips, matched = carry
        tokens, chance = _mask_guesses(params, rows, block[:, depth], tips.tokens, depth)
        if copies:
            copy, sure = copying.guesses(text, length, matched, 1)
            chance, same = chance * (1 - sure), tokens == copy
            sure += (chance * same).sum(-1, keepdims=True) * (sure > 0)
            same &= sure > 0
            tokens, chance = jnp.dstack([tokens, copy]), jnp.dstack([chance * ~same, sure])
        chance, best = jax.lax.top_k((tips.chance[..., None] * chance).reshape(batch, -1), beam)
        (tip, child), last = jnp.divmod(best, tokens.shape[2]), tokens.shape[2] - 1
        parents = jnp.where(depth > 0, (depth - 1) * beam + tip, ANCHOR)
        tips = Guesses(tokens[row, tip, child], chance, parents, copies & (child == last))
        return (tips, copying.extended(text, matched[row, tip], tips.tokens)), tips

    place = jnp.tile(jnp.arange(beam), (batch, 1))
    anchor = text[row, length[:, None] - 1 + 0 * place]
    start = Guesses(anchor, (place == 0).astype(jnp.float32), place, place < 0)
    matched = jnp.repeat(copying.matches(text, length)[:, None], beam, axis=1)
    (tips, matched), guesses = jax.lax.scan(deepen, (start, matched), jnp.arange(depths))

    tokens, sure = copying.guesses(text, length, matched, size - depths)
    chance = tips.chance[..., None] * jnp.cumprod(sure * copies, axis=2)
    parents = place[..., None] + beam * jnp.arange(depths - 1, size - 1)
    deeper = Guesses(tokens, chance, parents, chance > 0)
    guesses = jax.tree.map(
        lambda first, rest: jnp.hstack([first.swapaxes(0, 1), rest.swapaxes(1, 2)]).reshape(
            batch, -1
        ),
        guesses,
        deeper,
    )
    return _likeliest(guesses, size)


def _mask_guesses(
    params: Params,
    rows: Rows,
    mask: Float[Array, "batch width"],
    previous: Int[Array, "batch beam"],
    depth: Array,
) -> tuple[Int[Array, "batch beam children"], Float[Array, "batch beam children"]]:
    """After each tip of the beam: the mask's best tokens under AR's noise, and their chances."""
    settings, beam = rows.settings, previous.shape[1]
    states = params.draft_states(jnp.repeat(mask[:, None], beam, axis=1), previous)
    scores = draft_scores(params, states, rows.guidance)

    def perturbed() -> Array:
        noise = gumbel(settings.seed, rows.next_indices(1) + depth, params.draft_vocabulary)
        return scores + settings.temperature[:, None, None] * noise

    scores = jax.lax.cond((settings.temperature > 0).any(), perturbed, lambda: scores)
    top, best = jax.lax.top_k(scores, min(beam, scores.shape[-1]))
    highest = top.max(-1, keepdims=True)  # after a slice of `top`, XLA would sort all the scores
    total = jnp.exp(scores - highest).sum(-1, keepdims=True)
    return params.draft_vocabulary[best], jnp.exp(top - highest) / total


def _likeliest(guesses: Guesses, size: int) -> Draft:
    chance, kept = jax.lax.top_k(guesses.chance, size)  # in a tie, a parent comes first
    tokens, _, parents, copied = (jnp.take_along_axis(x, kept, 1) for x in guesses)
    is_parent = (parents[:, :, None] == kept[:, None, :]) & jnp.tri(size, k=-1, dtype=bool)
    parents = (is_parent * jnp.arange(1, size + 1)).max(-1)
    return Draft(jnp.where(chance > 0, tokens, NO_TOKEN), parents, chance, copied)
