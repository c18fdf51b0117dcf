"""Turns a pass's logits into the scores from which the token after each verified one is sampled.

The order is guidance, penalties and bias, and the grammar's mask; `sampling` then applies the
temperature and the filters. Each token is processed separately, using the text up to that token.
AR is the case of a single token, so no option can make the two modes differ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax import device
from tidar_jax.decoding.branching import only_if
from tidar_jax.decoding.guidance import Guidance, Scores, guide
from tidar_jax.decoding.penalties import History, penalised
from tidar_jax.decoding.settings import Settings
from tidar_jax.decoding.state import NO_TOKEN, DecodeState, Draft, Rows
from tidar_jax.decoding.work import NO_GRAMMAR_MASK, Work
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params

SCORES_PER_CHUNK = 1 << 16


class PassOutput(NamedTuple):
    """The inputs and hidden states of one forward pass. The decoding rows' tokens come first in its
    token list, and the prompt chunks follow."""

    state: DecodeState
    work: Work
    layout: Layout
    hidden: Array
    rows: Rows
    draft: Draft
    tokens: Array

    def real_tokens(self) -> tuple[Array, Array, Array]:
        """The row and the index in that row of each real token, and how many the rows have.

        The entries past that count, which are prompt tokens and padding, get an arbitrary row.
        """
        token_list, batch = self.layout.token_list, len(self.rows.length)
        assert token_list
        size, count = (
            token_list.real_len,
            (token_list.entry[:batch, : self.layout.real_len] >= 0).sum(),
        )
        return jnp.clip(token_list.segment[:size], 0, batch - 1), token_list.index[:size], count


class Rules(NamedTuple):
    """The penalties and the grammar mask that apply to each token."""

    history: History
    is_penalised: Any
    mask: Any
    """An index into the step's grammar masks, or NO_GRAMMAR_MASK."""

    @property
    def is_active(self) -> Any:
        return self.is_penalised | (self.mask != NO_GRAMMAR_MASK)


class SamplingInputs(NamedTuple):
    """What sampling needs for each real token of the pass, with the tokens as the batch axis."""

    entry: Array
    """The token's index in the pass's token list."""
    output_index: Array
    settings: Settings
    guidance: Guidance
    rules: Rules | None
    """None in a program that has no penalties or grammars."""


def rules_of(output: PassOutput, row: Array, index: Array) -> Rules:
    """The rules for the tokens with these indices in these rows of the step."""
    state, work, rows = output.state, output.work, output.rows
    assert state.penalties
    # Both rows of a guided request count the tokens of the conditional prompt.
    conditional = rows.guidance.conditional[row]
    on_branch = output.layout.attention_mask[row, index, 1 : output.layout.real_len]
    drafts = jnp.where(on_branch, output.draft.tokens[row], NO_TOKEN)
    used = state.penalties.used.at[work.rows[conditional]].get(mode="fill", fill_value=False)
    history = History(
        work.rows[conditional],
        rows.prompt_len[conditional],
        (rows.length[conditional] + 1) * used,
        drafts,
    )
    first = (
        work.constrained.first_grammar_mask[row]
        if work.constrained
        else jnp.full_like(row, NO_GRAMMAR_MASK)
    )
    return Rules(history, used, jnp.where(first == NO_GRAMMAR_MASK, NO_GRAMMAR_MASK, first + index))


def guided(logits: Scores, tokens: SamplingInputs) -> Array:
    return guide(logits[tokens.entry], tokens.guidance, tokens.settings.features, among=logits)


def scores_of(params: Params, output: PassOutput, logits: Scores, tokens: SamplingInputs) -> Array:
    scores, rules, state = guided(logits, tokens), tokens.rules, output.state
    if rules is None:
        return scores

    def with_penalties() -> Array:
        assert state.penalties
        ends = params.config.end_tokens
        return penalised(scores, state.penalties, state.text, rules.history, ends)

    def with_rules() -> Array:
        changed = only_if(rules.is_penalised.any(), with_penalties, lambda: scores)
        if output.work.constrained is None:
            return changed
        words = output.work.constrained.grammar_masks[rules.mask]
        bits = words[:, :, None] >> jnp.arange(32, dtype=words.dtype) & 1
        allowed = bits.reshape(len(words), 1, -1)[..., : scores.shape[-1]] > 0
        return jnp.where(
            allowed | (rules.mask == NO_GRAMMAR_MASK)[:, None, None], changed, -jnp.inf
        )

    return only_if(rules.is_active.any(), with_rules, lambda: scores)


def map_in_chunks(params: Params, function: Any, inputs: Any, count: Array, results: Any) -> Any:
    """Applies `function` to at least the first `count` tokens. A CPU takes a few tokens at a time,
    so that their scores stay in its cache and the padding is skipped."""
    total = len(jax.tree.leaves(inputs)[0])
    size = max(SCORES_PER_CHUNK // params.config.vocab_size, 1)
    if size >= total or not device.current().branches_cheaply:
        return function(inputs)

    def one_chunk(chunk: Array, results: Any) -> Any:
        start = chunk * size  # both slices move back if they would pass the end
        computed = function(
            jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), inputs)
        )
        return jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, start, 0), results, computed
        )

    return jax.lax.fori_loop(0, -(-count // size), one_chunk, results)
