"""A model's predictions along a given text."""

import jax
import numpy as np
from jaxtyping import Array, Int

from tidar_jax.decoding.prefill import chunk_len
from tidar_jax.engine.running import shapes
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params

SMALLEST_CACHE = 512
"""So that most texts share one program."""


def next_token_logprobs(params: Params, tokens: np.ndarray) -> np.ndarray:
    """`[tokens, vocab]`: after each token, the distribution of the next."""
    size, parts = chunk_len(params), []
    cache = params.empty_cache(1, max(shapes.bucket(len(tokens) + size), SMALLEST_CACHE), size)
    for chunk in np.pad(tokens, (0, -len(tokens) % size)).astype(np.int32).reshape(-1, 1, size):
        cache, logprobs = _read_chunk(params, cache, chunk)
        parts.append(logprobs)
    return np.concatenate(parts)[: len(tokens)]


@jax.jit(donate_argnames="cache")
def _read_chunk(params: Params, cache: Cache, tokens: Int[Array, "1 chunk"]) -> tuple[Cache, Array]:
    layout = layouts.causal(cache.length, tokens.shape[1])
    output = params.forward(tokens, layout, cache)
    assert output.cache is not None
    return output.cache.commit(layout), jax.nn.log_softmax(params.logits(output.hidden[0]))
