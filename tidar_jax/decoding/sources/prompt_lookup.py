"""Prompt lookup: finds the text's last tokens earlier in the text, and drafts what followed them.

Replies quote names, numbers and code from their context. A trained drafter is slow to learn that,
and such tokens are often missing from its shortlist.

The text may begin with passages from elsewhere, each followed by NO_TOKEN. A chain of drafts stops
at the end of its passage.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.decoding.sources.source import Drawn, Recent, Source
from tidar_jax.decoding.state import LOOKUP, NO_TOKEN, SUFFIX_INDEX

PROBABILITY_BY_MATCH = (0.0, 0.1, 0.37, 0.55, 0.6, 0.6, 0.67, 0.67, 0.73, 0.73, 0.73, 0.79, 0.94)
"""The weight of a looked-up draft against a trained drafter's, by the number of matching tokens.
These are the most likely mixture weights on 128 held-out replies of SmolLM2-135M-Instruct."""
LONGEST_MATCH = len(PROBABILITY_BY_MATCH) - 1
Text = Int[Array, "batch positions"]
Matched = Int[Array, "batch tips positions"]


@dataclass
class PromptLookup(Source):
    """In a chain with other sources, it drafts only if `min_match` tokens match."""

    recent: Recent
    min_match: int
    passages_len: int = 0
    """The positions at the start of the text that hold passages from elsewhere."""
    left_to_drafter: int = 0
    """The drafter copies from this many of the latest tokens. Lookup then offers those only at the
    depths that the drafter does not reach."""
    is_deterministic: bool = True
    depths: int = 0

    def chain(self, size: int) -> Drawn:
        tokens, likelihood = lookup_chain(*self.recent, size)
        return Drawn(tokens, likelihood, likelihood > 0, source=self.source_after(self.tips(1)))

    def draw(self, tips: Any, recent: Recent, depth: Array) -> Drawn:
        token, matched, start = (x[:, None] for x in continuation(*recent))
        offered = (matched >= self.min_match) & self._is_ours(start)
        return Drawn(token, probability(matched), offered, source=self._source_at(start))

    def tips(self, beam: int) -> Matched:
        return jnp.repeat(matches(*self.recent)[:, None], beam, axis=1)

    def children(self, tips: Array, previous: Array, depth: Array) -> tuple[Array, Array]:
        tokens, likelihood = self.run_on(tips, 1)
        return tokens, likelihood * self._is_ours(self._start(tips))[..., None]

    def source_after(self, tips: Array) -> Array:
        return self._source_at(self._start(tips))

    def follow(self, tips: Array, kept: Array, tokens: Array) -> Matched:
        return extended(self.recent.text, tips[jnp.arange(len(tips))[:, None], kept], tokens)

    def run_on(self, tips: Array, size: int) -> tuple[Array, Array]:
        return tip_chains(*self.recent, tips, size)

    def _start(self, tips: Array) -> Array:
        return _best(tips, self.recent.length[:, None, None])[1]

    def _is_ours(self, start: Array) -> Array:
        if not self.left_to_drafter:
            return jnp.ones(start.shape, bool)
        first = jnp.maximum(self.recent.length - self.left_to_drafter, self.passages_len)
        return start < first[:, None]

    def _source_at(self, start: Array) -> Array:
        return jnp.where(start < self.passages_len, SUFFIX_INDEX, LOOKUP)


def matches(text: Text, length: Int[Array, " batch"]) -> Text:
    """For each position, counts how many tokens just before it equal the text's last tokens."""
    rows = jnp.arange(len(text))
    matching, matched = text != NO_TOKEN, jnp.zeros_like(text)
    for back in range(1, LONGEST_MATCH + 1):
        matching &= _earlier(text, back, -1) == text[rows, length - back][:, None]
        matched += matching
    return matched


def extended(text: Text, matched: Matched, token: Int[Array, "batch tips"]) -> Matched:
    """Updates the match counts after one more token is appended to the text."""
    longer = jnp.minimum(_earlier(matched, 1, 0) + 1, LONGEST_MATCH)
    previous = jnp.where(text == NO_TOKEN, NO_TOKEN, _earlier(text, 1, -1))
    return jnp.where(previous[:, None] == token[..., None], longer, 0)


def continuation(
    text: Text, length: Int[Array, " batch"]
) -> tuple[Int[Array, " batch"], Int[Array, " batch"], Int[Array, " batch"]]:
    """Returns the token that followed the longest earlier match of the text's last tokens, the
    length of that match, and that token's position. Among equally long matches, the latest wins."""
    count, start = _best(matches(text, length), length[:, None])
    return text[jnp.arange(len(text)), start], count, start


def lookup_chain(
    text: Text, length: Int[Array, " batch"], size: int
) -> tuple[Int[Array, "batch size"], Float[Array, "batch size"]]:
    """Returns the tokens after the best match, and the probability of each given the earlier ones.
    A chain that reaches the end of the text wraps around to its start, as a repetition does."""
    count, start = (x[:, None] for x in _best(matches(text, length), length[:, None]))
    sources = start + jnp.arange(size) % jnp.maximum(length[:, None] - start, 1)
    tokens = jnp.take_along_axis(text, sources, axis=1)
    return _within_passage(tokens, count, count > 0)


def probability(matched: Int[Array, "*batch"]) -> Float[Array, "*batch"]:
    return jnp.array(PROBABILITY_BY_MATCH)[jnp.minimum(matched, LONGEST_MATCH)]


def tip_chains(
    text: Text, length: Int[Array, " batch"], matched: Matched, size: int
) -> tuple[Int[Array, "batch tips size"], Float[Array, "batch tips size"]]:
    """Like `lookup_chain`, for each tip of a tree. These chains stop at the end of the text."""
    length, rows = length[:, None, None], jnp.arange(len(text))[:, None, None]
    count, start = (x[..., None] for x in _best(matched, length))
    sources = start + jnp.arange(size)
    return _within_passage(text[rows, sources], count, (count > 0) & (sources < length))


def _within_passage(tokens: Array, count: Array, found: Array) -> tuple[Array, Array]:
    """A chain after a match of `count` tokens, and its probabilities, which are 0 past the end of
    its passage. Its tokens stay valid ids there, since a drafter may embed them."""
    index = jnp.arange(tokens.shape[-1])
    end = jnp.where(tokens == NO_TOKEN, index, len(index)).min(
        -1, keepdims=True, initial=len(index)
    )
    return jnp.maximum(tokens, 0), probability(count + index) * (found & (index < end))


def _best(matched: Array, length: Array) -> tuple[Array, Array]:
    at = jnp.arange(matched.shape[-1])
    return jnp.divmod(jnp.where(at < length, matched * len(at) + at, 0).max(-1), len(at))


def _earlier(values: Array, back: int, fill: int) -> Array:
    widths = [(0, 0)] * (values.ndim - 1) + [(back, 0)]
    return jnp.pad(values, widths, constant_values=fill)[..., :-back]
