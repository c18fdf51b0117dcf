"""Drafts from a block of masks that goes through the backbone's layers: all of them in a joint
model, or the last few with a drafter's adapters."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.decoding.guidance import Guidance, Scores, guide
from tidar_jax.decoding.sampling import gumbel, sample
from tidar_jax.decoding.sources.source import Drafting, Drawn, Recent
from tidar_jax.decoding.state import DecodeState, Rows, put, take
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache, Pool
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import read_out

States = Float[Array, "batch drafts width"]


def prepare(params: Params, state: DecodeState, drafting: Drafting) -> tuple[DecodeState, "Masks"]:
    """The last step kept the block's final states or, if it had no masks, its origin's state."""
    (chosen, rows, recent, plan), config = drafting, params.drafting
    block = take(state.draft_states, chosen, masks := plan.masks(config))
    if not plan.masks_in_pass(config):
        cache = state.cache_of(chosen, rows.length)
        block, pool = run_block(params, cache, block[:, 0], anchor_of(recent), masks)
        state = state.replace(pool=pool)
        if not config.shallow:  # a pass of full depth counts as a step
            steps = put(state.rows.steps, chosen, rows.steps + rows.active)
            state = state.replace(rows=state.rows.replace(steps=steps))
    return state, Masks(params, rows, block[:, 1 - config.shift :])  # less the anchor's own mask


def run_block(
    params: Params, cache: Cache, origin_state: Array, anchor: Array, masks: int
) -> tuple[Float[Array, "batch masks width"], Pool]:
    """One block after the cache's last token. Masks that join late skip the early layers.

    The pool is unchanged. But a kernel has had it, so to keep the old one would copy it.
    """
    layout = layouts.blocks_alone(cache.length[:, None] - 1, masks)
    masked = layout.slot >= params.drafting.reveals_anchor
    layout = layout.replace(origin=jnp.zeros_like(layout.origin), masked=masked)
    tokens = jnp.where(masked, 0, anchor[:, None])
    output = params.for_masks_alone.forward(tokens, layout, cache, origin_state[:, None])
    assert output.cache is not None
    return output.hidden, output.cache.pool


def anchor_of(recent: Recent) -> Array:
    return recent.text[jnp.arange(len(recent.text)), recent.length - 1]


def draft_scores(params: Params, states: States, guidance: Guidance) -> Scores:
    return guide(read_out(states, params.draft_readout), guidance)


@dataclass
class Masks:
    """A `Source`, from a block's final states: one for each depth."""

    params: Params
    rows: Rows
    block: Array
    certain: bool = False

    def __post_init__(self) -> None:
        self.depths = self.block.shape[1]

    def chain(self, size: int) -> Drawn | None:
        if self.params.drafting.head_width:
            return None
        indices = self.rows.next_indices(size)
        return self._sampled(self.block, jnp.zeros_like(indices), indices)

    def draw(self, recent: Recent, depth: Array) -> Drawn:
        index = self.rows.next_indices(1) + depth
        return self._sampled(self.block[:, depth, None], anchor_of(recent)[:, None], index)

    def tips(self, beam: int) -> None:
        return None

    def children(self, tips: Any, previous: Array, depth: Array) -> tuple[Array, Array]:
        """The mask's best tokens under AR's noise."""
        params, rows, beam = self.params, self.rows, previous.shape[1]
        states = params.draft_states(jnp.repeat(self.block[:, depth, None], beam, axis=1), previous)
        scores, settings = draft_scores(params, states, rows.guidance), rows.settings

        def perturbed() -> Array:
            noise = gumbel(settings.seed, rows.next_indices(1) + depth, params.draft_vocabulary)
            return scores + settings.temperature[:, None, None] * noise

        scores = jax.lax.cond((settings.temperature > 0).any(), perturbed, lambda: scores)
        top, best = jax.lax.top_k(scores, min(beam, scores.shape[-1]))
        highest = top.max(-1, keepdims=True)  # after a slice of `top`, XLA would sort all scores
        total = jnp.exp(scores - highest).sum(-1, keepdims=True)
        return params.draft_vocabulary[best], jnp.exp(top - highest) / total

    def follow(self, tips: Any, kept: Array, tokens: Array) -> None:
        return None

    def run_on(self, tips: Any, size: int) -> None:
        return None

    def _sampled(self, masks: Array, previous: Array, indices: Array) -> Drawn:
        states = self.params.draft_states(masks, previous)
        scores = draft_scores(self.params, states, self.rows.guidance)
        tokens = sample(scores, self.params.draft_vocabulary, indices, self.rows.settings)
        probability = jnp.exp(scores.max(-1) - jax.nn.logsumexp(scores, -1))
        return Drawn(tokens, probability, jnp.ones(tokens.shape, bool), states)
