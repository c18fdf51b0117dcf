"""Drafts from the text that the caller predicted for the reply.

The host finds the reply's place in the prediction, and sends a window of the tokens that come next.
It may be a step or a burst behind, so the window is used only if the reply has followed it since:

    reply     ... a b c d e          `start` is the reply's length at the window's first token
    window            c d e f g h    drafts f g h
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from tidar_jax.decoding.sources.source import Drawn, Recent
from tidar_jax.decoding.state import NO_TOKEN, PREDICTION

WINDOW_TOKENS = 96
WINDOW_LEN = 2 + WINDOW_TOKENS
"""A window is its `start`, its evidence, and its tokens. NO_TOKEN fills the rest."""
PROBABILITY_BY_EVIDENCE = np.interp(
    np.arange(41),
    (0, 1, 2, 4, 6, 12, 16, 40),
    (0.36, 0.58, 0.74, 0.87, 0.92, 0.96, 0.975, 0.995),
)
"""The probability that the next predicted token is right. The evidence is about the number of
tokens that have just matched. These rates are from 150 edits of source files and documents, each
predicted by the file before it. The planner calibrates them for each reply."""


def packed_window(start: int, evidence: int, tokens: np.ndarray) -> np.ndarray:
    window, tokens = np.full(WINDOW_LEN, NO_TOKEN, np.int32), tokens[:WINDOW_TOKENS]
    window[: 2 + len(tokens)] = start, evidence, *tokens
    return window


def predicted_chain(
    window: Int[Array, "batch window"], recent: Recent, reply_len: Int[Array, " batch"], size: int
) -> Drawn:
    start, evidence, tokens = window[:, :1], window[:, 1:2], window[:, 2:]
    row, place = jnp.arange(len(window))[:, None], jnp.arange(WINDOW_TOKENS)
    behind = reply_len[:, None] - start
    since = recent.text.at[row, recent.length[:, None] - behind + place].get(mode="clip")
    has_followed = ((since == tokens) | (place >= behind)).all(1, keepdims=True) & (behind >= 0)

    ahead = behind + jnp.arange(size)
    drafts = tokens.at[row, ahead].get(mode="fill", fill_value=NO_TOKEN)
    offered = has_followed & (drafts != NO_TOKEN)
    probability = jnp.asarray(PROBABILITY_BY_EVIDENCE, "f4").at[evidence + ahead].get(mode="clip")
    return Drawn(drafts, probability * offered, offered, source=PREDICTION)
