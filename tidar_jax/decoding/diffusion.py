"""Diffusion mode: fills a block of masks over several passes, the surest first. It is approximate.

    clean   t t t t     block   M M M M     reads the last block into the cache, and opens the next
    clean   t . . .     block   M b M M     later passes read only the newest token again
    clean   t . . .     block   a b M d

So the causal pass that commits a block is also the next block's first. For a model that expects a
block to begin with its anchor, that pass samples the anchor as AR would, and nothing else.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tidar_jax.decoding import work as working
from tidar_jax.decoding.emitting import Emitted, emit
from tidar_jax.decoding.guidance import guide
from tidar_jax.decoding.logprobs import logprobs_of
from tidar_jax.decoding.prompt_logprobs import score_prompts
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.settings import Features
from tidar_jax.decoding.state import NO_TOKEN, Block, DecodeState, put, take
from tidar_jax.decoding.work import Shape, Work
from tidar_jax.model import layout as layouts
from tidar_jax.model.params import Params


def step(
    params: Params, state: DecodeState, work: Work, shape: Shape
) -> tuple[DecodeState, Emitted]:
    state, size = working.with_table_updates(state, work), shape.plan.draft_len
    rows, block = state.rows.take(work.rows, shape.features), take(state.block, work.rows, size)
    cache, settings = working.cache_for(state, work, rows), rows.settings
    masked, prompts = block.tokens == NO_TOKEN, ((0, len(work.chunks)), (0, 0))
    unread = jnp.maximum(rows.prompt_len + rows.reply_len - rows.length, 1)

    clean = layouts.causal(cache.length, shape.width)
    layout = layouts.add_blocks(clean, jnp.pad(unread[:, None] - 1, prompts), size)
    layout = layout.replace(masked=jnp.pad(masked, prompts))
    text = working.text_at(state, work.rows, rows.length, shape.width)
    real = jnp.hstack([jnp.arange(shape.width) < unread[:, None], jnp.ones_like(masked)])
    tokens, real = jnp.hstack([text, jnp.maximum(block.tokens, 0)]), real & rows.active[:, None]
    layout, output = working.run(params, state, work, shape, cache, layout, tokens, real)
    of_text, hidden = jnp.split(layout.by_segment(output.hidden)[: len(masked)], [shape.width], 1)
    if params.drafter.blocks_start_with_anchor:
        hidden = hidden.at[:, 0].set(of_text[jnp.arange(len(masked)), unread - 1])
    logits = guide(params.logits(hidden), rows.guidance, shape.features)

    entropy = jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1)
    bound = jnp.where(block.passes + 1 < settings.max_passes, settings.entropy_bound, jnp.inf)
    unmasked = entropy_bounded(entropy, masked, bound)
    if params.drafter.blocks_start_with_anchor:
        unmasked = jnp.where(
            masked[:, :1] & (bound < jnp.inf)[:, None], jnp.arange(size) == 0, unmasked
        )
    drawn = sample(logits, jnp.arange(logits.shape[-1]), rows.next_indices(size), settings)
    tokens = jnp.where(unmasked, drawn, block.tokens)
    logprobs = block.logprobs
    if shape.features == Features.ALL:
        logprobs = jax.tree.map(
            lambda new, old: jnp.where(unmasked[..., None], new, old),
            logprobs_of(logits, drawn, settings.logprobs),
            block.logprobs,
        )

    full = (tokens != NO_TOKEN).all(axis=1)
    block = Block(jnp.where(full[:, None], NO_TOKEN, tokens), logprobs, ~full * (block.passes + 1))
    length = rows.length + rows.active * (unread - 1 + full)
    rows = rows.replace(length=length, steps=rows.steps + rows.active)
    state, rows, count = emit(params, state, work.rows, rows, tokens, full * size)
    state = state.replace(
        pool=output.cache.pool,
        rows=state.rows.put(work.rows, rows),
        block=put(state.block, work.rows, block),
    )
    no_drafts = (tokens[:, :0], tokens[:, :0], 0 * count)
    real_states = output.hidden[0, : shape.tokens, None]
    prompt_logprobs = score_prompts(
        params, state, work, shape, layout, lambda: params.logits(real_states)
    )
    progress = (length, rows.steps, rows.active)
    return state, Emitted(count, tokens, logprobs, *progress, *no_drafts, prompt_logprobs)


def entropy_bounded(
    entropy: Float[Array, "batch masks"],
    masked: Bool[Array, "batch masks"],
    bound: Float[Array, " batch"],
) -> Bool[Array, "batch masks"]:
    """The EB rule (arXiv 2505.24857): a mask goes if the surer ones' entropies sum to at most the
    bound. That sum limits the error of sampling them as if they were independent."""
    mine, other, slot = entropy[:, :, None], entropy[:, None, :], jnp.arange(entropy.shape[1])
    surer = masked[:, None, :] & ((other < mine) | ((other == mine) & (slot < slot[:, None])))
    return masked & (jnp.where(surer, other, 0).sum(-1) <= bound[:, None])
