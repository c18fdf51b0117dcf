"""Grouped-query attention with rotary embeddings, over the whole text or a sliding window."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp

from tidar_jax.model.cache.groups import FullAttention, GroupKind, SlidingWindow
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

KERNEL_LANES = 8
"""The CPU kernel needs a head's width to be a multiple of this."""
IN, OUT = ("attention_in", ("query", "key", "value")), ("attention_out", ("output",))


@dataclass(frozen=True)
class Attention(Mixer):
    kind: ClassVar[str] = "attention"
    groups: ClassVar = dict([IN, OUT])

    rotary: bool = True
    rope: Rope | None = None
    """This layer's rotary embedding, if it differs from the model's."""

    def rope_in(self, config: BackboneConfig) -> Rope | None:
        return (self.rope or config.rope) if self.rotary else None

    def cache_group(self, config: BackboneConfig) -> GroupKind:
        if self.window and self.window < config.context_len:
            return SlidingWindow(self.window)
        return FullAttention()

    def without_positions(self) -> Mixer:
        return type(self)()

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        width, head_dim, axes = config.width, config.head_dim, ("heads", "embed")
        queries, keys = (config.heads * head_dim, width), (config.kv_heads * head_dim, width)
        specs = with_biases(
            config,
            query=WeightSpec(queries, axes, "self_attn.q_proj", "attn_q"),
            key=WeightSpec(keys, axes, "self_attn.k_proj", "attn_k"),
            value=WeightSpec(keys, axes, "self_attn.v_proj", "attn_v", precision="higher"),
        )
        if config.query_key_norm:
            specs["query_norm"] = norm_spec(head_dim, "self_attn.q_norm", "attn_q_norm")
            specs["key_norm"] = norm_spec(head_dim, "self_attn.k_norm", "attn_k_norm")
        output = WeightSpec(queries[::-1], axes[::-1], "self_attn.o_proj", "attn_output")
        return specs | with_biases(config, output=output)

    def run(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        config, positions = inputs.config, inputs.positions
        queries, keys, values = (
            projected.reshape(*x.shape[:2], -1, config.head_dim)
            for projected in inputs.linear(x, *IN)
        )
        if config.query_key_norm:
            queries, keys = inputs.norm("query_norm", queries), inputs.norm("key_norm", keys)
        queries, keys = rotate(queries, positions.rotation), rotate(keys, positions.rotation)
        if positions.query_scale is not None:
            queries = (queries * positions.query_scale[..., None, None]).astype(x.dtype)
        attended, pool = inputs.kv_reader(
            queries, keys, values, pool, inputs.index, positions.window
        )
        [output] = inputs.linear(attended.reshape(*x.shape[:2], -1), *OUT)
        return output, pool

    def why_no_kernel(self, config: BackboneConfig) -> str | None:
        if config.head_dim % KERNEL_LANES:
            return f"head_dim {config.head_dim} is not a multiple of {KERNEL_LANES}"
        return super().why_no_kernel(config)

    def run_kernel(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        """The kernel writes the real tokens' keys and values into the pool's pages in place."""
        layout, positions = inputs.layout, inputs.positions
        keys, values, layer, tables, length, _ = inputs.kv_reader.paged_keys_values(
            pool, inputs.index
        )
        if not len(layout.attention_mask) == len(tables) == len(length):
            raise ValueError(f"{len(tables)} page tables do not fit {len(layout.position)} rows")
        weights = [inputs.weights.get("query_norm"), inputs.weights.get("key_norm")]
        weights += [positions.query_scale]
        weights += linear_weights(inputs, *IN) + linear_weights(inputs, *OUT)
        position = layout.position.astype(jnp.int32)
        x, keys, values = call_kernel(
            "tidar_attention",
            x,
            inputs,
            weights,
            norm_prefix="attention",
            updated=(keys, values),
            arrays=(positions.rotation, layout.attention_mask, position, tables, length),
            layer=layer,
            heads=inputs.config.heads,
            head_dim=inputs.config.head_dim,
            window=positions.window or 0,
        )
        return x, inputs.kv_reader.with_pages(pool, keys, values)
