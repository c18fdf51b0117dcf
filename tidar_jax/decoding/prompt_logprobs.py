"""Scores the prompt chunks of a step, so that only one step's logits are in memory at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from tidar_jax.decoding.branching import only_if
from tidar_jax.decoding.logprobs import Logprobs, logprobs_of
from tidar_jax.decoding.scores import map_in_chunks
from tidar_jax.decoding.settings import Features
from tidar_jax.decoding.state import DecodeState
from tidar_jax.decoding.work import Shape, Work
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params


def chunks_to_score(state: DecodeState, work: Work) -> Bool[Array, " chunks"]:
    asked = state.rows.settings.prompt_logprobs
    return asked.at[work.chunks[:, 0]].get(mode="fill", fill_value=False)


def score_prompts(
    params: Params,
    state: DecodeState,
    work: Work,
    shape: Shape,
    layout: Layout,
    get_logits: Callable[[], Array],
) -> Logprobs | None:
    """For each of the step's prompt tokens, in order: the log-probabilities of the next one.

    `get_logits` returns `[tokens, 1, vocab]`, for all the real tokens of the pass.
    """
    if shape.features < Features.ALL or not len(work.chunks):
        return None
    assert layout.token_list
    token_list, batch, (row, start, sizes) = layout.token_list, len(work.rows), work.chunks.T
    first = jnp.maximum(token_list.entry[batch, 0], 0)
    entry = jnp.minimum(first + jnp.arange(token_list.real_len), token_list.real_len - 1)
    chunk = jnp.maximum(token_list.segment[entry] - batch, 0)
    following = state.text.at[row[chunk], start[chunk] + token_list.index[entry] + 1].get(
        mode="clip"
    )
    wanted = chunks_to_score(state, work)
    zeros = jax.tree.map(jnp.asarray, Logprobs.zeros((len(entry), 1), params.config.vocab_size))

    def scored() -> Logprobs:
        logits = get_logits()

        def score(some: tuple[Array, Array, Array]) -> Logprobs:
            return logprobs_of(logits[some[0]], *some[1:])

        inputs = (entry, following[:, None], wanted[chunk])
        return map_in_chunks(params, score, inputs, sizes.sum(), zeros)

    return jax.tree.map(lambda x: x[:, 0], only_if(wanted.any(), scored, lambda: zeros))
