"""The KV cache: one pool of pages, and for each row a page table and a length.

Position i is in entry `i // PAGE_SIZE` of its row's table, and is valid if i < length. A pass
writes its clean tokens from the row's length on, and `commit` keeps the first few:

    table      page 7    page 2    page 5
    before     t t t t   t . . .   . . . .     length 5
    written    t t t t   t a d d   d . . .     an anchor and three drafts
    commit 2   t t t t   t a d .   . . . .     length 7; the rest is scratch for the next pass
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax import device
from tidar_jax.kernels.paged import PAGE_SIZE, Pages
from tidar_jax.model.arrays import AnyArray
from tidar_jax.model.layout import Layout, first_true

NO_PAGE = 2**26
"""Past the end of any pool, so that a write to it is dropped."""
Address = tuple[Array, Array]
"""Pages, and offsets within them."""


class Pool(struct.PyTreeNode):
    """Each array is `[layers, pages, PAGE_SIZE, width]`. Invalid positions may hold anything."""

    keys: Any
    values: Any
    states: Any = None
    """For teaching a drafter, as two more layers: each token's entry state and its final state."""
    drafter: "Pool | None" = None
    """The keys and values of a drafter that has layers of its own."""


class Cache(struct.PyTreeNode):
    pool: Pool
    tables: Int[AnyArray, "batch table_len"]
    length: Int[AnyArray, " batch"]
    text_len: Any = None
    """For LongRoPE: the length by which each row's rotations were chosen. Else the pass tells."""

    def address(self, row: Array, index: Array, wanted: Array) -> Address:
        """Of the token that is `index` places past its row's length. NO_PAGE unless `wanted`."""
        entry, offset = jnp.divmod(jnp.asarray(self.length)[row] + index, PAGE_SIZE)
        page = jnp.asarray(self.tables).at[row, entry].get(mode="fill", fill_value=NO_PAGE)
        return jnp.where(wanted, page, NO_PAGE), offset

    def with_branch(
        self, path: Int[Array, "rows tokens"], count: Int[Array, " rows"], most: int
    ) -> "Cache":
        """Moves the first `count` tokens of each `path` to the front of the pass just written. That
        makes a tree's accepted branch a chain. At most `most` tokens move in all."""
        index = jnp.arange(path.shape[1])
        moves = (path != index) & (index < count[:, None])
        row, index, wanted = first_true(moves, most)
        source, target = (self.address(row, at, wanted) for at in (path[row, index], index))

        def move(pages: Array) -> Array:
            moved = pages.at[:, source[0], source[1]].get(mode="clip")
            return pages.at[:, target[0], target[1]].set(moved, mode="drop")

        def move_all(_: Any, pool: Pool) -> Pool:
            return jax.tree.map(move, pool)

        if not device.current().branches_cheaply:
            return self.replace(pool=move_all(0, self.pool))
        # Most steps move nothing. A loop skips them, where a condition would copy the pool.
        return self.replace(pool=jax.lax.fori_loop(0, moves.any().astype(int), move_all, self.pool))

    def commit(self, layout: Layout) -> "Cache":
        """Keeps the cacheable tokens of the pass just written."""
        return self.replace(length=self.length + layout.cacheable.sum(-1))


class StoredStates(struct.PyTreeNode):
    """What a drafter trains against: a frozen backbone's keys and values, from the entry layer on.
    No pass adds to them, and unlike a pool they let a gradient through."""

    keys_values: Float[Array, "batch layers 2 tokens kv_heads head_dim"]
    text_len: Any = None
    """As a cache's."""


def write(pages: Pages, layer: Any, at: Address, new: Float[Array, "*tokens width"]) -> Pages:
    return pages.at[layer, at[0], at[1]].set(new.view(pages.dtype), mode="drop")


def storage_dtype(dtype: Any) -> Any:
    """XLA on a CPU would widen a whole array of 16-bit floats to touch one page of it."""
    narrow = not device.current().has_16_bit_floats and jnp.dtype(dtype).itemsize == 2
    return jnp.uint16 if narrow else dtype
