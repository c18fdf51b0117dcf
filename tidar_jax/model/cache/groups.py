"""The kinds of state that a layer can keep for a row, and how layers are divided into groups.

The layers of a group keep the same kind of state, and share one page table for each row. Groups
have at most `depth` layers, so any page of a store can serve any of its groups:

    layer    0 1 2 3 4 5        W has a sliding window, and F attends to the whole text
    kind     W W F W W F
    group    0 0 2 1 1 2        three groups, in a store whose pages are two layers deep
    index    0 1 0 0 1 1
"""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tidar_jax.kernels.paged import PAGE_SIZE

MAX_PADDING = 0.1
"""The fraction of a store that may go unused because a kind's last group is not full."""
MIN_STEP_PAGES = 8
"""The pages that a decoding row may need past its committed length. They cover a diffusion block,
a step that is still running and the next step, each of up to 32 tokens."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class FullAttention:
    """The layer attends to every earlier position, so a row keeps all of its pages."""

    def first_page(self, length: int) -> int:
        """The first entry of its table that a row with `length` committed tokens still needs."""
        return 0

    def pages_held(self, pages: int, step_len: int, rows: int = 1) -> int:
        """The most pages that `rows` rows hold, if their texts fill `pages` pages in total and a
        step writes up to `step_len` tokens of each."""
        return pages


@dataclass(frozen=True)
class SlidingWindow:
    """The layer attends to the last `window` positions, so a row frees the pages before them."""

    window: int

    def first_page(self, length: int) -> int:
        return max(length - self.window, 0) // PAGE_SIZE

    def pages_held(self, pages: int, step_len: int, rows: int = 1) -> int:
        step_pages = max(pages_for(step_len), MIN_STEP_PAGES)
        return min(pages, rows * (pages_for(self.window) + step_pages))


@dataclass(frozen=True)
class RecurrentState:
    """The layer keeps arrays of a fixed size for each row: see `recurrent.py`."""

    tail: tuple[int, int]
    """The shape of the convolution's last inputs."""
    matrix: tuple[int, int] | None
    """The shape of the heads' matrices, if it has any."""


PagedKind = FullAttention | SlidingWindow
GroupKind = PagedKind | RecurrentState


class Grouping(NamedTuple):
    depth: int
    """The number of layers that one page holds."""
    groups: tuple[PagedKind, ...]
    places: tuple[tuple[int, int], ...]
    """For each layer: its group, and its index within that group. (0, 0) if it has no pages."""


@functools.cache
def group_layers(kinds: tuple[PagedKind | None, ...]) -> Grouping:
    """Makes the deepest groups that waste little memory, since each group costs a page table."""
    counts = Counter(filter(None, kinds))

    def padding(depth: int) -> int:
        return sum(-count % depth for count in counts.values())

    depths = range(1, max(counts.values()) + 1)
    depth = max(depth for depth in depths if padding(depth) <= MAX_PADDING * counts.total())
    groups: list[PagedKind] = []
    places = dict.fromkeys(range(len(kinds)), (0, 0))
    for kind in counts:
        layers = [layer for layer, other in enumerate(kinds) if other == kind]
        for rank, layer in enumerate(layers):
            places[layer] = (len(groups) + rank // depth, rank % depth)
        groups += [kind] * -(-len(layers) // depth)
    return Grouping(depth, tuple(groups), tuple(places.values()))
