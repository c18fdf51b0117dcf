"""One decode step: verify the last draft and make the next, in a single forward pass.

    position    n    n+1  n+2  n+3  n+4  n+5     K = 3; every token also sees the cache
    verify      a    d1   d2                     causal
    block 0          M    M    M                 the next draft if 0 drafts are accepted
    block 1               M    M    M            if 1 is
    block 2                    M    M    M       if both are

AR is the same step with K = 1 and no masks.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.decoding.copying import continuation
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.state import DecodeState
from tidar_jax.model import layout as layouts
from tidar_jax.model.params import Params


def block_len(params: Params, draft_len: int) -> int:
    return params.drafting.block_len(draft_len) if draft_len > 1 else 0


def step_len(params: Params, draft_len: int) -> int:
    """Tokens in a step, and so the cache slots that it needs beyond a row's length."""
    return draft_len * (1 + block_len(params, draft_len))


def step(params: Params, state: DecodeState) -> DecodeState:
    draft_len, length = state.draft_len, state.cache.length
    masks = block_len(params, draft_len)
    rows = jnp.arange(len(length))

    layout = layouts.quadratic(length, draft_len, masks)
    tokens = jnp.hstack([state.tokens[rows, length][:, None], state.drafts])
    tokens = jnp.pad(tokens, ((0, 0), (0, layout.drafting_len)))
    output = params.forward(tokens, layout, state.cache)
    assert output.cache is not None

    # What AR would sample after each verify token. It is right as far as the drafts were.
    chosen = choose(params, state, output.hidden[:, :draft_len])
    accepted = count_accepted(state.drafts, chosen)

    stepped = emit(params, state.replace(steps=state.steps + state.active), chosen, accepted + 1)
    stepped = stepped.replace(
        cache=output.cache.commit(layout, stepped.reply_len - state.reply_len)
    )
    blocks = output.hidden[:, draft_len:].reshape(len(rows), draft_len, masks, params.config.width)
    return redraft(params, stepped, blocks[rows, accepted])


def choose(
    params: Params, state: DecodeState, hidden: Float[Array, "batch tokens width"]
) -> Int[Array, "batch tokens"]:
    """Samples the reply's next tokens, one from each clean token's state."""
    output_index = state.reply_len[:, None] + jnp.arange(hidden.shape[1])
    vocabulary = jnp.arange(params.config.vocab_size)
    return sample(params.logits(hidden), vocabulary, output_index, state.settings)


def count_accepted(
    drafts: Int[Array, "batch drafts"], chosen: Int[Array, "batch drafts+1"]
) -> Int[Array, " batch"]:
    """Coupled verification: a draft stands if it, and every draft before it, is AR's own choice."""
    return jnp.cumprod(drafts == chosen[:, :-1], axis=1).sum(axis=1)


def emit(
    params: Params,
    state: DecodeState,
    chosen: Int[Array, "batch tokens"],
    count: Int[Array, " batch"],
) -> DecodeState:
    """Appends `count` tokens, or fewer if an end token or a limit falls among them."""
    config, index = params.config, jnp.arange(chosen.shape[1])
    limit = jnp.minimum(state.settings.max_new_tokens, config.context_len - state.prompt_len)
    is_end = jnp.isin(chosen, jnp.array(config.end_tokens, jnp.int32))
    after_end = jnp.cumsum(is_end, axis=1) > is_end
    kept = index < jnp.minimum(count, limit - state.reply_len)[:, None]
    kept &= state.active[:, None] & ~after_end

    rows = jnp.arange(len(count))[:, None]
    slots = jnp.where(kept, (state.prompt_len + state.reply_len)[:, None] + index, state.capacity)
    reply_len = state.reply_len + kept.sum(axis=1)
    return state.replace(
        tokens=state.tokens.at[rows, slots].set(chosen, mode="drop"),
        step_of_token=state.step_of_token.at[rows, slots].set(state.steps[:, None], mode="drop"),
        reply_len=reply_len,
        active=state.active & (reply_len < limit) & ~(kept & is_end).any(axis=1),
    )


def redraft(
    params: Params, state: DecodeState, block: Float[Array, "batch masks width"]
) -> DecodeState:
    """Turns the block that follows the cached tokens into drafts for the tokens after the anchor.

    They are its last K - 1 masks in both recipes: a joint block's first mask predicts the anchor.
    """
    count = state.draft_len - 1
    if not count:
        return state
    block = block[:, -count:]
    output_index = state.reply_len[:, None] + jnp.arange(count)

    def draft(slots: slice, previous: Array) -> Array:
        logits = params.draft_logits(block[:, slots], previous)
        return sample(logits, params.draft_vocabulary, output_index[:, slots], state.settings)

    copy_match = params.drafting.copy_match
    if not (params.drafting.head_width or copy_match):  # no draft needs the one before it
        return state.replace(drafts=draft(slice(None), state.drafts))

    rows, text, drafts = jnp.arange(len(block)), state.tokens, []
    for slot in range(count):
        known = state.cache.length + 1 + slot
        guess = draft(slice(slot, slot + 1), text[rows, known - 1][:, None])[:, 0]
        if copy_match:
            copied, matched = continuation(text, known)
            guess = jnp.where(matched >= copy_match, copied, guess)
        text = text.at[rows, known].set(guess, mode="drop")
        drafts.append(guess)
    return state.replace(drafts=jnp.stack(drafts, axis=1))
