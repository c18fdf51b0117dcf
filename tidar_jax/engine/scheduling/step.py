"""One step's work. The scheduler fills it, the planner adds drafts, and the runner runs it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tidar_jax.engine.request import Request, Row


class PromptChunk(NamedTuple):
    """The part of a row's prompt that one step prefills."""

    request: Request
    row: Row
    start: int
    size: int


@dataclass
class Step:
    budget: int
    """The most tokens that the step may hold."""
    decoding: dict[Request, int] = field(default_factory=dict)
    """The requests that decode, with the real tokens in each of their rows: the anchor, which is
    the row's last token, and the drafts that follow it."""
    drafting: set[Request] = field(default_factory=set)
    """Those among them that use their drafter in this step."""
    chunks: list[PromptChunk] = field(default_factory=list)
    admitted: list[Request] = field(default_factory=list)
    preempted: dict[Request, list[int]] = field(default_factory=dict)
    """Each with the indices of the rows that it had."""

    @property
    def has_work(self) -> bool:
        return bool(self.decoding or self.chunks)

    @property
    def prompt_tokens(self) -> int:
        return sum(chunk.size for chunk in self.chunks)

    @property
    def spare(self) -> int:
        """The part of the budget that is not used yet."""
        return self.budget - sum(map(self.tokens_of, self.decoding)) - self.prompt_tokens

    def has_drafts(self, request: Request) -> bool:
        """A request that has only just begun to draft may have no drafts until its next step."""
        return request in self.drafting and request.has_draft_states

    def masks_of(self, request: Request) -> int:
        """The mask tokens that follow each of the request's real tokens in this step."""
        return request.policy.masks if request in self.drafting else 0

    def tokens_of(self, request: Request) -> int:
        """All of the request's tokens in this step, real tokens and masks."""
        return len(request.rows) * self.decoding[request] * (1 + self.masks_of(request))
