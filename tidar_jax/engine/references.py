"""Keeps each request's reference: the texts, other than its own, that the device drafts from.

    passage . passage . passage . . . . . .   window . . .        `.` is NO_TOKEN

The passages come from the suffix index, and prompt lookup searches them beside the row's text. The
window is the next part of the request's prediction. Both are renewed between steps or bursts. They
only supply drafts, so they change the number of steps and never the text.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tidar_jax.decoding.sources.prediction import WINDOW_LEN, WINDOW_TOKENS, packed_window
from tidar_jax.decoding.state import NO_TOKEN
from tidar_jax.engine.prediction import Follower
from tidar_jax.engine.request import Request
from tidar_jax.engine.suffix_index import PASSAGE_LEN, Passage, SuffixIndex
from tidar_jax.model.drafter import Drafter

PASSAGES = 4
REFERENCE_LEN = PASSAGES * (PASSAGE_LEN + 1) + WINDOW_LEN
TOKENS_PER_SEARCH, SEARCHES_PER_STEP = 4, 8
"""A reply grows by this many tokens between searches, and a large batch takes turns to search."""
TOKENS_PER_WINDOW = WINDOW_TOKENS // 3
"""A window is renewed once the reply has used this many of its tokens."""


@dataclass
class _Reference:
    passages: list[Passage] = field(default_factory=list)
    """The latest search's come first."""
    next_search: int = 0
    """The length of the reply at which the index is searched again."""


class _Window(NamedTuple):
    start: int
    jumps: int
    packed: np.ndarray


_NO_WINDOW = _Window(0, -1, np.full(WINDOW_LEN, NO_TOKEN, np.int32))


class References:
    def __init__(self, drafter: Drafter) -> None:
        self.index, self._drafter = SuffixIndex(), drafter
        self._by_request: dict[Request, _Reference] = {}
        self._windows: dict[Request, _Window] = {}

    def uses_index(self, request: Request) -> bool:
        """Whether a request reads the index, and adds its text to it.

        A text that depends on its drafts must not come to depend on earlier requests. An AR reply
        is left out so that drafting, when it is compared with AR, cannot copy AR's reply.
        """
        plan, options = request.policy.plan, request.options
        looks_up = plan.draft_len > 1 and not plan.diffusion and self._drafter.lookup_match > 0
        return looks_up and options.reuse_cache and not options.drafts_decide_text

    def follower_of(self, request: Request) -> Follower | None:
        """The reply's place in its prediction, if it drafts from one."""
        return request.reply.follower if request in self._windows else None

    def admit(self, request: Request) -> None:
        """A row starts with an empty reference, also after a preemption."""
        if self.uses_index(request):
            self._by_request[request] = _Reference()
        plan = request.policy.plan
        has_drafts = plan.draft_len > 1 and not plan.diffusion
        if request.reply.follower and has_drafts and not request.options.drafts_decide_text:
            self._windows[request] = _NO_WINDOW

    def finish(self, request: Request) -> None:
        """Adds the request's text to the index, even if its reply was cut short."""
        self._windows.pop(request, None)
        if self._by_request.pop(request, None) and (reply := request.reply.token_ids):
            self.index.add(request.caller, request.prompt.tolist() + reply)

    def clear(self) -> None:
        self.index, self._by_request, self._windows = SuffixIndex(), {}, {}

    def renew(self, requests: Sequence[Request]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the index and the new reference of each row whose reference has changed."""
        for request in {*self._renew_passages(requests), *self._renew_windows(requests)}:
            passages = self._by_request.get(request, _Reference()).passages
            window = self._windows.get(request, _NO_WINDOW).packed
            yield request.rows[0].index, np.concatenate([_joined(passages), window])

    def _renew_windows(self, requests: Sequence[Request]) -> Iterator[Request]:
        for request in requests:
            if follower := self.follower_of(request):
                old, start = self._windows[request], follower.reply_len
                if follower.jumps != old.jumps or start >= old.start + TOKENS_PER_WINDOW:
                    packed = packed_window(start, follower.evidence, follower.upcoming)
                    self._windows[request] = _Window(start, follower.jumps, packed)
                    yield request

    def _renew_passages(self, requests: Sequence[Request]) -> Iterator[Request]:
        overdue = {
            request: request.reply_len - reference.next_search
            for request in requests
            if (reference := self._by_request.get(request))
            and request.reply_len >= reference.next_search
        }
        for request in heapq.nlargest(SEARCHES_PER_STEP, overdue, key=overdue.__getitem__):
            reference, row = self._by_request[request], request.rows[0]
            reference.next_search = request.reply_len + TOKENS_PER_SEARCH
            found = self.index.search(request.caller, row.tokens, PASSAGES)
            # A reply that has left a passage for a few tokens often returns to it.
            by_key = {passage.key: passage for passage in found + reference.passages}
            if list(by_key)[:PASSAGES] != [passage.key for passage in reference.passages]:
                reference.passages = list(by_key.values())[:PASSAGES]
                yield request


def no_references(rows: int) -> np.ndarray:
    return np.full((rows, REFERENCE_LEN), NO_TOKEN, np.int32)


def _joined(passages: list[Passage]) -> np.ndarray:
    """The best passage goes last, because prompt lookup prefers the latest of equal matches."""
    tokens = np.full((PASSAGES, PASSAGE_LEN + 1), NO_TOKEN, np.int32)
    for place, passage in zip(tokens[::-1], passages, strict=False):
        place[: len(passage.tokens)] = passage.tokens
    return tokens.ravel()
