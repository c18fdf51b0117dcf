"""One decoder layer: attention and a gated MLP, with optional adapters on the drafting side."""

import dataclasses
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.kernels.layer import ACTIVATIONS, LANES, cpu_layer
from tidar_jax.kernels.matmul import project
from tidar_jax.model import rope
from tidar_jax.model.attention import Attention, OverPages
from tidar_jax.model.cache import Pool, StoredStates
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.positions import Positions
from tidar_jax.model.weights import Weights, declare, rms_norm, small_normal

Hidden = Float[Array, "batch tokens width"]

GROUPS = {
    "attention_in": ("query", "key", "value"),
    "attention_out": ("output",),
    "mlp_in": ("gate", "up"),
    "mlp_out": ("down",),
}
"""Projections that read the same input. A group runs as one product."""
GATES: dict[str, Any] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
}
KERNEL_KNOWS = {
    *("vocab_size", "width", "layers", "heads", "kv_heads", "head_dim", "mlp_width", "context_len"),
    *("norm_eps", "biases", "query_key_norm", "output_norms", "activation", "layer_specs"),
    *("rope_theta", "rope_scaling", "rope_divisors", "unrotated", "rotary", "rope", "window"),
    *("query_scale", "query_growth", "embedding_scale", "tied_embeddings", "end_tokens", "family"),
}
"""The fields of a config and its layer specs that the kernel honours, or that no layer reads."""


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
        positions: Positions,
        attention: Attention,
        pool: Pool | StoredStates | None,
        index: Any,
        adapters: Weights | None,
        real_len: int,
    ) -> tuple[Hidden, Pool | StoredStates | None]:
        config = self.config
        linear = functools.partial(self._linear, adapters=adapters, real_len=real_len)

        queries, keys, values = (
            projected.reshape(*x.shape[:2], -1, config.head_dim)
            for projected in linear("attention_in", self._norm("attention_norm", x))
        )
        if config.query_key_norm:
            queries, keys = self._norm("query_norm", queries), self._norm("key_norm", keys)
        queries, keys = (rope.rotate(heads, positions.rotation) for heads in (queries, keys))
        if positions.query_scale is not None:
            queries = (queries * positions.query_scale[..., None, None]).astype(x.dtype)
        mixed, pool = attention(queries, keys, values, pool, index, positions.window)
        [result] = linear("attention_out", mixed.reshape(*x.shape[:2], -1))
        x = x + (self._norm("attention_output_norm", result) if config.output_norms else result)

        gate, up = linear("mlp_in", self._norm("mlp_norm", x))
        [result] = linear("mlp_out", GATES[config.activation](gate) * up)
        x = x + (self._norm("mlp_output_norm", result) if config.output_norms else result)
        return nn.with_logical_constraint(x, ("batch", None, None)), pool

    @nn.nowrap
    def _norm(self, name: str, x: Array) -> Array:
        scale = declare(self, name, nn.initializers.ones, x.shape[-1:], (None,))
        return rms_norm(x, self.config.norm_eps, scale)

    @nn.nowrap
    def _linear(self, group: str, x: Array, adapters: Weights | None, real_len: int) -> list[Array]:
        """A group's projections. Adapters correct the drafting side, and never a clean token."""
        specs, names = projection_specs(self.config), GROUPS[group]
        matrices = [declare(self, name, small_normal, *specs[name]) for name in names]
        if adapters and group in adapters:
            # In one call with the rest: XLA would run a second call beside it, on the same cores.
            *outputs, low_rank = project(x, [*matrices, adapters[group]])
            corrections = project(low_rank[:, real_len:], [adapters[name] for name in names])
            outputs = [
                output + jnp.pad(correction, ((0, 0), (real_len, 0), (0, 0)))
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


def beyond_kernel(config: BackboneConfig) -> str | None:
    """Why the CPU kernel cannot run this model's layers, if it cannot."""
    if config.head_dim % LANES:
        return f"head_dim {config.head_dim} is no multiple of {LANES}"
    if config.activation not in ACTIVATIONS:
        return f"the kernel has no {config.activation}"
    specs: list[Any] = [config, *config.layer_specs]
    for spec in specs:
        for field in dataclasses.fields(spec):
            if field.name not in KERNEL_KNOWS and getattr(spec, field.name) != field.default:
                return f"the kernel has no {field.name}"
    return None


class KernelLayer(nn.Module):
    """`Layer` as one call of the CPU kernel, on packed weights. It has no gradient."""

    config: BackboneConfig

    def __call__(
        self,
        x: Hidden,
        positions: Positions,
        attention: OverPages,
        pool: Pool,
        index: int,
        adapters: Weights | None,
        real_len: int,
    ) -> tuple[Hidden, Pool]:
        layout, cache, weights = attention.layout, attention.cache, dict(self.variables["params"])
        weights |= {f"{name}_adapter": factor for name, factor in (adapters or {}).items()}
        x, keys, values = cpu_layer(
            *(x, pool.keys, pool.values, positions.rotation, *layout.sources()),
            *(
                layout.position,
                layout.attention_mask,
                jnp.asarray(cache.tables),
                jnp.asarray(cache.length),
            ),
            weights | {"query_scale": positions.query_scale},
            layer=index,
            head_dim=self.config.head_dim,
            window=positions.window or 0,
            activation=self.config.activation,
            real_len=layout.real_len,
            eps=self.config.norm_eps,
        )
        return x, pool.replace(keys=keys, values=values)
