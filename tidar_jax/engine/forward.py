"""`forward`: a model's logits and hidden states along a given text."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from tidar_jax.decoding.prefill import chunk_len
from tidar_jax.drafters.lookup import StateReader
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.prepare import encode
from tidar_jax.engine.running import programs, shapes
from tidar_jax.errors import UsageError
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer

SMALLEST_CACHE = 512
"""So that most texts share one program."""


class ForwardOutput(NamedTuple):
    logits: np.ndarray
    """`[tokens, vocabulary]`, in float32: after each token, the scores of the next."""
    hidden_states: dict[int, np.ndarray]
    """`[tokens, width]` for each of the `layers` that were asked for, in float32."""


def forward(model: Model, token_ids: Any, layers: Iterable[int] = ()) -> ForwardOutput:
    """Runs the backbone over one text, on the compute path that decodes.

    Args:
        token_ids: The ids or, as in `decode`, a string or a chat.
        layers: Numbered as transformers' `hidden_states`: 0 is the embedding, n the output of the
            first n layers, and the last is taken after the final norm. -1 is the last.
    """
    config, layers = model.params.config, list(layers)
    for layer in layers:
        if not (
            isinstance(layer, numbers.Integral) and -config.layers <= layer + 1 <= config.layers + 1
        ):
            raise UsageError(f"layers must be from 0 to {config.layers}, not {layer!r}")
    tokens = encode(token_ids, model.tokenizer, config, config.context_len)
    depths = {int(layer): int(layer) % (config.layers + 1) for layer in layers}
    logits, states = run_text(model.params, tokens, sorted({*depths.values()}))
    return ForwardOutput(logits, {layer: states[depth] for layer, depth in depths.items()})


def next_token_logprobs(params: Params, tokens: np.ndarray) -> np.ndarray:
    """`[tokens, vocab]`: after each token, the distribution of the next."""
    return np.asarray(jax.nn.log_softmax(run_text(params, tokens, [])[0]))


def run_text(
    params: Params, tokens: np.ndarray, depths: list[int]
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """The logits, and the hidden states after each of these numbers of layers."""
    layers = tuple(depth - 1 for depth in depths if depth)
    reader = StateReader(1, entry_layer=params.drafter.entry_layer, layers=layers)
    params, size = params.replace(module=params.module.clone(drafter=reader)), chunk_len(params)
    cache = params.empty_cache(1, max(shapes.bucket(len(tokens) + size), SMALLEST_CACHE), size)
    cache, parts = cache.replace(text_len=jnp.array([len(tokens)])), []
    for chunk in np.pad(tokens, (0, -len(tokens) % size)).astype(np.int32).reshape(-1, 1, size):
        cache, part = _read_chunk(params, cache, chunk, 0 in depths)
        parts.append(jax.device_get(part))
    logits, *states = (
        np.concatenate(chunks, dtype=np.float32)[: len(tokens)]
        for chunks in zip(*parts, strict=True)
    )
    return logits, dict(zip(depths, states, strict=True))


@functools.partial(
    jax.jit,
    donate_argnames="cache",
    static_argnames="with_embedding",
    compiler_options=programs.COMPILER_OPTIONS,
)
def _read_chunk(
    params: Params, cache: Cache, tokens: Int[Array, "1 chunk"], with_embedding: bool
) -> tuple[Cache, list[Array]]:
    layout = layouts.causal(cache.length, tokens.shape[1])
    output = params.forward(tokens, layout, cache)
    assert output.cache is not None
    states = [] if output.tapped is None else list(output.tapped[:, 0])
    if with_embedding:
        embedded: Any = params.module.apply(
            {"params": params.weights}, tokens, method=Transformer.embed
        )
        states.insert(0, embedded[0])
    return output.cache.commit(layout), [params.logits(output.hidden[0]), *states]
