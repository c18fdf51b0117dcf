"""What a layer's tokens attend to: their own pass, a drafter's stored states, or the KV cache.

Each is called with a layer's queries, keys and values, and returns the mixed values and the pool.
A sliding window is counted in positions, so it is right inside a tree of drafts too.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from tidar_jax.kernels import paged
from tidar_jax.kernels.attention import attend
from tidar_jax.kernels.spans import attend_spans
from tidar_jax.model import cache as caches
from tidar_jax.model.cache import Cache, Pool, StoredStates
from tidar_jax.model.layout import Layout

Heads = Float[Array, "batch tokens _ head_dim"]
POOL_AXES = (None, None, None, "heads")
STORED_AXES = ("batch", None, None, None, "heads", None)


class WithinPass(struct.PyTreeNode):
    layout: Layout
    first_layer: int = struct.field(pytree_node=False)

    def __call__(
        self, queries: Heads, keys: Heads, values: Heads, kept: Any, layer: Any, window: Any
    ) -> tuple[Heads, StoredStates | None]:
        """Given `StoredStates` in place of a pool, it fills them from `first_layer` on."""
        queries, keys, values = _sharded_alike(queries, keys, values)
        if kept:
            both = kept.keys_values.at[:, layer - self.first_layer].set(
                jnp.stack([keys, values], 1)
            )
            kept = StoredStates(nn.with_logical_constraint(both, STORED_AXES))
        if spans := self.layout.spans:
            spans = spans if window is None else spans.within(window)
            return attend_spans(queries, keys, values, spans), kept
        return attend(queries, keys, values, self.layout.windowed_mask(window)), kept


class OverStored(struct.PyTreeNode):
    stored: StoredStates
    layout: Layout
    first_layer: int = struct.field(pytree_node=False)

    def __call__(
        self, queries: Heads, keys: Heads, values: Heads, pool: Any, layer: Any, window: Any
    ) -> tuple[Heads, None]:
        earlier = self.stored.keys_values[:, layer - self.first_layer].astype(keys.dtype)
        keys, values = jnp.hstack([earlier[:, 0], keys]), jnp.hstack([earlier[:, 1], values])
        position = jnp.arange(earlier.shape[2])
        stored_mask = position < self.layout.cached_len[..., None]
        if window is not None:
            stored_mask &= position >= self.layout.earliest(window)[..., None]
        attention_mask = jnp.dstack([stored_mask, self.layout.windowed_mask(window)])
        queries, keys, values = _sharded_alike(queries, keys, values)
        return attend(queries, keys, values, attention_mask), None


class OverPages(struct.PyTreeNode):
    cache: Cache
    """Its tables and lengths. The pool goes from layer to layer."""
    layout: Layout
    dtype: Any = struct.field(pytree_node=False)
    """Of the cached numbers."""
    kernel: paged.PrefixAttention | None = struct.field(pytree_node=False, default=None)

    def __call__(
        self, queries: Heads, keys: Heads, values: Heads, pool: Any, layer: Any, window: Any
    ) -> tuple[Heads, Pool]:
        """It writes first, so a segment's prefix may hold what another segment of the pass adds."""
        layout, (keys, values) = self.layout, (half.astype(self.dtype) for half in (keys, values))
        if clean := layout.listed_real_len:
            pool_keys, pool_values = (
                caches.write(pages, layer, self.addresses(), jax.lax.collapse(new[:, :clean], 2))
                for pages, new in ((pool.keys, keys), (pool.values, values))
            )
            pool = pool.replace(
                keys=nn.with_logical_constraint(pool_keys, POOL_AXES),
                values=nn.with_logical_constraint(pool_values, POOL_AXES),
            )
        tables, lengths = jnp.asarray(self.cache.tables), jnp.asarray(self.cache.length)
        earliest = None if window is None else layout.earliest(window)
        queries, keys, values = (
            layout.by_segment(x.astype(queries.dtype)) for x in (queries, keys, values)
        )
        mixed = paged.paged_attention(
            queries,
            keys,
            values,
            layout.windowed_mask(window),
            paged.Prefixes(pool.keys, pool.values, jnp.int32(layer), tables, lengths, earliest),
            layout.tokens_in_use(),
            self._prefix_attention(),
        )
        return layout.as_listed(mixed), pool

    def addresses(self) -> caches.Address:
        """Of the clean tokens."""
        segment, index = (x[:, : self.layout.listed_real_len] for x in self.layout.sources())
        return self.cache.address(segment, index, segment >= 0)

    def _prefix_attention(self) -> paged.PrefixAttention:
        if self.kernel is None:
            return functools.partial(paged.plain_prefix_attention, stored_as=self.dtype)
        if jax.sharding.get_abstract_mesh().empty:
            return self.kernel
        # XLA cannot partition a Pallas kernel, so each device runs it on its own heads.
        heads, pages = (nn.logical_to_mesh_axes(axes) for axes in ((None, "heads"), POOL_AXES))
        prefixes = paged.Prefixes._make([pages, pages, *[PartitionSpec()] * 4])
        inputs = (heads, prefixes, PartitionSpec())
        return jax.shard_map(self.kernel, in_specs=inputs, out_specs=heads, check_vma=False)


Attention = WithinPass | OverStored | OverPages


def _sharded_alike(*parts: Array) -> Any:
    """cuDNN wants that."""
    return [nn.with_logical_constraint(part, ("batch", None, "heads", None)) for part in parts]
