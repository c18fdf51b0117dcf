"""Drafts copied from earlier in the text.

Answers quote names, numbers and code from their context. Masks are slow to learn that, and such
tokens often lie outside their shortlist.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

LONGEST_MATCH = 6


def continuation(
    text: Int[Array, "batch slots"], length: Int[Array, " batch"]
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """The token that followed the longest, then latest, earlier match of the text's last tokens,
    and how many of them matched."""
    rows, slot = jnp.arange(len(text)), jnp.arange(text.shape[1])
    matching, matched = slot < length[:, None], jnp.zeros_like(text)
    for back in range(1, LONGEST_MATCH + 1):
        earlier = jnp.pad(text, ((0, 0), (back, 0)), constant_values=-1)[:, :-back]
        matching &= earlier == text[rows, length - back][:, None]
        matched += matching
    count, best = jnp.divmod((matched * len(slot) + slot).max(axis=1), len(slot))
    return text[rows, best], count
