"""The store of recurrent layers: slots that each hold one row's state in all of those layers.

A row's table has an entry for each page of positions, like any other. The entry names the slot that
holds the state while the text ends in that page. Where the entries change, the row moves on to
another slot and leaves its state at that page's edge behind, so that other rows can start from it:

    positions   0-15  16-31  32-47  48-63  64-79
    table       3     3      3      3      8       slot 3 keeps the state after 64 tokens

A state cannot forget a token, so only those that are sure to stay go into it during a pass: a
prompt's tokens and the anchor. The store keeps the drafts' inputs until the commit, which then
applies the accepted ones.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.kernels.recurrence import States, Walk
from tidar_jax.model.cache.groups import RecurrentState
from tidar_jax.model.cache.pages import NO_PAGE, PageTables
from tidar_jax.model.layout import Layout, first_true


@dataclass(frozen=True)
class StateSpec:
    kind: RecurrentState
    layers: tuple[int, ...]
    """The numbers of the recurrent layers."""

    @property
    def groups(self) -> tuple[RecurrentState]:
        return (self.kind,)

    def shapes(self, slots: int, first_group: int, sharding: Any) -> "StateStore":
        def array(shape: tuple[int, int] | None) -> Any:
            size = shape and (len(self.layers), slots, *shape)
            return size and jax.ShapeDtypeStruct(size, jnp.float32, sharding=sharding)

        states = States(array(self.kind.tail), array(self.kind.matrix))
        return StateStore(states, {}, first_group, self.layers)


class Pending(struct.PyTreeNode):
    """What one layer needs to apply some of a pass's drafts to its state later."""

    inputs: Any
    """`[entries, inputs]`, for the real tokens of the pass."""
    entry: Any
    """`[segments, tokens]`: each token's row of `inputs`."""
    advance: Any
    """A `jax.tree_util.Partial` that takes inputs, a `Walk` and `States`, and returns `States`."""


class StateStore(struct.PyTreeNode):
    states: States
    pending: dict[int, Pending]
    """By layer. It is empty between steps."""
    group: int = struct.field(pytree_node=False)
    """Which of a row's tables it uses."""
    layers: tuple[int, ...] = struct.field(pytree_node=False)

    def commit(self) -> "StateStore":
        """Keeps none of the pass's drafts."""
        return self.replace(pending={})

    def commit_path(
        self,
        tables: PageTables,
        path: Int[Array, "rows tokens"],
        count: Int[Array, " rows"],
        max_moves: int,
    ) -> "StateStore":
        """Applies each row's accepted drafts. Its anchor is in the state already."""
        if path.shape[1] == 1 or not max_moves:
            return self.commit()
        index = jnp.arange(path.shape[1])
        row, index, used = first_true((index > 0) & (index < count[:, None]), max_moves)
        position = jnp.asarray(tables.length)[row] + index
        before, slot, after = (_slot(tables, self.group, row, position + i) for i in (-1, 0, 1))
        is_kept = used & ((index + 1 == count[row]) | (slot != after))
        parent = jnp.where(used & (index > 1), jnp.arange(max_moves) - 1, -1)
        walk, states = Walk(used, parent, before, jnp.where(is_kept, slot, NO_PAGE)), self.states
        for pending in self.pending.values():
            inputs = pending.inputs[pending.entry[row, path[row, index]]]
            states = pending.advance(inputs, walk, states)
        return self.replace(states=states, pending={})


def walk_of(layout: Layout, tables: PageTables | None, group: int) -> Walk:
    """The walk over a pass's real tokens, in the order of `Layout.as_list`.

    A row with several segments in the pass must have them one after another, in their order.
    """
    token_list, size = layout.as_list().token_list, layout.real_len
    assert token_list
    segment, index = (x[: token_list.real_len] for x in (token_list.segment, token_list.index))
    entries, used, columns = token_list.entry[:, :size], segment >= 0, jnp.arange(size)
    ancestors = layout.attention_mask[segment, index, :size] & (columns < index[:, None])
    nearest = jnp.where(ancestors, columns, -1).max(1)
    parent = jnp.where(used & (nearest >= 0), entries[segment, nearest], -1)
    if tables is None:
        return Walk(used, parent, *[jnp.full_like(parent, NO_PAGE)] * 2)

    position = layout.position[segment, index]
    source, slot = (_slot(tables, group, segment, position + i) for i in (-1, 0))
    stays = used & layout.cacheable[segment, index]
    entry, last_slot = jnp.arange(len(used)), jnp.roll(jnp.where(stays, slot, -1), 1)
    continues = used & (index == 0) & (entry > 0) & (source == last_slot) & (source != NO_PAGE)
    parent = jnp.where(continues, entry - 1, parent)
    is_replaced = jnp.roll(stays & (parent >= 0) & (slot == last_slot), -1)
    return Walk(used, parent, source, jnp.where(stays & ~is_replaced, slot, NO_PAGE))


def _slot(tables: PageTables, group: int, row: Array, position: Array) -> Array:
    """The slot for the state after the token at this position."""
    entries = jnp.asarray(tables.entries, jnp.int32).at[row, group, position // PAGE_SIZE]
    return jnp.where(position < 0, NO_PAGE, entries.get(mode="fill", fill_value=NO_PAGE))
