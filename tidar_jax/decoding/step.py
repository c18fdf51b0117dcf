"""One decode step: verify the last draft, and make the next.

The paper's quadratic layout does both in one forward pass:

    position    n    n+1  n+2  n+3  n+4  n+5     K = 3; every token also sees the cache
    verify      a    d1   d2                     causal
    block 0          M    M    M                 the next draft if 0 drafts are accepted
    block 1               M    M    M            if 1 is
    block 2                    M    M    M       if both are

The linear layout verifies first, and then runs only the block that it needs. The tree layout is
linear, with drafts that branch. A model with no masks copies its drafts from the text, and AR is
the same step with K = 1.

A row's first step ends its prefill: the anchor is the prompt's last token, with no drafts yet.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.decoding import drafting, tree
from tidar_jax.decoding.emitting import Emitted, emit
from tidar_jax.decoding.guidance import Scores, guide
from tidar_jax.decoding.logprobs import logprobs_of
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.state import DecodeState, Draft
from tidar_jax.decoding.verification import accepted_path, along, with_rejection
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params


def step(params: Params, state: DecodeState) -> tuple[DecodeState, Emitted]:
    draft, length, settings = state.draft, state.cache.length, state.settings
    assert isinstance(draft, Draft)
    size, masks = state.plan.draft_len, state.plan.masks(params.drafting)
    rows, one_pass = jnp.arange(len(length)), draft.layout == "quadratic"

    verified = layouts.tree(length, draft.parents)
    layout = layouts.quadratic(length, size, masks) if one_pass else verified
    clean = jnp.hstack([state.tokens[rows, length][:, None], jnp.maximum(draft.tokens, 0)])
    output = params.forward(jnp.pad(clean, ((0, 0), (0, layout.drafting_len))), layout, state.cache)
    assert output.cache is not None
    blocks = output.hidden[:, size:].reshape(len(rows), size, masks * one_pass, params.config.width)

    logits = params.logits(output.hidden[:, :size])
    if blocks.size and not params.drafting.shift:
        logits = mix(params, logits, blocks[:, :, 0], clean, settings.ar_mix)
    logits = guide(logits, state.guidance)

    # What AR would sample after each verify token. It is right as far as the drafts were.
    index = verified.position + (state.reply_len - length)[:, None]
    chosen = sample(logits, jnp.arange(params.config.vocab_size), index, settings)
    chosen = with_rejection(params, state, logits, chosen)
    path, accepted = accepted_path(draft, chosen, verified.sees)
    logprobs = logprobs_of(logits, chosen, settings.logprobs)
    chosen, logprobs = jax.tree.map(lambda x: x[rows[:, None], path], (chosen, logprobs))

    passes = 2 if masks and not (one_pass or params.drafting.entry_layer) else 1  # of full depth
    state = state.replace(steps=state.steps + passes * (state.active & (state.reply_len > 0)))
    state, emitted = emit(
        params, state, chosen, accepted + 1, logprobs, along(draft, path, accepted)
    )
    cache = output.cache.straightened(path) if draft.layout == "tree" and masks else output.cache
    cache = cache.commit(layout, emitted.count)
    if not masks:
        state = state.replace(cache=cache)
        return state.replace(draft=drafting.copied_chain(state)) if size > 1 else state, emitted

    last = path[rows, accepted]
    if one_pass:
        block = blocks[rows, last]
    else:
        block, cache = run_block(params, cache, output.entry_states[rows, last], masks)
    state = state.replace(cache=cache)
    redraft = tree.grow if draft.layout == "tree" else drafting.chain
    # A joint block's first mask predicts the anchor, which is known.
    return state.replace(
        draft=redraft(params, state, block[:, 1 - params.drafting.shift :])
    ), emitted


def run_block(
    params: Params, cache: Cache, origin_state: Float[Array, "batch width"], masks: int
) -> tuple[Float[Array, "batch masks width"], Cache]:
    """One block after the cache's last token. Masks that join late skip the early layers."""
    layout = layouts.blocks_alone(cache.length[:, None] - 1, masks)
    nothing = jnp.zeros_like(layout.origin)
    layout = layout.replace(origin=nothing)
    output = params.for_masks_alone.forward(nothing, layout, cache, origin_state[:, None])
    assert output.cache is not None
    return output.hidden, output.cache


def mix(
    params: Params,
    logits: Scores,
    first_masks: Float[Array, "batch tokens width"],
    clean: Int[Array, "batch tokens"],
    ar_mix: Float[Array, " batch"],
) -> Scores:
    """The paper's logit mixing. A joint block's first mask has the same target as its origin."""

    def mixed() -> Scores:
        weight = ar_mix[:, None, None]
        return weight * logits + (1 - weight) * params.draft_logits(first_masks, clean)

    return jax.lax.cond((ar_mix < 1).any(), mixed, lambda: logits)
