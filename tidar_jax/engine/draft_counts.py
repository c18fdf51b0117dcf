"""What drafting gained a reply: its drafts by source, and which of its text they supplied."""

import difflib
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tidar_jax.decoding import state

SOURCE_NAMES = {
    state.DRAFTER: "drafter",
    state.LOOKUP: "prompt_lookup",
    state.SUFFIX_INDEX: "suffix_index",
    state.FORCED: "grammar",
    state.GUESSED: "grammar",
    state.PREDICTION: "prediction",
}


def by_source(counts: Mapping[str, int] | None = None) -> dict[str, int]:
    """Has a count for every source, so that a reader need not handle a missing one."""
    return {name: (counts or {}).get(name, 0) for name in SOURCE_NAMES.values()}


def total_by_source(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return by_source(sum(map(Counter, counts), Counter[str]()))


@dataclass(frozen=True)
class StepDrafts:
    """The drafts that one step verified for one reply."""

    branch: list[int] = field(default_factory=list)
    """The accepted drafts, followed by the likeliest rejected ones that continued them."""
    drafted: list[str] = field(default_factory=list)
    """The source of each verified draft."""
    accepted: list[str] = field(default_factory=list)
    """The source of each accepted draft."""
    start: int = 0
    """The length of the reply before the step."""

    @classmethod
    def of(
        cls,
        tokens: list[int],
        sources: list[int],
        accepted: list[int],
        rejected: list[int],
        start: int,
    ) -> "StepDrafts":
        """`accepted` and `rejected` are indices into the step's drafts, from `accepted_branch`."""
        names = {
            at: SOURCE_NAMES[sources[at]] for at, t in enumerate(tokens) if t != state.NO_TOKEN
        }
        branch = [tokens[at] for at in accepted + rejected if at in names]
        return cls(branch, list(names.values()), [names[at] for at in accepted], start)


def accepted_branch(parents: list[int], last: int) -> tuple[list[int], list[int]]:
    """The indices of the accepted drafts, and of the likeliest drafts that continued them.

    `parents` and `last` count the anchor as token 0, so draft i is token i + 1.
    """
    accepted, rejected, token = list[int](), list[int](), last
    while token:
        accepted.insert(0, token - 1)
        token = parents[token - 1]
    while last in parents:
        rejected.append(parents.index(last))
        last = rejected[-1] + 1
    return accepted, rejected


class Span(NamedTuple):
    """`text[start:end]` came from accepted drafts of this source."""

    start: int
    end: int
    source: str


class TextSources:
    """Remembers the source of each decoded character until it is emitted.

    A chunk's text lags behind its tokens, and leaves out markers and tool calls. So it is looked
    for in the text that was decoded. A character of several tokens has the source of the last.
    """

    def __init__(self) -> None:
        self._text, self._sources = "", list[str | None]()

    def add(self, pieces: Sequence[str], sources: Sequence[str]) -> None:
        """`pieces` has the text of each token. The first few tokens have these `sources`."""
        for piece, source in zip(
            pieces, itertools.chain(sources, itertools.repeat(None)), strict=False
        ):
            self._text += piece
            self._sources += [source] * len(piece)

    def take(self, text: str) -> list[Span]:
        """Returns the spans of the next emitted text, and forgets all up to its end."""
        if (start := self._text.find(text)) >= 0:
            blocks = [(start, 0, len(text))]
        else:
            matcher = difflib.SequenceMatcher(None, self._text, text)
            blocks = [(a, b, size) for a, b, size in matcher.get_matching_blocks() if size]
        sources, end = list[str | None]([None] * len(text)), 0
        for decoded, emitted, size in blocks:
            end = decoded + size
            sources[emitted : emitted + size] = self._sources[decoded:end]
        self._text, self._sources = self._text[end:], self._sources[end:]

        spans, end = [], 0
        for source, run in itertools.groupby(sources):
            start, end = end, end + len(list(run))
            spans += [Span(start, end, source)] if source else []
        return spans

    def clear(self) -> None:
        self._text, self._sources = "", []
