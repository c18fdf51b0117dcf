"""How a pointer drafter copies a token from the text, as a pointer network does (arXiv 1609.07843).

Each position offers the token that follows it, with a weight whose logarithm is the sum of:

    query · key                 the key is made from the backbone's states at that position
    a bias for the match        how many tokens up to there equal the last ones, as in prompt lookup
    slope · log q               q is the token's probability among the shortlist
    slope · log distance

The drafter predicts the query, the biases and the slopes. A token's probability is in proportion to
its q plus the weights of the positions that offer it, so a draft need not be in the shortlist.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tidar_jax.decoding.sources import prompt_lookup
from tidar_jax.decoding.sources.block import best_tokens
from tidar_jax.decoding.sources.source import Drawn, Recent, Source
from tidar_jax.decoding.state import DecodeState, Indices, Rows
from tidar_jax.kernels.matmul import take_rows
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import soft_cap

if TYPE_CHECKING:
    from tidar_jax.training.objectives.chunks import Scored
    from tidar_jax.training.objectives.objective import LossTerms

WINDOW = 1024
"""It copies from this many of the latest tokens, less a part of a page."""
MATCHES = prompt_lookup.LONGEST_MATCH + 1
GATES = 32
"""A query ends in this many numbers: a bias and a slope for each length of match, the distance's
slope, and padding."""
GATE_GAIN = 0.3
FIRST_BIASES = np.log(np.array(prompt_lookup.PROBABILITY_BY_MATCH, np.float32) + 0.003)
UNLISTED = -8.0
"""The log q of a token outside the shortlist."""
IMPOSSIBLE, HIGHEST = -1e9, 30.0
"""Logits are kept between these, so that every loss term stays finite."""


class Offers(NamedTuple):
    """Each is `[batch, ..., positions]`."""

    bias: Array
    """The logarithm of each position's weight, without the term in q."""
    slope: Array


def offers_of(queries: Array, keys: Array, matched: Array, distance: Array, known: Array) -> Offers:
    """`queries` are `[batch, drafts, width]`. Only the `known` positions offer their tokens."""
    query, gates = queries[..., :-GATES], GATE_GAIN * queries[..., -GATES:].astype(jnp.float32)
    similarity = jnp.einsum("bdk,bpk->bdp", query, keys, preferred_element_type=jnp.float32)

    def by_match(values: Array) -> Array:
        return jnp.take_along_axis(values, matched, axis=-1, mode="clip")

    bias = similarity / keys.shape[-1] ** 0.5 + by_match(FIRST_BIASES + gates[..., :MATCHES])
    bias += GATE_GAIN * gates[..., 2 * MATCHES, None] * jnp.log(jnp.maximum(distance, 1))
    slope = by_match(jax.nn.sigmoid(gates[..., MATCHES : 2 * MATCHES]))
    return Offers(jnp.where(known, bias, IMPOSSIBLE), slope)


def columns_of(params: Params, tokens: Array) -> Array:
    """`[batch, vocabulary]`: each token's place among the logits, which have the shortlist and then
    a place for each position. Any other token takes the first position that offers it."""
    listed, (batch, size) = params.draft_vocabulary, tokens.shape
    columns = jnp.full((batch, params.config.vocab_size), len(listed) + size)
    columns = columns.at[jnp.arange(batch)[:, None], tokens].min(len(listed) + jnp.arange(size))
    return columns.at[:, listed].set(jnp.arange(len(listed)))


def with_copies(logits: Array, offers: Offers, columns: Array) -> Array:
    """From the shortlist's logits, those of all the places. `columns` is `[batch, positions]`."""

    def of_row(log_q: Array, offers: Offers, columns: Array) -> Array:
        own = log_q.at[..., columns].get(mode="fill", fill_value=UNLISTED)
        copied = jnp.exp(jnp.minimum(offers.bias + offers.slope * own, HIGHEST))
        weights = jnp.concatenate([jnp.exp(log_q), jnp.zeros_like(copied)], axis=-1)
        return jnp.log(weights.at[..., columns].add(copied) + 1e-30)

    return jax.vmap(of_row)(jax.nn.log_softmax(logits), offers, columns)


def loss(
    params: Params, terms: "LossTerms", final: Array, states: Array, queries: Array, keys: Array
) -> "Scored":
    """The teacher's distribution covers the shortlist and the tokens that a block could copy."""
    blocks, text = terms.blocks, terms.batch["tokens"]
    assert blocks is not None
    (batch, size), shape = text.shape, (*blocks.target.shape, text.shape[1])
    row, position, listed = (
        jnp.arange(batch)[:, None],
        jnp.arange(size),
        len(params.draft_vocabulary),
    )
    target, offered = blocks.target.reshape(batch, -1), jnp.roll(text, -1, axis=1)
    known = jnp.broadcast_to(position <= blocks.origin[..., None, None], shape)
    matched = jnp.roll(jax.vmap(prompt_lookup.matches, (None, 1), 1)(text, target), -1, axis=-1)
    distance, queries = target[..., None] - 1 - position, queries.reshape(*target.shape, -1)
    offers = offers_of(queries, keys, matched, distance, known.reshape(distance.shape))

    table = columns_of(params, offered)
    columns, readout = table[row, offered], take_rows(params.readout, offered).astype(final.dtype)
    has_place = known & (columns == listed + position)[:, None, None]
    teacher = jnp.einsum("bdw,bpw->bdp", final[row, target - 1], readout).astype(jnp.float32)
    teacher = soft_cap(teacher, params.config.logit_cap).reshape(shape)
    wanted = table[row[..., None], terms.target_tokens()]

    def extend(p: Array, q: Array, offers: Array, facts: Any) -> tuple[Array, Array]:
        teacher, columns = facts
        q = with_copies(q, Offers(*jnp.split(offers.astype(q.dtype), 2, axis=-1)), columns[:, 0])
        return jnp.concatenate([p, teacher], axis=-1), q

    students = [states, *(each.reshape(shape).astype(states.dtype) for each in offers)]
    return terms.compare_extended(
        final,
        jnp.concatenate(students, axis=-1),
        extend,
        (jnp.where(has_place, teacher, IMPOSSIBLE), jnp.repeat(columns[:, None], shape[1], axis=1)),
        jnp.where(wanted <= listed + blocks.origin[..., None], wanted, -1),
    )


def latest(
    state: DecodeState, store: str, chosen: Indices, length: Indices, key_width: int
) -> tuple[Recent, Array, Array]:
    """Returns each row's last pages of text up to its anchor, and their keys, which end `store`'s
    entries. Of the rest of the entries it returns only the newest: copying them all is slow."""
    cache, row = state.cache_of(chosen, length), jnp.arange(len(chosen))[:, None]
    pages = min(WINDOW // PAGE_SIZE, cache.tables.shape[2])
    first = jnp.maximum(-(-cache.length // PAGE_SIZE) - pages, 0)[:, None]
    [(group, _)], [array] = cache.pool[store].places, cache.pool[store].arrays
    page_ids = cache.tables[row, group, first + jnp.arange(pages)]
    keys = array.at[0, page_ids, :, -key_width:].get(mode="clip")
    positions = first * PAGE_SIZE + jnp.arange(pages * PAGE_SIZE + 1)
    text = state.text.at[chosen[:, None], positions].get(mode="clip")
    window = Recent(text, cache.length + 1 - first[:, 0] * PAGE_SIZE)
    page, offset = jnp.divmod(jnp.maximum(window.length - 2, 0), PAGE_SIZE)
    newest = array.at[0, page_ids[row[:, 0], page], offset, :-key_width].get(mode="clip")
    return window, jax.lax.collapse(keys, 1, 3), newest


@dataclass
class CopySource(Source):
    """A tip's state is its length of match at each position of the window."""

    params: Params
    rows: Rows
    head: Callable[[Array, Array], tuple[Array, Array]]
    """From a slot's state and the previous token, the input of the output matrix and the query."""
    block: Array
    window: Recent
    keys: Array
    is_deterministic: bool = False

    def __post_init__(self) -> None:
        self.depths, offered = self.block.shape[1], self.window.text[:, 1:]
        self.columns = jnp.take_along_axis(columns_of(self.params, offered), offered, axis=1)
        listed = jnp.tile(self.params.draft_vocabulary, (len(offered), 1))
        self.token_ids = jnp.hstack([listed, offered])

    def chain(self, size: int) -> None:
        return None

    def draw(self, tips: Array, recent: Recent, depth: Array) -> Drawn:
        tokens, probability = self.children(tips, recent.last_token[:, None], depth)
        return Drawn(tokens[..., 0], probability[..., 0], jnp.ones(tokens.shape[:2], bool))

    def tips(self, beam: int) -> Array:
        before_anchor = prompt_lookup.matches(self.window.text, self.window.length - 1)
        return jnp.repeat(before_anchor[:, None], beam, axis=1)

    def advance(self, tips: Array, previous: Array, depth: Array) -> Array:
        return prompt_lookup.extended(self.window.text, tips, previous)

    def children(self, tips: Array, previous: Array, depth: Array) -> tuple[Array, Array]:
        block = jnp.repeat(self.block[:, depth, None], previous.shape[1], axis=1)
        states, queries = self.head(block, previous)
        back = self.window.length[:, None, None] - 1 - jnp.arange(self.keys.shape[1])
        keys = self.keys.astype(queries.dtype)
        offers = offers_of(queries, keys, tips[..., 1:], back + depth, back > 0)
        scores = with_copies(self.params.draft_logits(states), offers, self.columns)
        return best_tokens(scores, self.token_ids, self.rows, depth)

    def follow(self, tips: Array, kept: Array, tokens: Array) -> Array:
        return tips[jnp.arange(len(tips))[:, None], kept]

    def run_on(self, tips: Array, size: int) -> None:
        return None
