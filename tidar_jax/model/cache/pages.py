"""A store of pages on the device, for the groups of full attention and of sliding windows.

Position i of a row is in entry `i // PAGE_SIZE` of a group's page table, and is valid if it is less
than the row's length. A pass writes its real tokens from that length on, and a commit keeps the
accepted ones:

    table      page 7    page 2    page 5
    before     t t t t   t . . .   . . . .     length 5
    written    t t t t   t a d d   d . . .     an anchor and three drafts
    commit 2   t t t t   t a d .   . . . .     length 7; the next pass overwrites the rest

Invalid positions may hold anything, and so may the pages behind a group's window.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from tidar_jax import device
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.layout import Layout, first_true

NO_PAGE = 2**26
"""A page number past the end of any store, so that a write to it is dropped."""
PAGE_AXES = (None, None, None, "heads")


class PageTables(NamedTuple):
    """The page tables and committed lengths of the rows in a pass."""

    entries: Any
    """`[batch, groups, table_len]`, for the groups of all stores."""
    length: Any

    def address(self, group: Any, row: Array, index: Array, wanted: Array) -> tuple[Array, Array]:
        """The page and offset of the token `index` places past its row's length, if `wanted`."""
        entry, offset = jnp.divmod(jnp.asarray(self.length)[row] + index, PAGE_SIZE)
        page = jnp.asarray(self.entries).at[row, group, entry].get(mode="fill", fill_value=NO_PAGE)
        return jnp.where(wanted, page, NO_PAGE), offset


class PageStore(struct.PyTreeNode):
    arrays: tuple[Any, ...]
    """Each is `[depth, pages, PAGE_SIZE, width]`. Attention has two: keys and values."""
    places: tuple[tuple[int, int], ...] = struct.field(pytree_node=False)
    """For each layer: which of a row's tables it uses, and its index along `depth`."""

    def place(self, layer: Any) -> tuple[Any, Any]:
        """The entry of `places` for a layer, whose number is traced within a scan."""
        if not isinstance(layer, jax.Array):
            return self.places[layer]
        groups, indices = zip(*self.places, strict=True)
        if len(set(groups)) == 1 and indices == tuple(range(len(indices))):
            return groups[0], layer
        return jnp.array(groups)[layer], jnp.array(indices)[layer]

    def write(self, tables: PageTables, layer: Any, layout: Layout, *new: Array) -> "PageStore":
        """Writes a layer's vectors for the real tokens of a pass, which come first in `new`."""
        real_len, (group, index) = layout.flat_real_len, self.place(layer)
        segment, token = (x[:, :real_len] for x in layout.segment_and_index())
        page, offset = tables.address(group, segment, token, segment >= 0)
        arrays = (
            array.at[index, page, offset].set(vectors[:, :real_len].view(array.dtype), mode="drop")
            for array, vectors in zip(self.arrays, new, strict=True)
        )
        return self.replace(arrays=tuple(arrays))

    def commit(self) -> "PageStore":
        """Keeps the start of the pass that was just written, which is in place already."""
        return self

    def commit_path(
        self,
        tables: PageTables,
        path: Int[Array, "rows tokens"],
        count: Int[Array, " rows"],
        max_moves: int,
    ) -> "PageStore":
        """Moves each row's accepted tokens to the front of the pass that was just written."""
        if path.shape[1] <= 2:  # such a tree is a chain, whose tokens are in place already
            return self
        index = jnp.arange(path.shape[1])
        moves = (path != index) & (index < count[:, None])
        row, index, wanted = first_true(moves, max_moves)
        groups = jnp.array(sorted({group for group, _ in self.places}))[:, None]
        source, target = (tables.address(groups, row, i, wanted) for i in (path[row, index], index))

        def move(array: Array) -> Array:
            moved = array.at[:, source[0], source[1]].get(mode="clip")
            return array.at[:, target[0], target[1]].set(moved, mode="drop")

        def move_all(_: Any, store: PageStore) -> PageStore:
            return jax.tree.map(move, store)

        if not device.current().branches_cheaply:
            return move_all(0, self)
        # Most steps move nothing. A loop can skip them, where a condition would copy the store.
        return jax.lax.fori_loop(0, moves.any().astype(int), move_all, self)

    def read(self, entries: Any) -> tuple[Array, ...]:
        """From one row's `[groups, pages]` entries, returns arrays of `[layers, tokens, width]`."""
        groups, indices = np.array(self.places).T
        pages = (array[indices[:, None], entries[groups]] for array in self.arrays)
        return tuple(jax.lax.collapse(array, 1, 3) for array in pages)


def storage_dtype(dtype: Any) -> Any:
    """Returns the dtype in which to store pages. On a CPU, 16-bit floats are stored as uint16,
    since XLA would widen the whole array to access one page."""
    narrow = not device.current().has_16_bit_floats and jnp.dtype(dtype).itemsize == 2
    return jnp.uint16 if narrow else dtype
