"""One decode step: verify the last draft and make the next, in a single forward pass.

    position    n    n+1  n+2  n+3  n+4  n+5     K = 3; every token also sees the cache
    verify      a    d1   d2                     causal
    block 0          M    M    M                 the next draft if 0 drafts are accepted
    block 1               M    M    M            if 1 is
    block 2                    M    M    M       if both are

AR is the same step with K = 1 and no masks. A row's first step ends its prefill: the anchor is the
prompt's last token, and there are no drafts yet.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.decoding.drafting import redraft
from tidar_jax.decoding.emitting import Emitted, emit
from tidar_jax.decoding.guidance import Scores, guide
from tidar_jax.decoding.logprobs import logprobs_of
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.state import DecodeState
from tidar_jax.decoding.verification import count_accepted, with_rejection
from tidar_jax.model import layout as layouts
from tidar_jax.model.params import Params


def block_len(params: Params, draft_len: int) -> int:
    return params.drafting.block_len(draft_len) if draft_len > 1 else 0


def step(params: Params, state: DecodeState) -> tuple[DecodeState, Emitted]:
    draft_len, length, settings = state.plan.draft_len, state.cache.length, state.settings
    masks = block_len(params, draft_len)
    rows = jnp.arange(len(length))

    layout = layouts.quadratic(length, draft_len, masks)
    clean = jnp.hstack([state.tokens[rows, length][:, None], jnp.maximum(state.draft.tokens, 0)])
    output = params.forward(jnp.pad(clean, ((0, 0), (0, layout.drafting_len))), layout, state.cache)
    assert output.cache is not None
    blocks = output.hidden[:, draft_len:].reshape(len(rows), draft_len, masks, params.config.width)

    logits = params.logits(output.hidden[:, :draft_len])
    if masks and not params.drafting.shift:
        logits = mix(params, logits, blocks[:, :, 0], clean, settings.ar_weight)
    logits = guide(logits, state.guidance)

    # What AR would sample after each verify token. It is right as far as the drafts were.
    vocabulary = jnp.arange(params.config.vocab_size)
    chosen = sample(logits, vocabulary, state.next_indices(draft_len), settings)
    chosen = with_rejection(params, state, logits, chosen)
    accepted = count_accepted(state.draft.tokens, chosen)

    state = state.replace(steps=state.steps + (state.active & (state.reply_len > 0)))
    logprobs = logprobs_of(logits, chosen, settings.logprobs)
    state, emitted = emit(params, state, chosen, accepted + 1, logprobs)
    state = state.replace(cache=output.cache.commit(layout, emitted.count))
    return redraft(params, state, blocks[rows, accepted]), emitted


def mix(
    params: Params,
    logits: Scores,
    first_masks: Float[Array, "batch tokens width"],
    clean: Int[Array, "batch tokens"],
    ar_weight: Float[Array, " batch"],
) -> Scores:
    """The paper's logit mixing. A joint block's first mask has the same target as its origin."""

    def mixed() -> Scores:
        weight = ar_weight[:, None, None]
        return weight * logits + (1 - weight) * params.draft_logits(first_masks, clean)

    return jax.lax.cond((ar_weight < 1).any(), mixed, lambda: logits)
