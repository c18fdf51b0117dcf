"""The suffix index: finds a text's last tokens in a caller's earlier prompts and replies.

The idea is that of Suffix Decoding (arXiv 2411.04975). Here the index only finds passages, and
prompt lookup drafts from them on the device: see `references`.
"""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tidar_jax.decoding.state import NO_TOKEN
from tidar_jax.engine.request import Caller

MAX_TOKENS_PER_CALLER, MAX_TOKENS, MAX_CALLERS = 1 << 17, 1 << 21, 1024
"""A token takes 12 bytes, and the bookkeeping for its text up to about as much again."""
MIN_MATCH, MAX_MATCH = 3, 48
"""The index is keyed by runs of MIN_MATCH tokens. Matches are compared on up to MAX_MATCH."""
MAX_CANDIDATES = 128
"""A search compares only this many of the latest places that have its key."""
BLOCK_LEN = 64
"""A prefix that is stored already is recognised in blocks of this many tokens."""
PASSAGE_STRIDE, PASSAGE_CONTEXT = 120, 15
PASSAGE_LEN = PASSAGE_CONTEXT + 2 * PASSAGE_STRIDE
"""Passages start at fixed places in a text, so a reply that follows one keeps finding the same one.
Each has at least PASSAGE_CONTEXT tokens before the match's end, and PASSAGE_STRIDE after it, unless
the text ends. That is enough for a burst."""
DISTINCT_LEN = 16
"""Matches that continue with the same tokens for this long count as one."""

_POSITION_BITS, _HASH_FACTOR = np.uint64(32), np.uint64(0x9E3779B97F4A7C15)
_GAP = np.full(1, NO_TOKEN, np.int32)


class Passage(NamedTuple):
    key: tuple[int, int]
    """Identifies it within the index: its text's number, and its place in that text."""
    tokens: np.ndarray


@dataclass(eq=False)
class _Text:
    number: int
    length: int
    block_hashes: list[int]

    @property
    def size(self) -> int:
        """What it counts toward the limits. A short text's bookkeeping outweighs its tokens."""
        return max(self.length, BLOCK_LEN)


class SuffixIndex:
    """Each caller's texts are kept apart, and a search reads only its own caller's."""

    def __init__(self) -> None:
        self._by_caller: OrderedDict[Caller, _History] = OrderedDict()
        """The least recently used first."""
        self._numbers = itertools.count()
        self.size = 0
        """The tokens that count toward MAX_TOKENS."""

    def add(self, caller: Caller, tokens: Sequence[int]) -> None:
        history = self._by_caller.setdefault(caller, _History())
        self._by_caller.move_to_end(caller)
        self.size -= history.size
        history.add(np.array(tokens, np.int32), next(self._numbers))
        self.size += history.size
        while self.size > MAX_TOKENS or len(self._by_caller) > MAX_CALLERS:
            self.size -= self._by_caller.popitem(last=False)[1].size

    def search(self, caller: Caller, tokens: Sequence[int], count: int) -> list[Passage]:
        """Up to `count` passages that continue `tokens`: the longest match first, and of equally
        long ones the latest."""
        if len(tokens) < MIN_MATCH or not (history := self._by_caller.get(caller)):
            return []
        self._by_caller.move_to_end(caller)
        return history.search(np.array(tokens[-MAX_MATCH:], np.int32), count)


class _History:
    """One caller's texts."""

    def __init__(self) -> None:
        self.size = 0
        self._by_use: OrderedDict[_Text, None] = OrderedDict()
        """The least recently used first."""
        self._by_block: dict[int, _Text] = {}
        self._texts: list[_Text] = []
        self._tokens = _GAP
        """The texts in the order of `_texts`, with NO_TOKEN before and after each."""
        self._starts = np.zeros(0, np.int64)
        self._entries = np.zeros(0, np.uint64)
        """Sorted. Each is the hash of MIN_MATCH tokens, and below it the position after them."""

    def add(self, tokens: np.ndarray, number: int) -> None:
        """A chat sends all of its earlier turns again, so a known prefix is not stored twice."""
        block_hashes, known = _block_hashes(tokens), 0
        for count, block_hash in enumerate(block_hashes, 1):
            if text := self._by_block.get(block_hash):
                self._by_use.move_to_end(text)
                known = count
        if known == len(block_hashes):
            return
        start = max(known * BLOCK_LEN - MAX_MATCH, len(tokens) - MAX_TOKENS_PER_CALLER // 2, 0)
        tokens = tokens[start:]
        text = _Text(number, len(tokens), block_hashes[max(known, start // BLOCK_LEN) :])
        if self.size + text.size > MAX_TOKENS_PER_CALLER:
            # Evicting sorts the entries again, so it frees enough for many more texts.
            self._evict_down_to(MAX_TOKENS_PER_CALLER * 3 // 4 - text.size)

        offset, self.size = len(self._tokens), self.size + text.size
        self._by_use[text] = None
        self._by_block |= dict.fromkeys(text.block_hashes, text)
        self._texts.append(text)
        self._starts = np.append(self._starts, offset)
        self._tokens = np.concatenate([self._tokens, tokens, _GAP])
        new = _sorted_entries(tokens, offset)
        self._entries = np.insert(self._entries, self._entries.searchsorted(new), new)

    def search(self, suffix: np.ndarray, count: int) -> list[Passage]:
        [key] = _keys(suffix[-MIN_MATCH:])
        first, last = self._entries.searchsorted([key, key | np.uint64(2**32 - 1)])
        if first == last:
            return []
        ends = (self._entries[max(first, last - MAX_CANDIDATES) : last] - key).astype(int)[::-1]
        before = self._tokens.take(ends[:, None] - np.arange(1, len(suffix) + 1), mode="clip")
        matched = np.logical_and.accumulate(before == suffix[::-1], axis=1).sum(1)
        best = np.argsort(-matched, kind="stable")
        by_continuation: dict[bytes, int] = {}
        for end in ends[best[matched[best] >= MIN_MATCH]].tolist():  # hashes can collide
            by_continuation.setdefault(self._tokens[end : end + DISTINCT_LEN].tobytes(), end)
            if len(by_continuation) == count:
                break
        return [self._passage_around(end) for end in by_continuation.values()]

    def _passage_around(self, position: int) -> Passage:
        index = int(self._starts.searchsorted(position, "right")) - 1
        text, start = self._texts[index], int(self._starts[index])
        self._by_use.move_to_end(text)
        place = (position - start) // PASSAGE_STRIDE
        first = place * PASSAGE_STRIDE - PASSAGE_CONTEXT
        tokens = self._tokens[start : start + text.length][max(first, 0) : first + PASSAGE_LEN]
        return Passage((text.number, place), tokens.copy())  # a view would keep all texts alive

    def _evict_down_to(self, size: int) -> None:
        while self._by_use and self.size > size:
            self.size -= self._by_use.popitem(last=False)[0].size
        pairs = zip(self._texts, self._starts.tolist(), strict=True)
        kept = {t: self._tokens[at : at + t.length + 1] for t, at in pairs if t in self._by_use}
        self._texts = list(kept)
        self._by_block = {block_hash: text for text in kept for block_hash in text.block_hashes}
        self._starts = np.cumsum([1, *map(len, kept.values())])[:-1]
        self._tokens = np.concatenate([_GAP, *kept.values()])
        self._entries = _sorted_entries(self._tokens, 0)


def _block_hashes(tokens: np.ndarray) -> list[int]:
    """A hash of the text up to the end of each block. A collision could only cost some drafts."""
    blocks = (tokens[at : at + BLOCK_LEN].tobytes() for at in range(0, len(tokens), BLOCK_LEN))
    return list(itertools.accumulate(blocks, lambda *pair: hash(pair), initial=0))[1:]


def _keys(tokens: np.ndarray) -> np.ndarray:
    """A hash of each run of MIN_MATCH tokens, in the upper half of 64 bits."""
    hashes = np.zeros(max(len(tokens) - MIN_MATCH + 1, 0), np.uint64)
    for at in range(MIN_MATCH):
        hashes = (hashes + tokens[at : at + len(hashes)].astype(np.uint64)) * _HASH_FACTOR
    return hashes >> _POSITION_BITS << _POSITION_BITS


def _sorted_entries(tokens: np.ndarray, offset: int) -> np.ndarray:
    """An entry for each run that a token follows."""
    positions = np.flatnonzero(tokens[MIN_MATCH:] != NO_TOKEN)
    return np.sort(_keys(tokens)[positions] | (positions + offset + MIN_MATCH).astype(np.uint64))
