"""The drafts of a row that has a grammar. The host chooses them, since each needs a token mask.

    anchor ── ' "' ── 'age' ── '":' ── ' ' ─┬─ '4'      The grammar forces the first four, and
                                            └─ '3'      the drafter has guessed the others.

The likeliest come first, as in the drafter's tree. Drafts that violate the grammar are dropped.
"""

import functools
import heapq
import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.decoding.state import FORCED, GUESSED, NO_TOKEN
from tidar_jax.engine.grammars import json_guesses
from tidar_jax.engine.grammars.constraint import Constraint

MIN_PROBABILITY = 0.02
CONTEXT_TOKENS, RECENT_TOKENS = 4096, 128
MAX_SECONDS = 0.05
"""The CPU seconds allowed for choosing a step's drafts, and again for their token masks."""


class Drafted(NamedTuple):
    """One row's drafts, as `Draft` has them, with a source for each."""

    tokens: Any
    parents: Any
    probability: Any
    source: Any


class Node(NamedTuple):
    constraint: Constraint
    written: bytes
    """The end of the text, including this token."""
    token: int = NO_TOKEN
    parent: int = 0
    probability: float = 1
    source: int = FORCED
    drafter_node: int | None = 0
    """The node with the same path in the drafter's tree, if there is one. The anchor is node 0."""


class GrammarDrafts:
    def __init__(self, constraint: Constraint, size: int) -> None:
        """Starts with no drafts. `grow` adds up to `size`."""
        self._tokenizer, self._size = constraint.vocabulary.tokens, size
        self._nodes = [Node(constraint, b"")]
        self._context, self._proposed = b"", Drafted([], [], [], [])
        self.masks = [constraint.mask()]
        """The token masks of the anchor, and of the drafts that the step will verify."""

    def grow(self, text: list[int], proposed: Drafted | None) -> "GrammarDrafts":
        """Builds the tree after a row's tokens, using the drafter's proposals if it has any."""
        to_bytes, deadline = self._tokenizer.decode_bytes, time.thread_time() + MAX_SECONDS
        self._context = to_bytes(text[-CONTEXT_TOKENS:])
        self._nodes = [self._nodes[0]._replace(written=to_bytes(text[-RECENT_TOKENS:]))]
        self._proposed = Drafted(*(x.tolist() for x in proposed)) if proposed else self._proposed
        frontier: list[tuple[float, int, Node]] = []
        order = itertools.count()
        for newest in range(self._size):
            for child in self._children(newest):
                heapq.heappush(frontier, (-child.probability, next(order), child))
            if time.thread_time() > deadline or not self._add_likeliest(frontier):
                break
        return self

    def _add_likeliest(self, frontier: list[tuple[float, int, Node]]) -> bool:
        while frontier and (node := heapq.heappop(frontier)[2]).probability >= MIN_PROBABILITY:
            if following := node.constraint.after(node.token):
                self._nodes.append(node._replace(constraint=following))
                return True
        return False

    @functools.cached_property
    def drafted(self) -> Drafted:
        """The drafts, padded to `size`."""
        lines = [(n.token, n.parent, n.probability, n.source) for n in self._nodes[1:]]
        lines += [(NO_TOKEN, 0, 0.0, FORCED)] * (self._size - len(lines))
        columns = zip(*lines, strict=True) if lines else ([],) * 4
        return Drafted(*map(np.array, columns, ("i4", "i4", "f4", "i4")))

    def draft_masks(self, count: int) -> list[np.ndarray]:
        """The token masks of the first `count` drafts, up to the first that fails. So only the
        anchor's mask can make a reply fail, as in AR."""
        masks, deadline = [], time.thread_time() + MAX_SECONDS
        for node in self._nodes[1 : 1 + count]:
            if time.thread_time() > deadline or (mask := node.constraint.mask()) is None:
                break
            masks.append(mask)
        return masks

    def _children(self, index: int) -> Iterator[Node]:
        node, proposed = self._nodes[index], self._proposed
        drafter_children = {
            token: at
            for at, token in enumerate(proposed.tokens)
            if proposed.parents[at] == node.drafter_node and token != NO_TOKEN
        }
        if forced := node.constraint.forced_tokens():
            guesses = {forced[0]: (1.0, FORCED)}
        else:
            before = proposed.probability[node.drafter_node - 1] if node.drafter_node else 1
            guesses = {
                t: (proposed.probability[at] / before, proposed.source[at])
                for t, at in drafter_children.items()
            }
            self._discount_full_stops(node, guesses)
            text = node.constraint.forced_text()
            for more, probability in json_guesses.continuations(self._context, node.written, text):
                token = self._tokenizer.tokenize_bytes(more)[0]
                guesses[token] = max(guesses.get(token, (0, 0)), (probability, GUESSED))
        for token, (probability, source) in guesses.items():
            drafter_node = drafter_children[token] + 1 if token in drafter_children else None
            written = node.written + self._tokenizer.decode_bytes([token])
            yield Node(
                node.constraint,
                written,
                token,
                index,
                node.probability * probability,
                source,
                drafter_node,
            )

    def _discount_full_stops(self, node: Node, guesses: dict[int, tuple[float, int]]) -> None:
        """A quotation in a JSON string mostly ends with its sentence, unlike its source."""
        [*_, stop] = self._tokenizer.tokenize_bytes(b".")
        if stop in guesses and json_guesses.in_a_string(node.written):
            (probability, source), share = guesses[stop], json_guesses.SENTENCE_ENDS_VALUE
            endings = (self._tokenizer.tokenize_bytes(t)[0] for t in json_guesses.AFTER_A_SENTENCE)
            if (ending := next(filter(node.constraint.after, endings), stop)) != stop:
                guesses |= {
                    stop: (probability * (1 - share), source),
                    ending: (probability * share, GUESSED),
                }
