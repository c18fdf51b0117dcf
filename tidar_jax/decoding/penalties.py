"""Penalties and bias, which change a token's scores by the text before it.

Nothing is kept between steps. Each verified token counts its own history, which is its row's text
and its ancestors among the drafts. So a rejected draft leaves no trace.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.decoding.guidance import Scores
from tidar_jax.model.arrays import AnyArray

MAX_BIASES = 1024
TOKENS_A_COUNT = 128
BANNED = -1e30
"""Finite, so that an end token still wins where a grammar allows nothing else."""


class Penalties(struct.PyTreeNode):
    repetition: Float[AnyArray, " batch"]
    """As in transformers: it counts the prompt too, and 1 is off."""
    frequency: Float[AnyArray, " batch"]
    presence: Float[AnyArray, " batch"]
    """As in OpenAI's API: these two count the reply alone."""
    min_tokens: Int[AnyArray, " batch"]
    biased_tokens: Int[AnyArray, "batch biases"]
    biases: Float[AnyArray, "batch biases"]
    used: Bool[AnyArray, " batch"]

    @classmethod
    def create(
        cls,
        batch: int,
        repetition: float = 1,
        frequency: float = 0,
        presence: float = 0,
        min_tokens: int = 0,
        bias: Mapping[int, float] | None = None,
    ) -> "Penalties":
        """The same for each row."""
        full: Any = np.full
        tokens, biases = (full((batch, MAX_BIASES), 0, dtype) for dtype in ("i4", "f4"))
        if bias:
            tokens[:, : len(bias)], biases[:, : len(bias)] = list(bias), list(bias.values())
        used = bool(repetition != 1 or frequency or presence or min_tokens or bias)
        return cls(
            repetition=full(batch, repetition, "f4"),
            frequency=full(batch, frequency, "f4"),
            presence=full(batch, presence, "f4"),
            min_tokens=full(batch, min_tokens, "i4"),
            biased_tokens=tokens,
            biases=biases,
            used=full(batch, used),
        )


class History(NamedTuple):
    """For each verified token, the text up to and including it."""

    row: Any
    """Of the decode state."""
    prompt_len: Any
    length: Any
    """Of the row's text, with the anchor."""
    drafts: Any
    """`[tokens, drafts]`: those on its branch. The others are negative."""


def penalised(
    scores: Scores,
    penalties: Penalties,
    text: Int[Array, "rows positions"],
    history: History,
    end_tokens: tuple[int, ...],
) -> Scores:
    own = jax.tree.map(lambda x: x.at[history.row].get(mode="clip"), penalties)
    flat, each = scores[:, 0], jnp.arange(len(scores))[:, None]
    in_prompt, in_reply = _counts(text, history, flat.shape[1])

    factor = jnp.where(in_prompt + in_reply > 0, own.repetition[:, None], 1)
    flat = jnp.where(flat < 0, flat * factor, flat / factor)
    flat -= in_reply * own.frequency[:, None] + (in_reply > 0) * own.presence[:, None]
    flat = flat.at[each, own.biased_tokens].add(own.biases)

    reply_len = history.length - history.prompt_len + (history.drafts >= 0).sum(-1)
    is_end = jnp.isin(jnp.arange(flat.shape[1]), jnp.array(end_tokens, jnp.int32))
    flat = jnp.where(is_end & (reply_len < own.min_tokens)[:, None], BANNED, flat)
    return jnp.where(own.used[:, None, None], flat[:, None], scores)


def _counts(text: Array, history: History, vocab_size: int) -> tuple[Array, Array]:
    """How often each token id occurs in the prompt, and in the reply. It costs by their length."""
    each = jnp.arange(len(history.row))[:, None]

    def count_some(turn: Array, counts: Array) -> Array:
        at = turn * TOKENS_A_COUNT + jnp.arange(TOKENS_A_COUNT)
        tokens = text.at[history.row[:, None], at].get(mode="clip")
        in_reply = (at >= history.prompt_len[:, None]).astype(int)
        return counts.at[in_reply, each, tokens].add((at < history.length[:, None]).astype(int))

    counts = jnp.zeros((2, len(each), vocab_size), jnp.int32)
    counts = counts.at[1, each, history.drafts].add((history.drafts >= 0).astype(int))
    counts = jax.lax.fori_loop(0, -(-history.length.max() // TOKENS_A_COUNT), count_some, counts)
    return counts[0], counts[1]
