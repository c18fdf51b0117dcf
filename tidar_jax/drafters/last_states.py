"""A cache store with one hidden state for each page: that of the page's last committed token.

A pass can then pair each token with the state before it, wherever the row starts: in the middle of
a prompt, after a rejected draft, or at the end of a shared prefix. A state for each position would
take about as much memory as a small model's keys and values.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import NO_PAGE, pages_for
from tidar_jax.model.cache.pages import PageStore, PageTables
from tidar_jax.model.cache.spec import PageSpec
from tidar_jax.model.layout import Layout

States = Float[Array, "batch tokens width"]


class LastStates(PageStore):
    """Its one array is `[1, pages, 1, width]`. A `layout` here has real tokens only, and `states`
    are in the order of the hidden states."""

    dtype: Any = struct.field(pytree_node=False)
    """The type of the numbers whose bits the array holds."""

    def last(self, tables: PageTables) -> Float[Array, "batch width"]:
        """The state of each row's last committed token, or zeros if it has none."""
        page, _ = self._address_before(tables)
        return self.arrays[0].at[0, page, 0].get(mode="fill", fill_value=0).view(self.dtype)

    def previous(self, tables: PageTables, layout: Layout, states: States) -> States:
        """The state of the token before each one. A text's first token gets zeros."""
        by_segment, count = _by_segment(layout, states.astype(self.dtype)), _counts(layout)
        follows, stored = self._follows(tables, count), self.last(tables)
        earlier = follows.argmax(1)
        first = jnp.where(follows.any(1)[:, None], by_segment(earlier, count[earlier] - 1), stored)

        index = jnp.arange(layout.real_len)
        is_ancestor = layout.attention_mask & (index < index[:, None])
        parent = layout.flatten(jnp.where(is_ancestor, index, -1).max(-1))
        segment, _ = layout.segment_and_index()
        return jnp.where(parent[..., None] < 0, first[segment], by_segment(segment, parent))

    def after_pass(self, tables: PageTables, layout: Layout, states: States) -> "LastStates":
        """Records a pass as if all of its tokens were accepted, as a prompt's are."""
        count = _counts(layout)
        path = jnp.broadcast_to(jnp.arange(layout.real_len), layout.position.shape)
        is_followed = self._follows(tables, count).any(0)
        return self.after_path(tables, layout, states, path, count, is_followed)

    def after_path(
        self,
        tables: PageTables,
        layout: Layout,
        states: States,
        path: Int[Array, "rows depths"],
        count: Int[Array, " rows"],
        is_followed: Array | bool = False,
    ) -> "LastStates":
        """Records the first `count` tokens of each row's `path` through a pass. If a later segment
        follows one, the page that they share is left to the later one."""
        row, last = jnp.arange(len(path))[:, None], count[:, None] - 1
        pages = jnp.arange(1 + pages_for(path.shape[1] - 1))
        page_end = PAGE_SIZE * (pages + 1) - 1 - jnp.asarray(tables.length)[row] % PAGE_SIZE
        wanted = (last >= 0) & (page_end - PAGE_SIZE < last)
        wanted &= (page_end <= last) | ~jnp.asarray(is_followed)[..., None]
        depth = jnp.minimum(page_end, last)
        page, _ = tables.address(self.places[0][0], row, depth, wanted)
        [array], new = self.arrays, _by_segment(layout, states)(row, path[row, depth])
        new = new.astype(self.dtype).view(array.dtype)
        return self.replace(arrays=(array.at[0, page, 0].set(new, mode="drop"),))

    def commit_path(
        self, tables: PageTables, path: Array, count: Array, max_moves: int
    ) -> "LastStates":
        """There is nothing to move. `after_path` has written the accepted states."""
        return self

    def _address_before(self, tables: PageTables) -> tuple[Array, Array]:
        row, has_tokens = jnp.arange(len(tables.length)), jnp.asarray(tables.length) > 0
        return tables.address(self.places[0][0], row, jnp.full_like(row, -1), has_tokens)

    def _follows(self, tables: PageTables, count: Array) -> Array:
        """`[segments, segments]`: whether the first continues the second, in the same row."""
        group, segment = self.places[0][0], jnp.arange(len(count))
        page, offset = self._address_before(tables)
        end_page, end_offset = tables.address(group, segment, count - 1, count > 0)
        same = (page[:, None] == end_page) & (offset[:, None] == end_offset)
        return same & ((page != NO_PAGE) & (count > 0))[:, None]


@dataclass(frozen=True)
class LastStatesSpec(PageSpec):
    arrays: int = 1

    def shapes(self, pages: int, first_group: int, sharding: Any) -> LastStates:
        store = super().shapes(pages, first_group, sharding)
        shape = (1, pages, 1, self.width)
        array = jax.ShapeDtypeStruct(shape, store.arrays[0].dtype, sharding=sharding)
        return LastStates((array,), store.places, self.dtype)


def _counts(layout: Layout) -> Array:
    """The number of tokens in each segment, without padding."""
    is_listed = layout.token_list.entry >= 0 if layout.token_list else True
    return (layout.cacheable & is_listed).sum(1)


def _by_segment(layout: Layout, states: Array) -> Any:
    """Returns a function that looks up states by segment and index."""
    if listed := layout.token_list:
        return lambda segment, index: states[0, listed.entry[segment, index]]
    return lambda segment, index: states[segment, index]
