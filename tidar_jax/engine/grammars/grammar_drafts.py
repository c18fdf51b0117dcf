"""The drafts of a row that has a grammar. The host chooses them, since each needs its own mask.

    anchor ── ' "' ── 'age' ── '":' ── ' ' ─┬─ '4'      The grammar forces the first four, and
                                            └─ '3'      the drafter has guessed the others.

The likeliest come first, as in the drafter's own tree. Drafts that break the grammar are dropped.
"""

import functools
import heapq
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.decoding.state import NO_TOKEN
from tidar_jax.engine.grammars import json_guesses
from tidar_jax.engine.grammars.constraint import Constraint
from tidar_jax.engine.planning.acceptance import FORCED, GUESSED

MIN_PROBABILITY = 0.02
CONTEXT_TOKENS, RECENT_TOKENS = 4096, 128
MOST_SECONDS = 0.05
"""Of the processor, for choosing a step's drafts, and again for their masks."""


class Drafted(NamedTuple):
    """One row's drafts, as `Draft` has them, with a source for each."""

    tokens: Any
    parents: Any
    probability: Any
    source: Any


class Node(NamedTuple):
    constraint: Constraint
    written: bytes
    """The end of the text, with this token."""
    token: int = NO_TOKEN
    parent: int = 0
    probability: float = 1
    source: int = FORCED
    twin: int | None = 0
    """The token of the drafter's tree that has the same branch, where its anchor is 0."""


class GrammarDrafts:
    def __init__(self, constraint: Constraint, size: int) -> None:
        """With room for `size` drafts, and none as yet."""
        self._tokenizer, self._size = constraint.vocabulary.tokens, size
        self._nodes = [Node(constraint, b"")]
        self._context, self._own = b"", Drafted([], [], [], [])
        self.masks = [constraint.mask()]
        """The anchor's, and those of the drafts that the step will verify."""

    def grow(self, text: list[int], own: Drafted | None) -> "GrammarDrafts":
        """`text` is the row's, and `own` are the drafter's drafts, if it has made any."""
        spell, deadline = self._tokenizer.decode_bytes, time.thread_time() + MOST_SECONDS
        self._context = spell(text[-CONTEXT_TOKENS:])
        self._nodes = [self._nodes[0]._replace(written=spell(text[-RECENT_TOKENS:]))]
        self._own = Drafted(*(x.tolist() for x in own)) if own else self._own
        tips: list[tuple[float, int, Node]] = []
        order = itertools.count()
        for newest in range(self._size):
            for child in self._children(newest):
                heapq.heappush(tips, (-child.probability, next(order), child))
            if time.thread_time() > deadline or not self._add_likeliest(tips):
                break
        return self

    def _add_likeliest(self, tips: list[tuple[float, int, Node]]) -> bool:
        while tips and (node := heapq.heappop(tips)[2]).probability >= MIN_PROBABILITY:
            if following := node.constraint.after(node.token):
                self._nodes.append(node._replace(constraint=following))
                return True
        return False

    @functools.cached_property
    def drafted(self) -> Drafted:
        """Padded to its size."""
        lines = [(n.token, n.parent, n.probability, n.source) for n in self._nodes[1:]]
        lines += [(NO_TOKEN, 0, 0.0, FORCED)] * (self._size - len(lines))
        columns = zip(*lines, strict=True) if lines else ([],) * 4
        return Drafted(*map(np.array, columns, ("i4", "i4", "f4", "i4")))

    def draft_masks(self, count: int) -> list[np.ndarray]:
        """Of the first `count` drafts. They stop short of one whose mask fails, so that only a
        step's anchor can end a reply that way, as in AR."""
        masks, deadline = [], time.thread_time() + MOST_SECONDS
        for node in self._nodes[1 : 1 + count]:
            if time.thread_time() > deadline or (mask := node.constraint.mask()) is None:
                break
            masks.append(mask)
        return masks

    def _children(self, index: int) -> Iterator[Node]:
        node, own = self._nodes[index], self._own
        twins = {
            token: at
            for at, token in enumerate(own.tokens)
            if own.parents[at] == node.twin and token != NO_TOKEN
        }
        if forced := node.constraint.forced_tokens():
            guesses = {forced[0]: (1.0, FORCED)}
        else:
            before = own.probability[node.twin - 1] if node.twin else 1
            guesses = {t: (own.probability[at] / before, own.source[at]) for t, at in twins.items()}
            self._doubt_full_stops(node, guesses)
            text = node.constraint.forced_text()
            for more, probability in json_guesses.continuations(self._context, node.written, text):
                token = self._tokenizer.tokenize_bytes(more)[0]
                guesses[token] = max(guesses.get(token, (0, 0)), (probability, GUESSED))
        for token, (probability, source) in guesses.items():
            twin = twins[token] + 1 if token in twins else None
            written = node.written + self._tokenizer.decode_bytes([token])
            yield Node(
                node.constraint, written, token, index, node.probability * probability, source, twin
            )

    def _doubt_full_stops(self, node: Node, guesses: dict[int, tuple[float, int]]) -> None:
        """A quotation in a JSON string mostly ends with its sentence, though its source goes on."""
        [*_, stop] = self._tokenizer.tokenize_bytes(b".")
        if stop in guesses and json_guesses.in_a_string(node.written):
            (probability, source), share = guesses[stop], json_guesses.SENTENCE_ENDS_VALUE
            endings = (self._tokenizer.tokenize_bytes(t)[0] for t in json_guesses.AFTER_A_SENTENCE)
            if (ending := next(filter(node.constraint.after, endings), stop)) != stop:
                guesses |= {
                    stop: (probability * (1 - share), source),
                    ending: (probability * share, GUESSED),
                }
