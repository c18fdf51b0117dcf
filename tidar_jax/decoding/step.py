"""One decode step: verifies each row's drafts, and keeps what the next drafts will come from.

The paper's quadratic layout has the next drafts' masks in the same forward pass:

    position    n    n+1  n+2  n+3  n+4  n+5     K = 3; every token also attends to the cache
    verify      a    d1   d2                     causal
    block 0          M    M    M                 the next draft if 0 drafts are accepted
    block 1               M    M    M            if 1 is
    block 2                    M    M    M       if both are

The linear layout only verifies, and `drafting` then runs the one block that it needs. The tree
layout is linear, with drafts that branch. AR is the same step with no drafts.

A row's first step ends its prefill: the anchor is the prompt's last token, and there are no
drafts unless a grammar supplies them.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding import work as working
from tidar_jax.decoding.emitting import Emitted, emit
from tidar_jax.decoding.logits import logits_of
from tidar_jax.decoding.prompt_logprobs import score_prompts
from tidar_jax.decoding.scores import PassOutput
from tidar_jax.decoding.state import NO_TOKEN, DecodeState, Draft, put, take
from tidar_jax.decoding.verification import accepted_path, sample_targets
from tidar_jax.decoding.work import NO_GRAMMAR_MASK, Shape, Work
from tidar_jax.model import layout as layouts
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Output


def step(
    params: Params, state: DecodeState, work: Work, shape: Shape
) -> tuple[DecodeState, Emitted]:
    state = working.with_table_updates(state, work)
    rows, batch = state.rows.take(work.rows, shape.features), len(work.rows)
    cache, row = working.cache_for(state, work, rows), jnp.arange(batch)
    draft = _first_drafts(state, work, rows.active, shape.width)

    chains = jnp.tile(jnp.arange(shape.width - 1), (len(work.chunks), 1))
    tree_layout = layout = layouts.tree(cache.length, jnp.vstack([draft.parents, chains]))
    tokens = jnp.hstack([working.text_at(state, work.rows, rows.length, 1), draft.tokens])
    valid = (tokens != NO_TOKEN) & rows.active[:, None]
    if masks := shape.plan.masks_in_pass(params.drafter):
        layout = layouts.block_after_each(layout, shape.plan.draft_len, masks)
        blocks = valid[:, : shape.plan.draft_len] & work.with_masks[:, None]
        valid = jnp.hstack([valid, jnp.repeat(blocks, masks, axis=1)])
        tokens = jnp.pad(tokens, ((0, 0), (0, layout.drafting_len)))
    layout, output = working.run(params, state, work, shape, cache, layout, tokens, valid)

    # Samples the next token at each position, as AR would. A sample is used only if every draft
    # that leads to it is accepted.
    pass_output = PassOutput(state, work, layout, output.hidden[0], rows, draft, tokens)
    logits = logits_of(params, pass_output, masks)
    targets, logprobs = sample_targets(params, pass_output, logits)
    prompt_logprobs = score_prompts(params, state, work, shape, layout, lambda: logits.real)
    # This puts the scoring's read of the text before the write, so that the text is not copied.
    targets, prompt_logprobs = jax.lax.optimization_barrier((targets, prompt_logprobs))
    path, accepted = accepted_path(draft, targets, tree_layout.attention_mask[:batch])
    targets, logprobs = jax.tree.map(lambda x: x[row[:, None], path], (targets, logprobs))

    past_prefill = (rows.reply_len > 0) | (draft.tokens != NO_TOKEN).any(1)
    rows = rows.replace(steps=rows.steps + (rows.active & past_prefill))
    state, rows, count = emit(params, state, work.rows, rows, targets, accepted + 1)
    rows, last = rows.replace(length=rows.length + count), path[row, accepted]
    cache = params.drafter.commit_cache(output.tapped, layout, output.cache, path, count)
    state = state.replace(
        pool=cache.commit_path(path, count, shape.tokens - 1),
        rows=state.rows.put(work.rows, rows),
        draft_states=put(
            state.draft_states, work.rows, _next_draft_states(layout, output, work, last, masks)
        ),
    )
    progress, drafts = (rows.length, rows.steps, rows.active), (draft.tokens, draft.parents, last)
    return state, Emitted(count, targets, logprobs, *progress, *drafts, prompt_logprobs)


def _first_drafts(state: DecodeState, work: Work, active: Array, width: int) -> Draft:
    """Keeps each row's first `work.counts - 1` drafts, and sets the rest to NO_TOKEN."""
    draft, index = take(state.draft, work.rows, width - 1), jnp.arange(width - 1)
    if given := work.constrained:
        from_host = (given.first_grammar_mask != NO_GRAMMAR_MASK)[:, None]
        draft = draft.replace(
            tokens=jnp.where(from_host, given.drafts, draft.tokens),
            parents=jnp.where(from_host, given.parents, draft.parents),
        )
    wanted = (index < work.counts[:, None] - 1) & active[:, None]
    return draft.replace(
        tokens=jnp.where(wanted, draft.tokens, NO_TOKEN),
        parents=jnp.where(wanted, draft.parents, index),
    )


def _next_draft_states(
    layout: layouts.Layout, output: Output, work: Work, last: Array, masks: int
) -> Array:
    """What the next drafts come from: the final states of the block after the last accepted
    token or, if the pass had no masks, that token's state at the entry layer."""
    assert layout.token_list
    entry, row = layout.token_list.entry, jnp.arange(len(last))[:, None]
    entry_state = output.entry_states[0, entry[row, last[:, None]]]
    if not masks:
        return entry_state
    block = entry[row, layout.real_len + last[:, None] * masks + jnp.arange(masks)]
    return jnp.where(work.with_masks[:, None, None], output.hidden[0, block], entry_state)
