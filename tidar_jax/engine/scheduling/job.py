"""A request inside the engine, and a step's share of the work. All of it is plain Python."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tidar_jax.decoding.settings import AR, Plan
from tidar_jax.engine.scheduling.memory import RowMemory


class Policy(NamedTuple):
    """How a request drafts, and how much of that is the planner's to decide."""

    plan: Plan = AR
    masks: int = 0
    """For each clean token, in the pass that verifies."""
    must_draft_up_to: float = 0
    """With no more rows than this in the engine, it drafts whether or not that pays."""
    fixed: bool = False
    """A step verifies all of its drafts."""

    @property
    def flexible(self) -> bool:
        return self.plan.draft_len > 1 and not self.fixed


@dataclass(eq=False)
class Text:
    """One row's tokens. A guided request has two, with the same reply."""

    tokens: list[int]
    row: int = -1
    memory: RowMemory = field(default_factory=RowMemory)
    cached: int = 0
    """The tokens that its pages hold, or will by the end of the steps under way."""
    is_long: bool = False
    """It was past LongRoPE's original context when it was given its row."""
    receive_logprobs: Callable[[int, Any], None] | None = None
    """Gets each part of the prompt as it is scored, with its first position."""

    @property
    def unread(self) -> int:
        return len(self.tokens) - 1 - self.cached

    @property
    def readable(self) -> int:
        """The number of unread prompt tokens for which memory is reserved."""
        return min(self.unread, self.memory.reserved - self.cached)


@dataclass(eq=False, repr=False)
class Job:
    texts: list[Text]
    limit: int
    """The longest reply."""
    policy: Policy = field(default_factory=Policy)
    shares_pages: bool = True
    owner: tuple[str, str] = ("", "")
    """Its caller and its cache salt. It shares pages only with jobs that have the same."""
    constraint: Any = None
    """Its place in its grammar, if it has one."""
    awaits_mask: bool = False
    """Another thread is computing its next mask, so it sits out the steps until then."""
    slow_grammar: bool = False
    """Its latest mask took so long that no step waits for the next."""
    on_trial_until: int = 0
    """After a step has failed: no further job is admitted until this one's reply is this long."""
    reply_len: int = 0
    in_flight: int = 0
    """The most tokens that the steps under way can add."""
    prefilled: bool = False
    can_draft: bool = False
    """Its last step kept what drafts are made from."""
    last_step: int = 0
    cached_tokens: int | None = None
    """Of its prompt, those that it found in the pool."""


@dataclass(eq=False)
class Turn:
    """A job's part in a step."""

    job: Job
    count: int = 1
    """Clean tokens in each of its rows: the anchor, and drafts."""
    drafting: bool = False

    @property
    def has_drafts(self) -> bool:
        return self.drafting and self.job.can_draft

    @property
    def masks(self) -> int:
        return self.job.policy.masks * self.drafting

    @property
    def tokens(self) -> int:
        return len(self.job.texts) * self.count * (1 + self.masks)


class PromptChunk(NamedTuple):
    text: Text
    start: int
    size: int


@dataclass
class Step:
    preempted: list[tuple[Job, list[int]]] = field(default_factory=list)
    """Each with the rows that it had."""
    admitted: list[Job] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    chunks: list[PromptChunk] = field(default_factory=list)
    budget: int = 0

    @property
    def spare(self) -> int:
        """Tokens that are left for drafts."""
        used = sum(turn.tokens for turn in self.turns) + sum(chunk.size for chunk in self.chunks)
        return self.budget - used
