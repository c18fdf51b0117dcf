"""Diffusion mode: fills a block of masks over several passes, the surest first. It is approximate.

    clean   t t t t     block   M M M M     reads the last block into the cache, and opens the next
    clean   t . . .     block   M b M M     later passes read only the newest token again
    clean   t . . .     block   a b M d

So the causal pass that commits a block is also the next block's first.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tidar_jax.decoding.emitting import Emitted, emit
from tidar_jax.decoding.guidance import guide
from tidar_jax.decoding.logprobs import logprobs_of
from tidar_jax.decoding.sampling import sample
from tidar_jax.decoding.state import NO_TOKEN, Block, DecodeState
from tidar_jax.model import layout as layouts
from tidar_jax.model.params import Params


def step(params: Params, state: DecodeState) -> tuple[DecodeState, Emitted]:
    block, size, settings = state.draft, state.plan.draft_len, state.settings
    assert isinstance(block, Block)
    masked = block.tokens == NO_TOKEN
    unread = jnp.maximum(state.prompt_len + state.reply_len - state.cache.length, 1)

    clean = layouts.causal(state.cache.length, size, unread)
    layout = layouts.add_blocks(clean, unread[:, None] - 1, size).replace(masked=masked)
    text = jnp.take_along_axis(state.tokens, clean.position, axis=1, mode="clip")
    output = params.forward(jnp.hstack([text, jnp.maximum(block.tokens, 0)]), layout, state.cache)
    assert output.cache is not None
    logits = guide(params.logits(output.hidden[:, size:]), state.guidance)

    entropy = jax.scipy.special.entr(jax.nn.softmax(logits)).sum(-1)
    bound = jnp.where(block.passes + 1 < settings.max_passes, settings.entropy_bound, jnp.inf)
    unmasked = entropy_bounded(entropy, masked, bound)
    drawn = sample(logits, jnp.arange(logits.shape[-1]), state.next_indices(size), settings)
    tokens = jnp.where(unmasked, drawn, block.tokens)
    logprobs = jax.tree.map(
        lambda new, old: jnp.where(unmasked[..., None], new, old),
        logprobs_of(logits, drawn, settings.logprobs),
        block.logprobs,
    )

    full = (tokens != NO_TOKEN).all(axis=1)
    state = state.replace(
        cache=output.cache.commit(layout, state.active * (unread - 1 + full)),
        draft=Block(
            jnp.where(full[:, None], NO_TOKEN, tokens), logprobs, ~full * (block.passes + 1)
        ),
        steps=state.steps + state.active,
    )
    return emit(params, state, tokens, full * size, logprobs, drafts=tokens[:, :0])


def entropy_bounded(
    entropy: Float[Array, "batch slots"],
    masked: Bool[Array, "batch slots"],
    bound: Float[Array, " batch"],
) -> Bool[Array, "batch slots"]:
    """The EB rule (arXiv 2505.24857): a mask goes if the surer ones' entropies sum to at most the
    bound. That sum limits the error of sampling them as if they were independent."""
    mine, other, slot = entropy[:, :, None], entropy[:, None, :], jnp.arange(entropy.shape[1])
    surer = masked[:, None, :] & ((other < mine) | ((other == mine) & (slot < slot[:, None])))
    return masked & (jnp.where(surer, other, 0).sum(-1) <= bound[:, None])
