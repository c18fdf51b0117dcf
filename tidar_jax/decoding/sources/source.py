"""The interface of a source of drafts. Chains, trees and the verifier know no source by name."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.state import DRAFTER, LOOKUP, DecodeState, Rows


class Recent(NamedTuple):
    """The end of each row's text up to its anchor, followed by space for the drafts. The row's
    reference, if it has one, comes before it."""

    text: Array
    length: Array

    @property
    def last_token(self) -> Array:
        """The anchor or, once a chain has begun, its latest draft."""
        return self.text[jnp.arange(len(self.text)), self.length - 1]


class DraftRequest(NamedTuple):
    """The rows that need drafts."""

    chosen: Any
    """Their indices in the decode state."""
    rows: Rows
    recent: Recent
    plan: Plan


class Drawn(NamedTuple):
    """Drafts for a chain. Each field is `[batch, drafts]`."""

    tokens: Any
    probability: Any
    """The probability that each draft is accepted, given that the earlier ones are."""
    offered: Any
    """False where this source has no draft, and leaves the position to the other sources."""
    states: Any = None
    """The state that each draft was sampled from, which rejection sampling needs."""
    source: Any = DRAFTER
    """Where the drafts came from. It is broadcast to their shape."""


@runtime_checkable
class Source(Protocol):
    """A chain calls `chain`, or `draw` at each depth. A tree's beam search calls `children` and
    `follow` at each depth, and then `run_on`. Both call `advance` first at each depth."""

    is_deterministic: bool
    """True if its drafts are deterministic, and are not sampled from a distribution."""
    depths: int
    """How many positions past the anchor it can draft, or 0 if there is no limit."""
    depth_cost: float = 0.0
    """The time of one more depth, as a share of an AR step. 0 if that is too small to count."""

    def chain(self, size: int) -> Drawn | None:
        """Returns a whole chain at once, or None if each draft depends on the one before it."""

    def draw(self, tips: Any, recent: Recent, depth: Array) -> Drawn:
        """Returns a chain's next draft. `recent` ends with the drafts so far."""

    def tips(self, beam: int) -> Any:
        """Returns its initial state for each tip of the beam. All the tips start at the anchor."""

    def advance(self, tips: Any, previous: Array, depth: Array) -> Any:
        """Runs any pass that must read the tips' tokens, `[batch, beam]`. A chain has one tip."""
        return tips

    def finish(self, state: DecodeState, tips: Any) -> DecodeState:
        """Returns the decode state with any cache store that those passes took over."""
        return state

    def children(self, tips: Any, previous: Array, depth: Array) -> tuple[Array, Array]:
        """Returns candidates to follow each tip's token, and their probabilities. Both arrays are
        `[batch, beam, children]`."""

    def source_after(self, tips: Any) -> Any:
        """Where each tip's children and its chain come from. It is broadcast to `[batch, beam]`."""
        return LOOKUP if self.is_deterministic else DRAFTER

    def follow(self, tips: Any, kept: Array, tokens: Array) -> Any:
        """Returns the state of the `kept` tips after each has been extended by its token."""

    def run_on(self, tips: Any, size: int) -> tuple[Array, Array] | None:
        """Returns a chain that continues each final tip, and its probabilities, or else None. Both
        arrays are `[batch, beam, size]`."""
