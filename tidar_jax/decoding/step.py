"""One decode step: verifies each row's drafts, and keeps what the next drafts will come from.

The paper's quadratic layout has the next drafts' masks in the same forward pass:

    position    n    n+1  n+2  n+3  n+4  n+5     K = 3; every token also sees the cache
    verify      a    d1   d2                     causal
    block 0          M    M    M                 the next draft if 0 drafts are accepted
    block 1               M    M    M            if 1 is
    block 2                    M    M    M       if both are

The linear layout only verifies, and `drafting` then runs the one block that it needs. The tree
layout is linear, with drafts that branch. AR is the same step with no drafts.

A row's first step ends its prefill: the anchor is the prompt's last token, and only a grammar
has drafts for it.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding import work as working
from tidar_jax.decoding.emitting import Emitted, emit
from tidar_jax.decoding.prompt_logprobs import score_prompts
from tidar_jax.decoding.scores import PassOutput
from tidar_jax.decoding.state import NO_TOKEN, DecodeState, Draft, put, take
from tidar_jax.decoding.verification import accepted_path, sample_targets
from tidar_jax.decoding.work import NO_MASK, Shape, Work
from tidar_jax.model import layout as layouts
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Output


def step(
    params: Params, state: DecodeState, work: Work, shape: Shape
) -> tuple[DecodeState, Emitted]:
    state = working.with_table_updates(state, work)
    rows, batch = state.rows.take(work.rows), len(work.rows)
    cache, row = working.cache_for(state, work, rows), jnp.arange(batch)
    draft = _first_drafts(state, work, rows.active, shape.width)

    chains = jnp.tile(jnp.arange(shape.width - 1), (len(work.chunks), 1))
    verified = layout = layouts.tree(cache.length, jnp.vstack([draft.parents, chains]))
    tokens = jnp.hstack([working.text_at(state, work.rows, rows.length, 1), draft.tokens])
    real = (tokens != NO_TOKEN) & rows.active[:, None]
    if masks := shape.plan.masks_in_pass(params.drafting):
        layout = layouts.block_after_each(layout, shape.plan.draft_len, masks)
        blocks = real[:, : shape.plan.draft_len] & work.with_masks[:, None]
        real = jnp.hstack([real, jnp.repeat(blocks, masks, axis=1)])
        tokens = jnp.pad(tokens, ((0, 0), (0, layout.drafting_len)))
    layout, output = working.run(params, state, work, shape, cache, layout, tokens, real)

    # What AR would sample after each token. It is right as far as the drafts were.
    checked = PassOutput(state, work, layout, output.hidden[0], rows, draft, tokens)
    named, logprobs = sample_targets(params, checked, masks, shape.extras)
    of_prompts = score_prompts(params, state, work, shape, layout, output.hidden[0])
    path, accepted = accepted_path(draft, named, verified.attention_mask[:batch])
    named, logprobs = jax.tree.map(lambda x: x[row[:, None], path], (named, logprobs))

    past_prefill = (rows.reply_len > 0) | (draft.tokens != NO_TOKEN).any(1)
    rows = rows.replace(steps=rows.steps + (rows.active & past_prefill))
    state, rows, count = emit(params, state, work.rows, rows, named, accepted + 1)
    rows, last = rows.replace(length=rows.length + count), path[row, accepted]
    state = state.replace(
        pool=output.cache.commit_path(path, count, shape.tokens - 1),
        rows=state.rows.put(work.rows, rows),
        draft_states=put(state.draft_states, work.rows, _kept(layout, output, work, last, masks)),
    )
    progress, drafts = (rows.length, rows.steps, rows.active), (draft.tokens, draft.parents, last)
    return state, Emitted(count, named, logprobs, *progress, *drafts, of_prompts)


def _first_drafts(state: DecodeState, work: Work, active: Array, width: int) -> Draft:
    """As many of each row's drafts as the work has room for."""
    draft, index = take(state.draft, work.rows, width - 1), jnp.arange(width - 1)
    if given := work.constrained:
        from_host = (given.first_mask != NO_MASK)[:, None]
        draft = draft.replace(
            tokens=jnp.where(from_host, given.drafts, draft.tokens),
            parents=jnp.where(from_host, given.parents, draft.parents),
        )
    wanted = (index < work.counts[:, None] - 1) & active[:, None]
    return draft.replace(
        tokens=jnp.where(wanted, draft.tokens, NO_TOKEN),
        parents=jnp.where(wanted, draft.parents, index),
    )


def _kept(layout: layouts.Layout, output: Output, work: Work, last: Array, masks: int) -> Array:
    """For `drafting`: the block after the last accepted token, or else that token's entry state."""
    assert layout.listed
    entry, row = layout.listed.entry, jnp.arange(len(last))[:, None]
    entry_state = output.entry_states[0, entry[row, last[:, None]]]
    if not masks:
        return entry_state
    block = entry[row, layout.real_len + last[:, None] * masks + jnp.arange(masks)]
    return jnp.where(work.with_masks[:, None, None], output.hidden[0, block], entry_state)
