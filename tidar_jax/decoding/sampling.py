"""Coupled sampling: `argmax(filtered logits / T + Gumbel(seed, output index, token id))`.

The noise depends on nothing else. So AR and TiDAR pick the same token from the same logits, and a
drafter that uses the same noise often picks it too (Daliri et al., arXiv 2408.07978).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from tidar_jax import device
from tidar_jax.decoding.branching import only_if, unrolls_loops
from tidar_jax.decoding.guidance import Scores
from tidar_jax.decoding.settings import Features, Settings
from tidar_jax.kernels import sums

BLOCK = 128
TOP_COUNT, TOP_BLOCK = 64, 32
WHOLE_MASS = 2.0**30
"""Top-p adds up probabilities as integers of this scale, whose sum is the same in any order."""


def sample(
    logits: Scores,
    token_ids: Int[Array, " vocab"],
    output_index: Int[Array, "batch tokens"],
    settings: Settings,
) -> Int[Array, "batch tokens"]:
    """Picks one of `token_ids` for each index."""
    if settings.features == Features.GREEDY:
        return token_ids[argmax(logits)]
    sampled = settings.temperature > 0

    def perturbed() -> Scores:
        scores = filtered(logits, settings) + gumbel(settings.seed, output_index, token_ids)
        return jnp.where(sampled[:, None, None], scores, logits)

    choice = only_if(sampled.any(), lambda: argmax(perturbed()), lambda: argmax(logits))
    return token_ids[choice]


def filtered(logits: Scores, settings: Settings) -> Scores:
    """Scores whose softmax is the distribution that a row samples from."""
    temperature = jnp.where(settings.temperature > 0, settings.temperature, 1.0)[:, None, None]
    scores = (logits - logits.max(-1, keepdims=True)) / temperature
    scores = keep_top(scores, settings.top_k, settings.top_p)
    return jnp.where(scores >= jnp.log(settings.min_p)[:, None, None], scores, -jnp.inf)


def keep_top(scores: Scores, top_k: Int[Array, " batch"], top_p: Float[Array, " batch"]) -> Scores:
    """Applies top-k and then top-p, setting the other scores to minus infinity. Ties are kept."""
    count, mass = top_k[:, None, None], top_p[:, None, None]

    def cut() -> Scores:
        top_scores = top(scores, TOP_COUNT)[0] if device.current().branches_cheaply else None
        by_count = _cutoff(scores, top_scores, lambda x: jnp.ones(x.shape, int), count, count > 0)
        log_total = sums.logsumexp(jnp.where(scores >= by_count, scores, -jnp.inf))

        def weigh(values: Array) -> Array:
            weights = jnp.round(jnp.exp(values - log_total) * WHOLE_MASS)
            return jnp.where(values >= by_count, weights, 0).astype(int)

        total = weigh(scores).sum(-1, keepdims=True)
        target = jnp.ceil(mass * total).astype(int).clip(1, total)
        by_mass = _cutoff(scores, top_scores, weigh, target, mass < 1)
        return jnp.where(scores >= jnp.maximum(by_count, by_mass), scores, -jnp.inf)

    return only_if(((top_k > 0) | (top_p < 1)).any(), cut, lambda: scores)


def gumbel(
    seed: UInt32[Array, " batch"],
    output_index: Int[Array, "batch tokens"],
    token_ids: Int[Array, "... vocab"],
) -> Scores:
    """Noise for each token id, which is the same in a shortlist as in the whole vocabulary."""
    # Large Gumbel values decide the winner. They come from near 0, where floats are densest.
    return -jnp.log(-jnp.log1p(-uniform(seed, output_index, token_ids)))


def uniform(
    seed: UInt32[Array, " batch"],
    output_index: Int[Array, "batch tokens"],
    token_ids: Int[Array, "... vocab"],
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


def top(scores: Scores, count: int) -> tuple[Array, Array]:
    """`jax.lax.top_k`, for which a GPU would sort the vocabulary. The highest n scores lie in the n
    blocks with the highest maximums."""
    blocks = _in_blocks(scores, TOP_BLOCK)
    _, best = jax.lax.top_k(blocks.max(-1), min(count, blocks.shape[2]))
    best = jnp.sort(best)  # so that a tie goes to the lower index
    candidates = jnp.take_along_axis(blocks, best[..., None], axis=2).reshape(*scores.shape[:2], -1)
    values, index = jax.lax.top_k(candidates, min(count, scores.shape[2]))
    return values, jnp.take_along_axis(best, index // TOP_BLOCK, 2) * TOP_BLOCK + index % TOP_BLOCK


def _cutoff(
    scores: Scores, top_scores: Array | None, weigh: Callable, target: Array, used: Array
) -> Array:
    """The lowest score in the smallest set of top scores whose weights sum to `target`.

    It is nearly always among `top_scores`. If those are given, the search is then skipped.
    """

    def searched() -> Array:
        return jnp.where(used, _searched_cutoff(scores, weigh(scores), target), -jnp.inf)

    if top_scores is None:
        return searched()
    reached = jnp.cumsum(weigh(top_scores), axis=-1) >= target
    cutoff = jnp.where(reached & used, top_scores, -jnp.inf).max(-1, keepdims=True)
    return jax.lax.cond((used & ~reached[..., -1:]).any(), searched, lambda: cutoff)


def _searched_cutoff(scores: Scores, weights: Array, target: Array) -> Array:
    """Finds the cut-off with no sort, by a search over its bits, four bits per pass. A CPU searches
    one bit per pass, since there the comparisons cost more than reading the scores."""
    bits = jax.lax.bitcast_convert_type(scores, jnp.uint32)
    rank = jnp.where(bits >> 31, ~bits, bits | jnp.uint32(1 << 31))  # ordered as the floats are
    width = 1 if device.current().is_host else 4

    def narrow(iteration: Array, cutoff: Array) -> Array:
        shift = (32 - width * (iteration + 1)).astype(jnp.uint32)
        tried = cutoff | jnp.arange(1, 1 << width, dtype=jnp.uint32) << shift
        totals = jnp.where(rank[..., None, :] >= tried[..., None], weights[..., None, :], 0).sum(-1)
        return jnp.where(totals >= target, tried, cutoff).max(-1, keepdims=True)

    start = jnp.zeros_like(rank[..., :1])
    cutoff = jax.lax.fori_loop(np.int32(0), 32 // width, narrow, start, unroll=unrolls_loops())
    return jnp.where(rank >= cutoff, scores, jnp.inf).min(-1, keepdims=True)


def argmax(scores: Scores) -> Int[Array, "batch tokens"]:
    """Finds the best block first: a plain maximum vectorises on a CPU, and `jnp.argmax` doesn't."""
    blocks = _in_blocks(scores, BLOCK)
    block = blocks.max(-1).argmax(-1)
    best = jnp.take_along_axis(blocks, block[..., None, None], axis=2)[:, :, 0]
    return block * BLOCK + best.argmax(-1)


def _in_blocks(scores: Scores, size: int) -> Array:
    padding = ((0, 0), (0, 0), (0, -scores.shape[2] % size))
    return jnp.pad(scores, padding, constant_values=-jnp.inf).reshape(*scores.shape[:2], -1, size)
