"""Grouped-query attention with rotary embeddings, over the whole text or a sliding window."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.kernels.int8_cache import SCALE_BYTES
from tidar_jax.model.cache.groups import FullAttention, GroupKind, SlidingWindow
from tidar_jax.model.cache.readers import OverPages
from tidar_jax.model.cache.spec import ATTENTION
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.kernel_call import call_kernel, linear_weights
from tidar_jax.model.parts.part import (
    Hidden,
    LayerInputs,
    Mixer,
    WeightSpec,
    norm_spec,
    with_biases,
)
from tidar_jax.model.rope import Rope, rotate
from tidar_jax.model.weights import rms_norm

KERNEL_LANES = 8
"""The CPU kernel needs a head's width to be a multiple of this."""
IN, OUT = ("attention_in", ("query", "key", "value")), ("attention_out", ("output",))


@dataclass(frozen=True)
class Attention(Mixer):
    kind: ClassVar[str] = "attention"
    groups: ClassVar = dict([IN, OUT])

    rotary: bool = True
    rope: Rope | None = None
    """This layer's rotary embedding, if it differs from the model's. So too for the two sizes."""
    head_dim: int | None = None
    kv_heads: int | None = None
    gated: bool = False
    """Whether a sigmoid gate multiplies the result. In `query`, it follows each head's query."""
    sinks: bool = False
    """Whether each head's softmax includes a learnt score, for a key whose value is zero."""
    scaled: bool = True
    """Whether the scores are divided by the square root of a head's width."""
    value_norm: bool = False
    """Whether each value is normalised, with no learnt scale."""
    keys_as_values: bool = False
    """Whether the values are the keys as they are before their norm and rotation."""
    kv_layer: int | None = None
    """An earlier layer whose keys and values this one reads. It then has none of its own."""

    def rope_in(self, config: BackboneConfig) -> Rope | None:
        return (self.rope or config.rope) if self.rotary else None

    def kv_shape(self, config: BackboneConfig) -> tuple[int, int]:
        """The number of KV heads, and the width of a head."""
        return self.kv_heads or config.kv_heads, self.head_dim or config.head_dim

    def cached_width(self, config: BackboneConfig, dtype: Any) -> int:
        """The elements that a token's keys, or its values, take in a cache of this type."""
        kv_heads, head_dim = self.kv_shape(config)
        return kv_heads * (head_dim + SCALE_BYTES if dtype == jnp.int8 else head_dim)

    def store(self, config: BackboneConfig) -> str:
        """The name of the cache store that has its pages. All heads in a store have one shape."""
        kv_heads, head_dim = self.kv_shape(config)
        if (kv_heads, head_dim) == (config.kv_heads, config.head_dim):
            return ATTENTION
        return f"{ATTENTION}_{kv_heads}x{head_dim}"

    def cache_group(self, config: BackboneConfig) -> GroupKind:
        if self.window and self.window < config.context_len:
            return SlidingWindow(self.window)
        return FullAttention()

    def without_positions(self) -> Mixer:
        return dataclasses.replace(self, window=None, rotary=True, rope=None)

    @property
    def _projections(self) -> tuple[str, ...]:
        """Those of `IN` that this layer has."""
        return IN[1][: 1 if self.kv_layer is not None else 2 if self.keys_as_values else 3]

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        (kv_heads, head_dim), width, axes = self.kv_shape(config), config.width, ("heads", "embed")
        attended, keys = config.heads * head_dim, (kv_heads * head_dim, width)
        queries = (2 * attended if self.gated else attended, width)
        matrices = {
            "query": WeightSpec(queries, axes, "self_attn.q_proj", "attn_q"),
            "key": WeightSpec(keys, axes, "self_attn.k_proj", "attn_k"),
            "value": WeightSpec(keys, axes, "self_attn.v_proj", "attn_v", precision="higher"),
        }
        specs = with_biases(config, **{name: matrices[name] for name in self._projections})
        if config.query_key_norm:
            specs["query_norm"] = norm_spec(head_dim, "self_attn.q_norm", "attn_q_norm")
        if config.query_key_norm and "key" in specs:
            specs["key_norm"] = norm_spec(head_dim, "self_attn.k_norm", "attn_k_norm")
        if self.sinks:
            names = ("self_attn.sinks", "attn_sinks")
            specs["sinks"] = WeightSpec((config.heads,), (None,), *names, nn.initializers.zeros)
        output = WeightSpec((width, attended), axes[::-1], "self_attn.o_proj", "attn_output")
        return specs | with_biases(config, output=output)

    def adapted(self, config: BackboneConfig) -> dict[str, dict[str, WeightSpec]]:
        specs = self.weights(config)
        return {
            group: {name: specs[name] for name in names if name in specs}
            for group, names in self.groups.items()
        }

    def run(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        config, positions = inputs.config, inputs.positions
        queries, *projected = inputs.linear(x, IN[0], self._projections)
        queries = queries.reshape(*x.shape[:2], config.heads, -1)
        if self.gated:
            queries, gate = jnp.split(queries, 2, axis=-1)
        if config.query_key_norm:
            queries = inputs.norm("query_norm", queries)
        queries = rotate(queries, positions.rotation)
        if (scale := self._query_scale(x, inputs)) is not None:
            queries = (queries * scale[..., None, None]).astype(x.dtype)
        if self.kv_layer is None:
            keys, values = self._keys_and_values(projected, inputs)
        else:
            keys, values = inputs.shared_kv[self.kv_layer]
        if self._is_shared(inputs):
            inputs.shared_kv[inputs.index] = keys, values
        attended, pool = self._reader(inputs)(
            queries, keys, values, pool, inputs.index, positions.window, inputs.weights.get("sinks")
        )
        if self.gated:
            attended *= jax.nn.sigmoid(gate)
        [output] = inputs.linear(attended.reshape(*x.shape[:2], -1), *OUT)
        return output, pool

    def _keys_and_values(self, projected: list[Array], inputs: LayerInputs) -> tuple[Array, Array]:
        config = inputs.config
        shape = (*projected[0].shape[:2], *self.kv_shape(config))
        keys, values = projected[0].reshape(shape), projected[-1].reshape(shape)
        if config.query_key_norm:
            keys = inputs.norm("key_norm", keys)
        if self.value_norm:
            values = rms_norm(values, config.norm_eps, None, inputs.batch_invariant)
        return rotate(keys, inputs.positions.rotation), values

    def _query_scale(self, x: Hidden, inputs: LayerInputs) -> Array | None:
        """Every reader divides the scores, so a layer that is not `scaled` undoes that here."""
        scale = inputs.positions.query_scale
        if self.scaled:
            return scale
        undo = math.sqrt(self.kv_shape(inputs.config)[1])
        return jnp.full(x.shape[:2], undo, jnp.float32) if scale is None else scale * undo

    def _is_shared(self, inputs: LayerInputs) -> bool:
        """Whether later layers read its keys and values. Such a layer never runs in a scan."""
        return isinstance(inputs.index, int) and inputs.index in (inputs.shared_kv or ())

    def _reader(self, inputs: LayerInputs) -> Any:
        reader = inputs.kv_reader
        if not isinstance(reader, OverPages):
            return reader
        return reader.replace(store=self.store(inputs.config), kv_layer=self.kv_layer)

    def why_no_kernel(self, config: BackboneConfig) -> str | None:
        # All layers or none: a pass without a cache gives them all the same reader.
        layers = [spec.mixer for spec in config.layer_specs if isinstance(spec.mixer, Attention)]
        for _, head_dim in (layer.kv_shape(config) for layer in (self, *layers)):
            if head_dim % KERNEL_LANES:
                return f"head_dim {head_dim} is not a multiple of {KERNEL_LANES}"
        return super().why_no_kernel(config)

    def run_kernel(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        """The kernel writes the real tokens' keys and values into the pool's pages in place."""
        layout, positions, reader = inputs.layout, inputs.positions, self._reader(inputs)
        keys, values, layer, tables, length, _ = reader.paged_keys_values(pool, inputs.index)
        if not len(layout.attention_mask) == len(tables) == len(length):
            raise ValueError(f"{len(tables)} page tables do not fit {len(layout.position)} rows")
        in_pass = jax.ShapeDtypeStruct((*x.shape[:2], *self.kv_shape(inputs.config)), jnp.float32)
        given = (None, None) if self.kv_layer is None else inputs.shared_kv[self.kv_layer]
        if any(half is not None and half.shape != in_pass.shape for half in given):
            raise ValueError(f"the keys of layer {self.kv_layer} do not fit {in_pass.shape}")
        weights = [inputs.weights.get(name) for name in ("query_norm", "key_norm", "sinks")]
        weights += [self._query_scale(x, inputs), *given]
        weights += linear_weights(inputs, *IN) + linear_weights(inputs, *OUT)
        position = layout.position.astype(jnp.int32)
        x, keys, values, *shared = call_kernel(
            "tidar_attention",
            x,
            inputs,
            weights,
            norm_prefix="attention",
            updated=(keys, values),
            arrays=(positions.rotation, layout.attention_mask, position, tables, length),
            results=(in_pass, in_pass) if self._is_shared(inputs) else (),
            layer=layer,
            heads=inputs.config.heads,
            head_dim=in_pass.shape[-1],
            window=positions.window or 0,
            gated=self.gated,
            value_norm=self.value_norm,
        )
        if shared:
            inputs.shared_kv[inputs.index] = tuple(shared)
        return x, reader.with_pages(pool, keys, values)
