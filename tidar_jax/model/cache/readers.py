"""How attention reaches earlier tokens: within the pass, in stored states, or in the cache.

A reader is called with a layer's queries, keys and values, and returns attention's result and the
updated pool. A sliding window is counted in positions, so it is also right in a tree of drafts.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from tidar_jax.kernels import int8_cache, paged
from tidar_jax.kernels.attention import Sinks, attend
from tidar_jax.kernels.spans import attend_spans
from tidar_jax.model.cache.pages import PAGE_AXES, PageTables
from tidar_jax.model.cache.spec import ATTENTION
from tidar_jax.model.cache.state import Pool, StoredStates
from tidar_jax.model.layout import Layout

Heads = Float[Array, "batch tokens _ head_dim"]
STORED_AXES = ("batch", None, None, None, "heads", None)


class WithinPass(struct.PyTreeNode):
    layout: Layout
    first_layer: int = struct.field(pytree_node=False)

    def __call__(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        stored: Any,
        layer: Any,
        window: Any,
        sinks: Sinks = None,
    ) -> tuple[Heads, StoredStates | None]:
        """Attends within the pass. If `stored` is given, it records the keys and values there, from
        `first_layer` on."""
        queries, keys, values = _sharded_alike(queries, keys, values)
        if stored:
            both = stored.keys_values.at[:, layer - self.first_layer].set(
                jnp.stack([keys, values], 1)
            )
            stored = StoredStates(nn.with_logical_constraint(both, STORED_AXES))
        if spans := self.layout.spans:
            spans = spans if window is None else spans.within(window)
            return attend_spans(queries, keys, values, spans, sinks), stored
        return attend(queries, keys, values, self.layout.windowed_mask(window), sinks), stored


class OverStored(struct.PyTreeNode):
    stored: StoredStates
    layout: Layout
    first_layer: int = struct.field(pytree_node=False)

    def __call__(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        pool: Any,
        layer: Any,
        window: Any,
        sinks: Sinks = None,
    ) -> tuple[Heads, None]:
        earlier = self.stored.keys_values[:, layer - self.first_layer].astype(keys.dtype)
        keys, values = jnp.hstack([earlier[:, 0], keys]), jnp.hstack([earlier[:, 1], values])
        position = jnp.arange(earlier.shape[2])
        stored_mask = position < self.layout.cached_len[..., None]
        if window is not None:
            stored_mask &= position >= self.layout.earliest(window)[..., None]
        attention_mask = jnp.dstack([stored_mask, self.layout.windowed_mask(window)])
        queries, keys, values = _sharded_alike(queries, keys, values)
        return attend(queries, keys, values, attention_mask, sinks), None


class OverPages(struct.PyTreeNode):
    tables: PageTables
    layout: Layout
    dtype: Any = struct.field(pytree_node=False)
    """The type of the cached numbers, unless the store is int8."""
    kernel: paged.PagedAttention | None = struct.field(pytree_node=False, default=None)
    store: str = struct.field(pytree_node=False, default=ATTENTION)
    kv_layer: int | None = struct.field(pytree_node=False, default=None)
    """If set, it reads the pages that this earlier layer has written, and writes nothing."""

    def paged_keys_values(self, pool: Pool, layer: Any) -> paged.Prefixes:
        """Where a layer finds each segment's earlier keys and values."""
        keys, values = pool[self.store].arrays
        group, index = pool[self.store].place(layer if self.kv_layer is None else self.kv_layer)
        entries, lengths = (jnp.asarray(array, jnp.int32) for array in self.tables)
        return paged.Prefixes(keys, values, index, entries[:, group], lengths)

    def with_pages(self, pool: Pool, keys: Array, values: Array) -> Pool:
        """Returns the pool with these keys and values, after a kernel has written to them."""
        return pool | {self.store: pool[self.store].replace(arrays=(keys, values))}

    def __call__(
        self,
        queries: Heads,
        keys: Heads,
        values: Heads,
        pool: Any,
        layer: Any,
        window: Any,
        sinks: Sinks = None,
    ) -> tuple[Heads, Pool]:
        """Writes the new keys and values, and then attends. A segment's prefix may therefore
        include tokens from another segment of the same pass."""
        layout, (keys, values) = self.layout, (self._as_stored(x, pool) for x in (keys, values))
        if layout.flat_real_len and self.kv_layer is None:
            new = (jax.lax.collapse(half, 2) for half in (keys, values))
            arrays = pool[self.store].write(self.tables, layer, layout, *new).arrays
            pool = self.with_pages(
                pool, *(nn.with_logical_constraint(a, PAGE_AXES) for a in arrays)
            )
        prefixes = self.paged_keys_values(pool, layer)
        listed = layout.as_list()
        assert listed.token_list
        position, earliest = listed.flatten(layout.position)[0], None
        if window is not None:
            earliest = listed.flatten(layout.earliest(window))[0]
        segment, index = listed.token_list.segment, listed.token_list.index
        attended = self._attention()(
            *(layout.to_list(x) for x in (queries, keys, values)),
            prefixes._replace(layer=jnp.int32(prefixes.layer), earliest=earliest),
            paged.Tokens(segment, index, position, layout.attention_mask, listed.flat_real_len),
            sinks,
        )
        return attended[None] if layout.token_list else listed.by_segment(attended[None]), pool

    def _as_stored(self, heads: Array, pool: Pool) -> Array:
        is_int8 = pool[self.store].arrays[0].dtype == jnp.int8
        return int8_cache.quantize(heads) if is_int8 else heads.astype(self.dtype)

    def _attention(self) -> Any:
        if self.kernel is None or jax.sharding.get_abstract_mesh().empty:
            return self.kernel or paged.attention
        # XLA cannot partition a Pallas kernel, so each device runs it on its local heads.
        heads, pages = (nn.logical_to_mesh_axes(axes) for axes in ((None, "heads"), PAGE_AXES))
        prefixes = paged.Prefixes._make([pages, pages, *[PartitionSpec()] * 4])
        inputs = (
            heads,
            heads,
            heads,
            prefixes,
            PartitionSpec(),
            nn.logical_to_mesh_axes(("heads",)),
        )
        return jax.shard_map(self.kernel, in_specs=inputs, out_specs=heads, check_vma=False)


Reader = WithinPass | OverStored | OverPages


def _sharded_alike(*parts: Array) -> Any:
    """Gives queries, keys and values the same sharding, as cuDNN requires."""
    return [nn.with_logical_constraint(part, ("batch", None, "heads", None)) for part in parts]
