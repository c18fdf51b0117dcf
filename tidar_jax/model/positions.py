"""The positional inputs of each layer: its rotation, its query scale and its sliding window.

These are passed as data, so layers that differ in them can still run in one scan.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from tidar_jax.model import rope
from tidar_jax.model.config import BackboneConfig

NO_WINDOW = 2**30


class Positions(NamedTuple):
    rotation: Any
    query_scale: Any
    """`[batch, tokens]`, or None for 1."""
    window: Any
    """None if no layer of the model has one."""


class LayerPositions:
    """The `Positions` of every layer."""

    def __init__(
        self,
        config: BackboneConfig,
        ropes: Sequence[rope.Rope | None],
        rotary_widths: Sequence[int],
        windows: Sequence[int | None],
        position: Int[Array, "batch tokens"],
        text_len: Int[Array, "batch tokens"] | None,
    ) -> None:
        """`ropes`, `rotary_widths` and `windows` have an entry for each layer."""
        by_layer = list(zip(ropes, rotary_widths, strict=True))
        kinds = list(dict.fromkeys(by_layer))
        self._kind_of = [kinds.index(kind) for kind in by_layer]
        self._rotations = [_rotation(config, *kind, position, text_len) for kind in kinds]
        self._query_scale = _query_scale(config, position)
        sizes = [window or NO_WINDOW for window in windows]
        self._windows = sizes if min(sizes) < config.context_len else None

    def __getitem__(self, layer: int) -> Positions:
        return self.in_stack(layer, layer)

    def in_stack(self, layer: Any, first: int) -> Positions:
        """For a layer, whose number may be traced, of the stack that begins with layer `first`."""

        def pick(values: list[Any], index: Any) -> Any:
            if len(values) > 1 and isinstance(index, jax.Array):
                return jnp.asarray(values)[index]
            return values[index if len(values) > 1 else 0]

        # A stack's heads have one width, so it never picks a rotation of another.
        own = self._rotations[self._kind_of[first]]
        alike = [each if each.shape == own.shape else own for each in self._rotations]
        rotation = pick(alike, pick(self._kind_of, layer))
        return Positions(rotation, self._query_scale, self._windows and pick(self._windows, layer))


def _rotation(
    config: BackboneConfig,
    kind: rope.Rope | None,
    width: int,
    position: Array,
    text_len: Array | None,
) -> rope.Rotation:
    if kind is None:  # a rotation by zero
        return rope.rotation(rope.Rope(1.0), np.zeros(width // 2), position, None)
    frequencies = kind.frequencies(width) / (config.rope_divisors or 1)
    return rope.rotation(kind, frequencies, position, text_len)


def _query_scale(config: BackboneConfig, position: Array) -> Array | None:
    if growth := config.query_growth:
        periods = (position // growth.period).astype(jnp.float32)
        return config.query_scale * (1 + growth.rate * jnp.log1p(periods))
    return None if config.query_scale == 1 else jnp.full(position.shape, config.query_scale, "f4")
