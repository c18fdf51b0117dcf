"""Scores the prompt chunks of a step, so that only one step's logits are in memory at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding.logprobs import Logprobs, logprobs_of
from tidar_jax.decoding.scores import map_in_chunks
from tidar_jax.decoding.state import DecodeState
from tidar_jax.decoding.work import Shape, Work
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params


def score_prompts(
    params: Params, state: DecodeState, work: Work, shape: Shape, layout: Layout, hidden: Array
) -> Logprobs | None:
    """For each of the step's prompt tokens, in order: the log-probabilities of the next one."""
    if not (shape.extras and len(work.chunks)):
        return None
    assert layout.token_list
    token_list, batch, (row, start, sizes) = layout.token_list, len(work.rows), work.chunks.T
    first = jnp.maximum(token_list.entry[batch, 0], 0)
    entry = jnp.minimum(first + jnp.arange(token_list.real_len), token_list.real_len - 1)
    chunk = jnp.maximum(token_list.segment[entry] - batch, 0)
    following = state.text.at[row[chunk], start[chunk] + token_list.index[entry] + 1].get(
        mode="clip"
    )
    wanted = state.rows.settings.prompt_logprobs.at[row].get(mode="fill", fill_value=False)
    zeros = jax.tree.map(jnp.asarray, Logprobs.zeros((len(entry), 1), params.config.vocab_size))

    def scored() -> Logprobs:
        inputs = (
            params.logits(hidden[entry, None], sizes.sum()),
            following[:, None],
            wanted[chunk],
        )
        return map_in_chunks(params, lambda block: logprobs_of(*block), inputs, sizes.sum(), zeros)

    return jax.tree.map(lambda x: x[:, 0], jax.lax.cond(wanted.any(), scored, lambda: zeros))
