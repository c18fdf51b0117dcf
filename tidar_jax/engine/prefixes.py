"""The caches of recent texts. A conversation's next turn starts from its last, and so does any
prompt that begins as one of them did."""

import threading
from typing import NamedTuple

import jax
import numpy as np

from tidar_jax.decoding.rows import Layers
from tidar_jax.engine import runtime

MOST_TEXTS = 64
SHARE_OF_BUDGET = 1 / 8


class Prefix(NamedTuple):
    tokens: np.ndarray
    layers: Layers
    """One row. It is only ever copied, so it may serve any number of prompts."""
    size: int


class Prefixes:
    def __init__(self) -> None:
        self.kept: list[Prefix] = []
        self.share_of_budget = SHARE_OF_BUDGET
        self._lock = threading.Lock()

    def longest(self, tokens: np.ndarray) -> tuple[int, Layers]:
        """How many of the first tokens a kept cache has, and that cache."""
        matches = [(shared_len(prefix.tokens, tokens), prefix.layers) for prefix in self.kept]
        return max(matches, key=lambda match: match[0], default=(0, None))

    def keep(self, tokens: np.ndarray, layers: Layers) -> None:
        """Drops the texts that this one continues, and the oldest. The newest always stays."""
        new = Prefix(tokens, layers, sum(array.nbytes for array in jax.tree.leaves(layers)))
        with self._lock:
            older = [old for old in self.kept if shared_len(old.tokens, tokens) < len(old.tokens)]
            room = self.share_of_budget * runtime.cache_budget() - new.size
            fitting = int((np.cumsum([old.size for old in older]) <= room).sum())
            self.kept = [new, *older[:fitting]][:MOST_TEXTS]


def shared_len(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    return int(np.append(first[:size] != second[:size], True).argmax())
