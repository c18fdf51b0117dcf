"""A short convolution, followed by a linear recurrence, over chains and trees of tokens.

Gated DeltaNet (arXiv 2412.06464) and Mamba-2 (arXiv 2405.21060) keep a matrix S for each head, and
differ in the vector u that a token writes into it:

    S = decay * S
    u = beta * (value - key @ S)        Gated DeltaNet
    u = step * value                    Mamba-2
    S = S + outer(key, u)
    output = query @ S

Each token continues from its parent's state, so a tree of drafts needs no state of its own beyond
the pass. Tokens are taken one by one, also in a prefill. The chunked form of the recurrence would
sum in another order for each division of the text into steps, and so give a draft other bits than
AR gives the same token.

This is the reference implementation of `cpu/recurrence.h`, `gpu/convolution.py` and
`gpu/recurrence.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tidar_jax.kernels import sums
from tidar_jax.kernels.paged_tokens import RECENT

UNIT_LENGTH_EPS = 1e-6
RULES = ("convolution", "delta", "mamba")
"""In the order of `Rule` in `cpu/recurrence.h`."""


@dataclass(frozen=True)
class Recurrence:
    rule: Literal["convolution", "delta", "mamba"]
    """The first is the convolution alone, with no activation and no heads."""
    channels: int
    """DeltaNet's are its queries, keys and values. Mamba-2's are its values, keys and queries."""
    taps: int
    heads: int = 0
    key_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    tiled_heads: bool = False
    """Whether the heads use the key heads 0 1 0 1, and not 0 0 1 1."""

    @property
    def widths(self) -> tuple[int, ...]:
        """Those of the parts of the channels."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        by_rule = {"delta": (keys, keys, values), "mamba": (values, keys, keys)}
        return by_rule.get(self.rule, (self.channels,))

    @property
    def key_head_of(self) -> np.ndarray:
        head = np.arange(self.heads)
        return head % self.key_heads if self.tiled_heads else head * self.key_heads // self.heads


class RecurrenceWeights(NamedTuple):
    """Float32 vectors, or None where the rule has no such weight."""

    convolution: Any
    """`[taps * channels]`, the oldest tap first."""
    convolution_bias: Any
    step_offset: Any
    decay_rate: Any
    """Negative: `decay = exp(decay_rate * softplus(step + step_offset))`."""
    skip: Any
    """The share of a head's value that goes straight to its output."""


class States(NamedTuple):
    """The slots in which rows keep their states between passes, in float32."""

    tails: Any
    """`[layers, slots, taps - 1, channels]`: the convolution's last inputs."""
    matrices: Any
    """`[layers, slots, heads * key_dim, value_dim]`, or None without heads."""


class Walk(NamedTuple):
    """For each token of a list: where its state comes from, and where it goes."""

    used: Any
    parent: Any
    """One of the RECENT tokens before it, or -1 if it continues from the slot `source`."""
    source: Any
    """A slot past the last one stands for zeros, with which a text begins."""
    target: Any
    """The slot that keeps its state. A slot past the last one stands for none."""


class Updates(NamedTuple):
    """What the recurrence needs of each token, in float32."""

    queries: Any
    """`[tokens, key_heads, key_dim]`, like `keys`."""
    keys: Any
    values: Any
    """`[tokens, heads, value_dim]`."""
    decay: Any
    """`[tokens, heads]`, like `strength`."""
    strength: Any
    """DeltaNet's beta, or Mamba-2's step."""
    skip: Any
    """As in `RecurrenceWeights`: the same for every token."""


Convolve = Callable[[Recurrence, RecurrenceWeights, Array, Walk, Array, int], tuple[Any, Array]]
UpdateMatrices = Callable[[Recurrence, Updates, Walk, Array, int], tuple[Array, Array]]


class Kernels(NamedTuple):
    """An implementation of the two functions of these names. Its results for an unused token may be
    anything."""

    convolve: Convolve
    update_matrices: UpdateMatrices


def advance(
    recurrence: Recurrence,
    weights: RecurrenceWeights,
    inputs: Float[Array, "tokens inputs"],
    walk: Walk,
    states: States,
    layer: int,
    kernels: Kernels | None = None,
) -> tuple[Float[Array, "tokens outputs"], States]:
    """Returns each token's output, zero if unused, and the slots with the walk's targets written.

    A token's `inputs` are its channels, then each head's step, then each head's beta.
    """
    kernels = kernels or Kernels(convolve, update_matrices)
    parts, tails = kernels.convolve(recurrence, weights, inputs, walk, states.tails, layer)
    if recurrence.rule == "convolution":
        return jnp.where(walk.used[:, None], parts[0], 0), States(tails, None)
    gates = inputs[:, recurrence.channels :].astype(jnp.float32)
    step, beta = jnp.split(gates, [recurrence.heads], axis=1)
    updates = _updates(recurrence, weights, parts, step, beta)
    outputs, matrices = kernels.update_matrices(recurrence, updates, walk, states.matrices, layer)
    return jnp.where(walk.used[:, None], jax.lax.collapse(outputs, 1), 0), States(tails, matrices)


def convolve(
    recurrence: Recurrence,
    weights: RecurrenceWeights,
    inputs: Array,
    walk: Walk,
    tails: Array,
    layer: int,
) -> tuple[list[Array], Array]:
    """Returns the parts of the channels after their activation, and the slots.

    Each token's taps lie on its ancestors and, beyond the first of those, on a slot's tail.
    """
    x, taps = inputs[:, : recurrence.channels].astype(jnp.float32), recurrence.taps
    token, in_tail, window = jnp.arange(len(x)), jnp.zeros(len(x), jnp.int32), [x]
    for _ in range(taps - 1):
        parent = walk.parent[token]
        token, in_tail = jnp.where(parent < 0, token, parent), in_tail + (parent < 0)
        stored = tails.at[layer, walk.source[token], -in_tail].get(mode="fill", fill_value=0)
        window.insert(0, jnp.where(parent[:, None] < 0, stored, x[token]))
    mixed = 0 if weights.convolution_bias is None else weights.convolution_bias
    for weight, tap in zip(weights.convolution.reshape(taps, -1), window, strict=True):
        mixed += weight * tap
    # XLA would put off some reads until after the write, and copy all the slots to allow that.
    result, new_tails = jax.lax.optimization_barrier((jnp.asarray(mixed), jnp.stack(window[1:], 1)))
    result = result if recurrence.rule == "convolution" else jax.nn.silu(result)
    parts = jnp.split(result, np.cumsum(recurrence.widths)[:-1], axis=1)
    return parts, tails.at[layer, walk.target].set(new_tails, mode="drop")


def _updates(
    recurrence: Recurrence, weights: RecurrenceWeights, parts: list[Array], step: Array, beta: Array
) -> Updates:
    key_dim, step = recurrence.key_dim, jax.nn.softplus(step + weights.step_offset)
    decay = jnp.exp(weights.decay_rate * step)

    def by_head(x: Array, size: int) -> Array:
        return x.reshape(len(x), -1, size)

    def unit_length(x: Array) -> Array:
        x = by_head(x, key_dim)
        return x * jax.lax.rsqrt(sums.mean_square(x) * key_dim + UNIT_LENGTH_EPS)

    if recurrence.rule == "delta":
        queries, keys, values = parts
        queries, keys = unit_length(queries) * key_dim**-0.5, unit_length(keys)
        strength = jax.nn.sigmoid(beta)
    else:
        values, keys, queries = parts
        queries, keys, strength = by_head(queries, key_dim), by_head(keys, key_dim), step
    values = by_head(values, recurrence.value_dim)
    return Updates(queries, keys, values, decay, strength, weights.skip)


def update_matrices(
    recurrence: Recurrence, updates: Updates, walk: Walk, matrices: Array, layer: int
) -> tuple[Float[Array, "tokens heads value_dim"], Array]:
    """The recurrence itself."""
    shape, count = (recurrence.heads, recurrence.key_dim, recurrence.value_dim), len(walk.used)
    held = min(count, RECENT)  # the states of the latest tokens, among which is the next's parent

    def one_token(token: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        outputs, recent, matrices = carry
        (query, key, value, decay, strength, _), (_, parent, source, target) = jax.tree.map(
            lambda x: x[token], (updates._replace(skip=None), walk)
        )
        query, key = (x[recurrence.key_head_of, :, None] for x in (query, key))
        stored = matrices.at[layer, source].get(mode="fill", fill_value=0).reshape(shape)
        matrix = jnp.where(parent < 0, stored, recent[parent % held]) * decay[:, None, None]
        if recurrence.rule == "delta":
            value -= (key * matrix).sum(1)
        matrix += key * (strength[:, None] * value)[:, None]
        return (
            outputs.at[token].set((query * matrix).sum(1)),
            recent.at[token % held].set(matrix),
            matrices.at[layer, target].set(jax.lax.collapse(matrix, 0, 2), mode="drop"),
        )

    end = jnp.where(walk.used, jnp.arange(count) + 1, 0).max()
    start = (jnp.zeros_like(updates.values), jnp.zeros((held, *shape)), matrices)
    outputs, _, matrices = jax.lax.fori_loop(0, end, one_token, start)
    if updates.skip is not None:
        outputs += updates.skip[:, None] * updates.values
    return outputs, matrices
