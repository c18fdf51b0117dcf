"""The KV cache: a fixed shape, and one length a row.

Slot i holds position i, and is valid if i < length. A pass writes all of its tokens from the
row's length on, and `commit` keeps the first few by advancing the length:

    slot       0 1 2 3 4 5 6 7 8 9
    before     t t t . . . . . . .     length 3
    written    t t t a d d M M M M     an anchor, two drafts and the masks
    commit 2   t t t a d . . . . .     length 5; the rest is scratch for the next pass
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.model.arrays import AnyArray
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layout import Layout


class LayerCache(struct.PyTreeNode):
    keys: Float[Array, "batch slots kv_heads head_dim"]
    values: Float[Array, "batch slots kv_heads head_dim"]

    def write(self, new: "LayerCache", start: Int[Array, " batch"]) -> "LayerCache":
        # A scatter drops what falls off the end. dynamic_update_slice would slide the whole write
        # back over valid slots.
        rows = jnp.arange(len(start))[:, None]
        slots = start[:, None] + jnp.arange(new.keys.shape[1])
        return jax.tree.map(
            lambda old, part: old.at[rows, slots].set(
                part.astype(old.dtype), mode="drop", unique_indices=True, indices_are_sorted=True
            ),
            self,
            new,
        )


class Cache(struct.PyTreeNode):
    layers: tuple[LayerCache | None, ...]
    """None for a layer that the pass skips."""
    length: Int[AnyArray, " batch"]

    @classmethod
    def empty(
        cls, config: BackboneConfig, batch: int, capacity: int, dtype: Any, where: Any = None
    ) -> "Cache":
        def zeros() -> Array:
            shape = (batch, capacity, config.kv_heads, config.head_dim)
            return jnp.zeros(shape, dtype, device=where)

        layers = tuple(LayerCache(zeros(), zeros()) for _ in range(config.layers))
        return cls(layers, jnp.zeros(batch, jnp.int32))

    @property
    def capacity(self) -> int:
        return jax.tree.leaves(self.layers)[0].shape[1]

    def visible(self, layout: Layout) -> Bool[Array, "batch tokens slots"]:
        """The slot mask: which slots each token attends to, once the pass is written."""
        slot = jnp.arange(self.capacity)
        index_in_pass = slot - self.length[:, None, None]
        in_pass = jnp.take_along_axis(
            layout.sees, index_in_pass, axis=2, mode="fill", fill_value=False
        )
        return jnp.where(index_in_pass < 0, slot < layout.sees_cached[..., None], in_pass)

    def straightened(self, path: Int[Array, "batch tokens"]) -> "Cache":
        """Moves these tokens of the pass just written to its front: a tree's accepted branch."""
        layers = tuple(_moved(layer, self.length, path) for layer in self.layers)
        return self.replace(layers=layers)

    def commit(self, layout: Layout, count: Int[Array, " batch"] | None = None) -> "Cache":
        """Keeps the first `count` cacheable tokens of the pass just written, or all of them."""
        cacheable = layout.cacheable.sum(-1)
        kept = cacheable if count is None else jnp.minimum(count, cacheable)
        return self.replace(length=self.length + kept)


@jax.jit  # so that it is traced once, and not for each layer
def _moved(layer: LayerCache, start: Array, path: Array) -> LayerCache:
    rows, slots = jnp.arange(len(start))[:, None], start[:, None] + path[:, 1:]
    return layer.write(
        jax.tree.map(lambda half: half.at[rows, slots].get(mode="clip"), layer), start + 1
    )
