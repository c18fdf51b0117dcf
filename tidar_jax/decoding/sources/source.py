"""What a source of drafts provides. Chains, trees and the verifier know no source by name."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from jaxtyping import Array

from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.state import DecodeState, Rows
from tidar_jax.model.params import Params


class Recent(NamedTuple):
    """The end of each row's text, up to its anchor, with room after it for the drafts."""

    text: Array
    length: Array


class Drafting(NamedTuple):
    """The rows that want drafts."""

    chosen: Any
    rows: Rows
    recent: Recent
    plan: Plan


class Drawn(NamedTuple):
    """Drafts for a chain, each `[batch, drafts]`."""

    tokens: Any
    probability: Any
    """That each is accepted, if those before it are."""
    offered: Any
    """False where the source leaves a draft to the others."""
    states: Any = None
    """What each was sampled from, for rejection. A source that is certain has none."""


@runtime_checkable
class Source(Protocol):
    certain: bool
    """Its drafts are not sampled from a distribution."""
    depths: int
    """It can guess this far past the anchor, or as far as asked if 0."""

    def chain(self, size: int) -> Drawn | None:
        """A whole chain by itself, or None if each draft needs the one before it."""

    def draw(self, recent: Recent, depth: Array) -> Drawn:
        """A chain's next draft. `recent` ends with the drafts so far."""

    def tips(self, beam: int) -> Any:
        """What it remembers of each tip of a tree, at the anchor."""

    def children(self, tips: Any, previous: Array, depth: Array) -> tuple[Array, Array]:
        """`[batch, beam, children]`: its guesses after each tip's token, and their chances."""

    def follow(self, tips: Any, kept: Array, tokens: Array) -> Any:
        """The new tips: the `kept` ones of the old, each with one more token."""

    def run_on(self, tips: Any, size: int) -> tuple[Array, Array] | None:
        """`[batch, beam, size]`: a chain from each of the last tips, with its chances, if any."""


Prepare = Callable[[Params, DecodeState, Drafting], tuple[DecodeState, Source]]
"""Each source's `prepare`, which runs any pass that it needs."""
