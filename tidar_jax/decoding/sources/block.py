"""Drafts from a block of hidden states, one for each depth, such as the final states of masks."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.decoding.branching import only_if
from tidar_jax.decoding.guidance import Scores, guide
from tidar_jax.decoding.sampling import gumbel, sample
from tidar_jax.decoding.settings import Features
from tidar_jax.decoding.sources.source import Drawn, Recent, Source
from tidar_jax.decoding.state import Rows
from tidar_jax.model.params import Params


def draft_scores(
    params: Params,
    states: Float[Array, "batch drafts width"],
    rows: Rows,
    logits: Array | None = None,
) -> Scores:
    """`logits` are those of the states, if the caller has them already."""
    logits = params.draft_logits(states) if logits is None else logits
    return guide(logits, rows.guidance, rows.settings.features)


def sample_drafts(
    params: Params, states: Array, rows: Rows, indices: Array, logits: Array | None = None
) -> Drawn:
    """Samples a chain's drafts at these output indices, from inputs of the output matrix."""
    scores = draft_scores(params, states, rows, logits)
    tokens = sample(scores, params.draft_vocabulary, indices, rows.settings)
    probability = jnp.exp(scores.max(-1) - jax.nn.logsumexp(scores, -1))
    return Drawn(tokens, probability, jnp.ones(tokens.shape, bool), states)


def best_children(
    params: Params, states: Array, rows: Rows, depth: Array, logits: Array | None = None
) -> tuple[Array, Array]:
    scores = draft_scores(params, states, rows, logits)
    return best_tokens(scores, params.draft_vocabulary, rows, depth)


def best_tokens(scores: Array, token_ids: Array, rows: Rows, depth: Array) -> tuple[Array, Array]:
    """Returns each tip's best tokens under the same Gumbel noise that AR will sample with, and
    their probabilities. `token_ids` names the scores, for all the rows or for each."""
    settings, beam = rows.settings, scores.shape[1]
    token_ids = token_ids.reshape(-1, 1, scores.shape[-1])

    def perturbed() -> Array:
        noise = gumbel(settings.seed, rows.next_indices(1) + depth, token_ids)
        # Rejection sampling does not use that noise, so the likeliest token is the best guess.
        return scores + (settings.temperature * ~settings.rejection)[:, None, None] * noise

    if settings.features > Features.GREEDY:
        scores = only_if((settings.temperature > 0).any(), perturbed, lambda: scores)
    top, best = jax.lax.top_k(scores, min(beam, scores.shape[-1]))
    highest = top.max(-1, keepdims=True)  # after a slice of `top`, XLA would sort all scores
    total = jnp.exp(scores - highest).sum(-1, keepdims=True)
    return jnp.take_along_axis(token_ids, best, -1), jnp.exp(top - highest) / total


@dataclass
class BlockSource(Source):
    """Passes each state through `Drafter.draft_states` and the output matrix."""

    params: Params
    rows: Rows
    block: Array
    """`[batch, depths, width]`. The first state predicts the token after the anchor."""
    sequential: bool = True
    """Whether the drafter's `draft_states` reads the previous token."""
    is_deterministic: bool = False

    def __post_init__(self) -> None:
        self.depths = self.block.shape[1]

    def chain(self, size: int) -> Drawn | None:
        if self.sequential:
            return None
        indices = self.rows.next_indices(size)
        return self._sampled(self.block, jnp.zeros_like(indices), indices)

    def draw(self, tips: Any, recent: Recent, depth: Array) -> Drawn:
        index = self.rows.next_indices(1) + depth
        return self._sampled(self.block[:, depth, None], recent.last_token[:, None], index)

    def tips(self, beam: int) -> None:
        return None

    def children(self, tips: Any, previous: Array, depth: Array) -> tuple[Array, Array]:
        block = jnp.repeat(self.block[:, depth, None], previous.shape[1], axis=1)
        states = self.params.draft_states(block, previous)
        return best_children(self.params, states, self.rows, depth)

    def follow(self, tips: Any, kept: Array, tokens: Array) -> None:
        return None

    def run_on(self, tips: Any, size: int) -> None:
        return None

    def _sampled(self, block: Array, previous: Array, indices: Array) -> Drawn:
        states = self.params.draft_states(block, previous)
        return sample_drafts(self.params, states, self.rows, indices)
