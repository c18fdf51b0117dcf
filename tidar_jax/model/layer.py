"""One decoder layer: attention and a gated MLP, with optional adapters on the drafting side."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.kernels.attention import attend
from tidar_jax.kernels.layer import cpu_layer
from tidar_jax.kernels.matmul import project
from tidar_jax.kernels.spans import Spans, attend_spans
from tidar_jax.model import rope
from tidar_jax.model.cache import LayerCache
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.weights import Weights, declare, rms_norm, small_normal

Hidden = Float[Array, "batch tokens width"]

GROUPS = {
    "attention_in": ("query", "key", "value"),
    "attention_out": ("output",),
    "mlp_in": ("gate", "up"),
    "mlp_out": ("down",),
}
"""Projections that read the same input. A group runs as one product."""


class ProjectionSpec(NamedTuple):
    shape: tuple[int, int]
    axes: tuple[str, str]


def projection_specs(config: BackboneConfig) -> dict[str, ProjectionSpec]:
    width, mlp = config.width, config.mlp_width
    heads, kv_heads = config.heads * config.head_dim, config.kv_heads * config.head_dim
    return {
        "query": ProjectionSpec((heads, width), ("heads", "embed")),
        "key": ProjectionSpec((kv_heads, width), ("heads", "embed")),
        "value": ProjectionSpec((kv_heads, width), ("heads", "embed")),
        "output": ProjectionSpec((width, heads), ("embed", "heads")),
        "gate": ProjectionSpec((mlp, width), ("mlp", "embed")),
        "up": ProjectionSpec((mlp, width), ("mlp", "embed")),
        "down": ProjectionSpec((width, mlp), ("embed", "mlp")),
    }


class Layer(nn.Module):
    config: BackboneConfig

    @nn.compact
    def __call__(
        self,
        x: Hidden,
        rotation: rope.Rotation,
        visible: Bool[Array, "batch tokens slots"] | Spans,
        cache: LayerCache | None,
        cache_length: Int[Array, " batch"] | None,
        adapters: Weights | None,
        clean_len: int,
    ) -> tuple[Hidden, LayerCache]:
        config = self.config
        linear = functools.partial(self._linear, adapters=adapters, clean_len=clean_len)

        queries, keys, values = (
            projected.reshape(*x.shape[:2], -1, config.head_dim)
            for projected in linear("attention_in", self._norm("attention_norm", x))
        )
        if config.query_key_norm:
            queries, keys = self._norm("query_norm", queries), self._norm("key_norm", keys)
        queries, keys = rope.rotate(queries, rotation), rope.rotate(keys, rotation)
        seen = LayerCache(keys, values)
        if cache is not None and cache_length is not None:
            seen = cache.write(seen, cache_length)
        queries, keys, values = (  # cuDNN wants all three sharded alike
            nn.with_logical_constraint(part.astype(x.dtype), ("batch", None, "heads", None))
            for part in (queries, seen.keys, seen.values)
        )
        if isinstance(visible, Spans):
            mixed = attend_spans(queries, keys, values, visible)
        else:
            mixed = attend(queries, keys, values, visible)
        x = x + linear("attention_out", mixed.reshape(*x.shape[:2], -1))[0]

        gate, up = linear("mlp_in", self._norm("mlp_norm", x))
        x = x + linear("mlp_out", jax.nn.silu(gate) * up)[0]
        return nn.with_logical_constraint(x, ("batch", None, None)), seen

    @nn.nowrap
    def _norm(self, name: str, x: Array) -> Array:
        scale = declare(self, name, nn.initializers.ones, x.shape[-1:], (None,))
        return rms_norm(x, self.config.norm_eps, scale)

    @nn.nowrap
    def _linear(
        self, group: str, x: Array, adapters: Weights | None, clean_len: int
    ) -> list[Array]:
        """A group's projections. Adapters correct the drafting side, and never a clean token."""
        specs, names = projection_specs(self.config), GROUPS[group]
        matrices = [declare(self, name, small_normal, *specs[name]) for name in names]
        if adapters:
            # In one call with the rest: XLA would run a second call beside it, on the same cores.
            *outputs, low_rank = project(x, [*matrices, adapters[group]])
            corrections = project(low_rank[:, clean_len:], [adapters[name] for name in names])
            outputs = [
                output + jnp.pad(correction, ((0, 0), (clean_len, 0), (0, 0)))
                for output, correction in zip(outputs, corrections, strict=True)
            ]
        else:
            outputs = project(x, matrices)
        for index, name in enumerate(names):
            if name in self.config.biases:
                shape, axes = specs[name]
                bias = declare(self, f"{name}_bias", nn.initializers.zeros, shape[:1], axes[:1])
                outputs[index] += bias.astype(x.dtype)
        return outputs


class KernelLayer(nn.Module):
    """`Layer` as one call of the CPU kernel, on packed weights. It has no gradient."""

    config: BackboneConfig

    def __call__(
        self,
        x: Hidden,
        rotation: rope.Rotation,
        visible: Bool[Array, "batch tokens slots"],
        cache: LayerCache | None,
        cache_length: Int[Array, " batch"] | None,
        adapters: Weights | None,
        clean_len: int,
    ) -> tuple[Hidden, LayerCache]:
        config, weights = self.config, dict(self.variables["params"])
        weights |= {f"{name}_adapter": factor for name, factor in (adapters or {}).items()}
        if cache is None or cache_length is None:
            empty = jnp.zeros((*x.shape[:2], config.kv_heads, config.head_dim))
            cache, cache_length = LayerCache(empty, empty), jnp.zeros(len(x), jnp.int32)
        x, keys, values = cpu_layer(
            x,
            cache.keys,
            cache.values,
            rotation,
            visible,
            cache_length,
            weights,
            clean_len,
            config.norm_eps,
        )
        return x, LayerCache(keys, values)
