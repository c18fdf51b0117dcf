"""One decoder layer: attention and a gated MLP, with optional adapters on the drafting side."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.kernels.layer import cpu_layer
from tidar_jax.kernels.matmul import project
from tidar_jax.model import rope
from tidar_jax.model.attention import Attention, OverPages
from tidar_jax.model.cache import Pool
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
        attention: Attention,
        pool: Pool | None,
        index: Any,
        adapters: Weights | None,
        clean_len: int,
    ) -> tuple[Hidden, Pool | None]:
        config = self.config
        linear = functools.partial(self._linear, adapters=adapters, clean_len=clean_len)

        queries, keys, values = (
            projected.reshape(*x.shape[:2], -1, config.head_dim)
            for projected in linear("attention_in", self._norm("attention_norm", x))
        )
        if config.query_key_norm:
            queries, keys = self._norm("query_norm", queries), self._norm("key_norm", keys)
        queries, keys = rope.rotate(queries, rotation), rope.rotate(keys, rotation)
        mixed, pool = attention(queries, keys, values, pool, index)
        x = x + linear("attention_out", mixed.reshape(*x.shape[:2], -1))[0]

        gate, up = linear("mlp_in", self._norm("mlp_norm", x))
        x = x + linear("mlp_out", jax.nn.silu(gate) * up)[0]
        return nn.with_logical_constraint(x, ("batch", None, None)), pool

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
        attention: OverPages,
        pool: Pool,
        index: int,
        adapters: Weights | None,
        clean_len: int,
    ) -> tuple[Hidden, Pool]:
        layout, cache, weights = attention.layout, attention.cache, dict(self.variables["params"])
        weights |= {f"{name}_adapter": factor for name, factor in (adapters or {}).items()}
        x, keys, values = cpu_layer(
            *(x, pool.keys, pool.values, rotation),
            *(*layout.sources(), layout.sees, jnp.asarray(cache.tables), jnp.asarray(cache.length)),
            weights,
            layer=index,
            clean_len=layout.clean_len,
            eps=self.config.norm_eps,
        )
        return x, pool.replace(keys=keys, values=values)
