"""The H100's kernels for `recurrence.convolve`, which is their reference implementation.

A program takes one token and some of its channels. One token may write the slot that the next
still has to read, so the first kernel sets the new tails aside, and the second stores them.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels.gpu.attention_softmax import launch, load_as, program_index
from tidar_jax.kernels.recurrence import Recurrence, RecurrenceWeights, Walk

MIX_NAME, STORE_NAME = "tidar_convolution_mix", "tidar_convolution_store"
MAX_CHANNELS = 1024
"""In one program."""


@functools.partial(jax.jit, static_argnums=0)  # all layers share one trace and lowering
def convolve(
    recurrence: Recurrence,
    weights: RecurrenceWeights,
    inputs: Array,
    walk: Walk,
    tails: Array,
    layer: Any,
) -> tuple[list[Array], Array]:
    """A `recurrence.Convolve`."""
    tokens, share = len(inputs), math.gcd(MAX_CHANNELS, *recurrence.widths)
    programs, layer = tokens * recurrence.channels // share, jnp.reshape(layer, 1)
    flags = walk._replace(used=walk.used.astype(jnp.int32))
    parts, new_tails = launch(
        functools.partial(_mix, recurrence, share),
        MIX_NAME,
        slices=1,
        programs=programs,
        out_type=[
            [jax.ShapeDtypeStruct((tokens, width), jnp.float32) for width in recurrence.widths],
            jax.ShapeDtypeStruct((tokens, *tails.shape[2:]), jnp.float32),
        ],
    )(weights.convolution, weights.convolution_bias, inputs, flags, layer, tails)
    in_place = jax.new_ref(tails)
    store = launch(functools.partial(_store, share), STORE_NAME, slices=1, programs=programs)
    store(new_tails, walk.target, layer, in_place)
    return parts, jax.freeze(in_place)


def bytes_moved(name: str, recurrence: Recurrence, tokens: int) -> int | None:
    """The traffic of a compiled call, from its name, or None if it is not one of these kernels.

    One row is in use. It reads a slot, has that many tokens in bfloat16, and writes a slot. What
    several programs read is counted once, since it stays in the L2 cache.
    """
    vector = 4 * recurrence.channels * (tokens > 0)
    tail_twice = 2 * (recurrence.taps - 1) * vector
    if MIX_NAME in name:
        return tail_twice + (recurrence.taps + 1) * vector + tokens * (vector // 2 + vector)
    return tail_twice if STORE_NAME in name else None


def _mix(
    recurrence: Recurrence,
    share: int,
    weights: Any,
    bias: Any,
    inputs: Any,
    walk: Walk,
    layer: Any,
    tails: Any,
    parts: Any,
    new_tails: Any,
) -> None:
    _, slots, tail_len, channels = tails.shape
    token, own = _token_and_channels(channels, share)

    def tap(ancestor: Array, in_tail: Array) -> Array:
        """An ancestor's input or, if `in_tail` is positive, one that many places before it."""
        source = walk.source[ancestor]
        zeros = plgpu.layout_cast(jnp.zeros(share, jnp.float32), _layout(share))
        return jax.lax.switch(
            jnp.where(in_tail == 0, 0, jnp.where(source < slots, 1, 2)),
            [
                lambda: _load(inputs.at[ancestor, own]),
                lambda: _load(tails.at[layer[0], source, tail_len - in_tail, own]),
                lambda: zeros,
            ],
        )

    @pl.when(walk.used[token] > 0)
    def mix_token() -> None:
        ancestor, in_tail, window = token, jnp.int32(0), [_load(inputs.at[token, own])]
        for _ in range(tail_len):
            parent = walk.parent[ancestor]
            ancestor = jnp.where(parent < 0, ancestor, parent)
            in_tail = jnp.where(parent < 0, in_tail + 1, 0)
            window.insert(0, tap(ancestor, in_tail))
        total: Any = 0.0 if bias is None else _load(bias.at[own])
        for index, vector in enumerate(window):
            total += _load(weights.at[pl.ds(index * channels + own.start, share)]) * vector
        total = total if recurrence.rule == "convolution" else total / (1 + jnp.exp(-total))
        edges = itertools.accumulate(recurrence.widths, initial=0)
        for output, (start, end) in zip(parts, itertools.pairwise(edges), strict=True):
            write = functools.partial(_write, output, token, own.start - start, total)
            pl.when((own.start >= start) & (own.start < end))(write)

        @pl.when(walk.target[token] < slots)
        def set_aside() -> None:
            for index, vector in enumerate(window[1:]):
                new_tails[token, index, own] = vector


def _write(output: Any, token: Array, start: Array, vector: Array) -> None:
    output[token, pl.ds(start, len(vector))] = vector


def _store(share: int, new_tails: Any, targets: Any, layer: Any, tails: Any) -> None:
    _, slots, tail_len, channels = tails.shape
    token, own = _token_and_channels(channels, share)
    target = targets[token]

    @pl.when(target < slots)
    def copy() -> None:
        vectors = [_load(new_tails.at[token, index, own]) for index in range(tail_len)]
        for index, vector in enumerate(vectors):
            tails[layer[0], target, index, own] = vector


def _token_and_channels(channels: int, share: int) -> tuple[Array, Any]:
    token, index = program_index(channels // share)
    return token, pl.ds(index * share, share)


def _layout(size: int) -> Any:
    """A thread reads single numbers, since a row of the inputs may begin at any address."""
    return plgpu.Layout.WG_STRIDED((size,), vec_size=1)


def _load(source: Any) -> Array:
    return load_as(source, _layout(source.shape[0])).astype(jnp.float32)
