"""From a pass's logits to the scores that each verified token samples the next one from.

The order is guidance, penalties and bias, and the grammar's mask; `sampling` goes on with the
temperature and the filters. All of it is done for each token by itself, from the text up to that
token. AR is the case of one token, so no option can make the two modes differ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax import device
from tidar_jax.decoding.guidance import Guidance, Scores, guide
from tidar_jax.decoding.penalties import History, penalised
from tidar_jax.decoding.settings import Settings
from tidar_jax.decoding.state import NO_TOKEN, DecodeState, Draft, Rows
from tidar_jax.decoding.work import NO_MASK, Work
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params

SCORES_A_BLOCK = 1 << 16


class PassOutput(NamedTuple):
    """A pass that has run. Its rows' tokens come first in its list, and the prompts' after them."""

    state: DecodeState
    work: Work
    layout: Layout
    hidden: Array
    rows: Rows
    draft: Draft
    tokens: Array


class Rules(NamedTuple):
    history: History
    is_penalised: Any
    mask: Any
    """A line of the work's masks, or NO_MASK."""

    @property
    def apply(self) -> Any:
        return self.is_penalised | (self.mask != NO_MASK)


class TokenScores(NamedTuple):
    """For each clean token of the list, as a batch of its own."""

    entry: Array
    output_index: Array
    settings: Settings
    guidance: Guidance
    rules: Rules | None
    """None in a program that has no penalties or grammars."""


def rules_of(checked: PassOutput, row: Array, index: Array) -> Rules:
    """For the tokens with these indices in these rows of the step."""
    state, work, rows = checked.state, checked.work, checked.rows
    assert state.penalties
    own = rows.guidance.conditional[row]  # both rows of a guided request count the real prompt
    on_branch = checked.layout.attention_mask[row, index, 1 : checked.layout.real_len]
    drafts = jnp.where(on_branch, checked.draft.tokens[row], NO_TOKEN)
    used = state.penalties.used.at[work.rows[own]].get(mode="fill", fill_value=False)
    history = History(work.rows[own], rows.prompt_len[own], (rows.length[own] + 1) * used, drafts)
    first = work.constrained.first_mask[row] if work.constrained else jnp.full_like(row, NO_MASK)
    return Rules(history, used, jnp.where(first == NO_MASK, NO_MASK, first + index))


def guided(logits: Scores, some: TokenScores) -> Array:
    return guide(logits[some.entry], some.guidance, among=logits)


def scores_of(params: Params, checked: PassOutput, logits: Scores, some: TokenScores) -> Array:
    scores, rules, state = guided(logits, some), some.rules, checked.state
    if rules is None:
        return scores

    def with_penalties() -> Array:
        assert state.penalties
        ends = params.config.end_tokens
        return penalised(scores, state.penalties, state.text, rules.history, ends)

    def with_rules() -> Array:
        changed = jax.lax.cond(rules.is_penalised.any(), with_penalties, lambda: scores)
        if checked.work.constrained is None:
            return changed
        words = checked.work.constrained.masks[rules.mask]
        bits = words[:, :, None] >> jnp.arange(32, dtype=words.dtype) & 1
        allowed = bits.reshape(len(words), 1, -1)[..., : scores.shape[-1]] > 0
        return jnp.where(allowed | (rules.mask == NO_MASK)[:, None, None], changed, -jnp.inf)

    return jax.lax.cond(rules.apply.any(), with_rules, lambda: scores)


def in_blocks(params: Params, function: Any, inputs: Any, count: Array, results: Any) -> Any:
    """`function` of the first `count` tokens. A CPU takes a few at a time, so that their scores
    stay in its cache and padding costs nothing."""
    total = len(jax.tree.leaves(inputs)[0])
    size = max(SCORES_A_BLOCK // params.config.vocab_size, 1)
    if size >= total or not device.current().branches_cheaply:
        return function(inputs)

    def one_block(block: Array, results: Any) -> Any:
        start = block * size  # both slices move back if they would pass the end
        own = function(jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), inputs))
        return jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, start, 0), results, own
        )

    return jax.lax.fori_loop(0, -(-count // size), one_block, results)
