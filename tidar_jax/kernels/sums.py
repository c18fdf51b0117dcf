"""Sums whose bits do not depend on the order of their terms.

XLA chooses a sum's order by the shape of the whole array, and floats round differently in each
order. A token's result would then depend on the size of its step. Integers do not round, so these
sums split each term into fixed-point digits, and add up each digit separately.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

Terms = Float[Array, "*batch terms"]
Total = Float[Array, "*batch 1"]

PRECISION_BITS = 20
"""A sum's error is at most `2 ** -PRECISION_BITS` of its largest term."""


def sum_of_fractions(fractions: Terms) -> Total:
    """Sums float32 numbers between 0 and 1 along the last axis."""
    carry_bits = fractions.shape[-1].bit_length()
    digit_bits, total = 31 - carry_bits, jnp.float32(0)
    for bits in range(digit_bits, PRECISION_BITS + carry_bits + digit_bits, digit_bits):
        shifted = fractions * 2.0**digit_bits
        digits = shifted.astype(jnp.int32)
        fractions = shifted - digits
        total += digits.sum(-1, keepdims=True) * 2.0**-bits
    return total


def mean_square(x: Terms) -> Total:
    largest = jnp.maximum(abs(x).max(-1, keepdims=True), 1e-30)
    return sum_of_fractions(jnp.square(x / largest)) * jnp.square(largest) / x.shape[-1]


def logsumexp(scores: Terms) -> Total:
    top = scores.max(-1, keepdims=True)
    return top + jnp.log(sum_of_fractions(jnp.exp(scores - top)))


def softmax(scores: Terms) -> Terms:
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return weights / sum_of_fractions(weights)
