"""Keeps each request's reference: the passages that prompt lookup searches beside its own text.

    reference                                   the row's text
    passage . passage . passage . . . . . . .   prompt, reply so far       `.` is NO_TOKEN

The passages come from the suffix index, and are renewed between steps or bursts. They only supply
drafts, so they change the number of steps and never the text.
"""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from tidar_jax.decoding.state import NO_TOKEN
from tidar_jax.engine.request import Request
from tidar_jax.engine.suffix_index import PASSAGE_LEN, Passage, SuffixIndex
from tidar_jax.model.drafter import Drafter

PASSAGES = 4
REFERENCE_LEN = PASSAGES * (PASSAGE_LEN + 1)
TOKENS_PER_SEARCH, SEARCHES_PER_STEP = 4, 8
"""A reply grows by this many tokens between searches, and a large batch takes turns to search."""


@dataclass
class _Reference:
    passages: list[Passage] = field(default_factory=list)
    """The latest search's come first."""
    next_search: int = 0
    """The length of the reply at which the index is searched again."""


class References:
    def __init__(self, drafter: Drafter) -> None:
        self.index, self._drafter = SuffixIndex(), drafter
        self._by_request: dict[Request, _Reference] = {}

    def uses_index(self, request: Request) -> bool:
        """Whether a request reads the index, and adds its text to it.

        A text that depends on its drafts must not come to depend on earlier requests. An AR reply
        is left out so that drafting, when it is compared with AR, cannot copy AR's reply.
        """
        plan, options = request.policy.plan, request.options
        looks_up = plan.draft_len > 1 and not plan.diffusion and self._drafter.lookup_match > 0
        return looks_up and options.reuse_cache and not options.drafts_decide_text

    def admit(self, request: Request) -> None:
        """A row starts with an empty reference, also after a preemption."""
        if self.uses_index(request):
            self._by_request[request] = _Reference()

    def finish(self, request: Request) -> None:
        """Adds the request's text to the index, even if its reply was cut short."""
        if self._by_request.pop(request, None) and (reply := request.reply.token_ids):
            self.index.add(request.caller, request.prompt.tolist() + reply)

    def clear(self) -> None:
        self.index, self._by_request = SuffixIndex(), {}

    def renew(self, requests: Iterable[Request]) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the index and the new reference of each row whose reference has changed."""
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
                yield row.index, _joined(reference.passages)


def no_references(rows: int) -> np.ndarray:
    return np.full((rows, REFERENCE_LEN), NO_TOKEN, np.int32)


def _joined(passages: list[Passage]) -> np.ndarray:
    """The best passage goes last, because prompt lookup prefers the latest of equal matches."""
    tokens = np.full((PASSAGES, PASSAGE_LEN + 1), NO_TOKEN, np.int32)
    for place, passage in zip(tokens[::-1], passages, strict=False):
        place[: len(passage.tokens)] = passage.tokens
    return tokens.ravel()
