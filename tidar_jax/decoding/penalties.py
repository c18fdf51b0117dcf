"""Penalties and bias, which change a token's scores according to the text before it.

No state is kept between steps. Each verified token's history is counted afresh from its row's text
and its ancestors among the drafts, so a rejected draft has no effect.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tidar_jax import device
from tidar_jax.decoding.guidance import Scores
from tidar_jax.model.arrays import AnyArray

MAX_BIASES = 1024
TOKENS_PER_BLOCK = 128
BANNED = -1e30
"""The score of a banned end token. It is finite, so the token wins if a grammar allows no other."""


class Penalties(struct.PyTreeNode):
    repetition: Float[AnyArray, " batch"]
    """As in transformers: it counts the prompt too, and 1 is off."""
    frequency: Float[AnyArray, " batch"]
    presence: Float[AnyArray, " batch"]
    """As in OpenAI's API: frequency and presence count only the reply."""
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
        """Makes the same penalties for every row."""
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
    """The token's row in the decode state."""
    prompt_len: Any
    length: Any
    """The length of the row's text, including the anchor."""
    drafts: Any
    """`[tokens, drafts]`: the drafts on the token's branch. Other entries are negative."""


def penalised(
    scores: Scores,
    penalties: Penalties,
    text: Int[Array, "rows positions"],
    history: History,
    end_tokens: tuple[int, ...],
) -> Scores:
    settings = jax.tree.map(lambda x: x.at[history.row].get(mode="clip"), penalties)
    flat, token = scores[:, 0], jnp.arange(len(scores))[:, None]
    in_prompt, in_reply = _counts(text, history, flat.shape[1])

    factor = jnp.where(in_prompt + in_reply > 0, settings.repetition[:, None], 1)
    flat = jnp.where(flat < 0, flat * factor, flat / factor)
    flat -= in_reply * settings.frequency[:, None] + (in_reply > 0) * settings.presence[:, None]
    flat = flat.at[token, settings.biased_tokens].add(settings.biases)

    reply_len = history.length - history.prompt_len + (history.drafts >= 0).sum(-1)
    is_end = jnp.isin(jnp.arange(flat.shape[1]), jnp.array(end_tokens, jnp.int32))
    flat = jnp.where(is_end & (reply_len < settings.min_tokens)[:, None], BANNED, flat)
    return jnp.where(settings.used[:, None, None], flat[:, None], scores)


def _counts(text: Array, history: History, vocab_size: int) -> tuple[Array, Array]:
    """Counts each token id in the prompt and in the reply. A CPU stops at the end of the text."""
    token = jnp.arange(len(history.row))[:, None]

    def count(at: Array, counts: Array) -> Array:
        tokens = text.at[history.row[:, None], at].get(mode="clip")
        tokens = jnp.where(at < history.length[:, None], tokens, vocab_size)
        in_reply = (at >= history.prompt_len[:, None]).astype(int)
        return counts.at[in_reply, token, tokens].add(1, mode="drop")

    def count_block(block: Array, counts: Array) -> Array:
        return count(block * TOKENS_PER_BLOCK + jnp.arange(TOKENS_PER_BLOCK), counts)

    counts = jnp.zeros((2, len(token), vocab_size), jnp.int32)
    counts = counts.at[1, token, history.drafts].add((history.drafts >= 0).astype(int))
    if device.current().branches_cheaply:
        blocks = -(-history.length.max() // TOKENS_PER_BLOCK)
        counts = jax.lax.fori_loop(0, blocks, count_block, counts)
    else:
        counts = count(jnp.arange(text.shape[1]), counts)
    return counts[0], counts[1]
