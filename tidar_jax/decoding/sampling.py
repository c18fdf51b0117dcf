"""Coupled sampling: `argmax(filtered logits / T + Gumbel(seed, output index, token id))`.

The noise depends on nothing else. So AR and TiDAR pick the same token from the same logits, and a
drafter that uses the same noise often picks it too (Daliri et al., arXiv 2408.07978).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from tidar_jax.decoding.guidance import Scores
from tidar_jax.decoding.state import Settings

BLOCK = 128


def sample(
    logits: Scores,
    token_ids: Int[Array, " vocab"],
    output_index: Int[Array, "batch tokens"],
    settings: Settings,
) -> Int[Array, "batch tokens"]:
    """Picks one of `token_ids` for each index. A batch pays only for what one of its rows uses."""
    sampled = settings.temperature > 0

    def perturbed() -> Scores:
        scores = filtered(logits, settings) + gumbel(settings.seed, output_index, token_ids)
        return jnp.where(sampled[:, None, None], scores, logits)

    choice = jax.lax.cond(sampled.any(), lambda: argmax(perturbed()), lambda: argmax(logits))
    return token_ids[choice]


def filtered(logits: Scores, settings: Settings) -> Scores:
    """Scores whose softmax is the distribution that a row samples from."""
    temperature = jnp.where(settings.temperature > 0, settings.temperature, 1.0)[:, None, None]
    scores = (logits - logits.max(-1, keepdims=True)) / temperature
    return keep_top(scores, settings.top_k, settings.top_p)


def keep_top(scores: Scores, top_k: Int[Array, " batch"], top_p: Float[Array, " batch"]) -> Scores:
    """Applies top-k and then top-p, setting the other scores to minus infinity. Ties stay."""

    def apply(scores: Scores, used: Array, weigh: Callable, target: Array) -> Scores:
        def cut() -> Scores:
            kept = _leaders(scores, weigh(scores), target[:, None, None]) | ~used[:, None, None]
            return jnp.where(kept, scores, -jnp.inf)

        return jax.lax.cond(used.any(), cut, lambda: scores)

    scores = apply(scores, top_k > 0, jnp.ones_like, top_k)
    return apply(scores, top_p < 1, jax.nn.softmax, top_p)


def gumbel(
    seed: UInt32[Array, " batch"],
    output_index: Int[Array, "batch tokens"],
    token_ids: Int[Array, " vocab"],
) -> Scores:
    """Noise for each token id, which is the same in a shortlist as in the whole vocabulary."""
    # Large Gumbel values decide the winner. They come from near 0, where floats are densest.
    return -jnp.log(-jnp.log1p(-uniform(seed, output_index, token_ids)))


def uniform(
    seed: UInt32[Array, " batch"],
    output_index: Int[Array, "batch tokens"],
    token_ids: Int[Array, " vocab"],
) -> Scores:

    def key_words(seed: Array, index: Array) -> Array:
        key = jax.random.key(seed, impl="threefry2x32")
        return jax.random.key_data(jax.random.fold_in(key, index))

    words = jax.vmap(jax.vmap(key_words, (None, 0)))(seed, output_index)
    bits = _scramble(_scramble(token_ids.astype(jnp.uint32) ^ words[..., :1]) + words[..., 1:])
    return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


def _scramble(bits: Array) -> Array:
    """An integer hash in which each input bit flips each output bit half of the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _leaders(scores: Scores, weights: Array, target: Array) -> Array:
    """Marks the fewest top scores whose weights reach `target`.

    The cut-off is found bit by bit, since 32 sums cost far less than sorting the vocabulary.
    """
    bits = jax.lax.bitcast_convert_type(scores, jnp.uint32)
    rank = jnp.where(scores < 0, ~bits, bits | jnp.uint32(1 << 31))  # ordered as the floats are

    def try_bit(index: Array, cutoff: Array) -> Array:
        raised = cutoff | (jnp.uint32(1 << 31) >> index.astype(jnp.uint32))
        enough = jnp.where(rank >= raised, weights, 0).sum(-1, keepdims=True) >= target
        return jnp.where(enough, raised, cutoff)

    cutoff = jax.lax.fori_loop(jnp.int32(0), 32, try_bit, jnp.zeros_like(rank[..., :1]))
    return rank >= jnp.minimum(cutoff, rank.max(-1, keepdims=True))


def argmax(scores: Scores) -> Int[Array, "batch tokens"]:
    """Finds the best block first: a plain maximum vectorises on a CPU, and `jnp.argmax` doesn't."""
    padding = ((0, 0), (0, 0), (0, -scores.shape[2] % BLOCK))
    blocks = jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(
        *scores.shape[:2], -1, BLOCK
    )
    block = blocks.max(-1).argmax(-1)
    best = jnp.take_along_axis(blocks, block[..., None, None], axis=2)[:, :, 0]
    return block * BLOCK + best.argmax(-1)
