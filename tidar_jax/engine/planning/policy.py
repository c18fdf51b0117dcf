"""A request's policy: its plan, and how much of that plan the planner may change."""

from typing import NamedTuple

from tidar_jax.decoding.settings import AR, Plan


class Policy(NamedTuple):
    plan: Plan = AR
    masks: int = 0
    """The mask tokens that follow each real token in the pass that verifies."""
    must_draft_up_to: float = 0
    """While at most this many rows are running, the request drafts even if AR would be faster."""
    fixed: bool = False
    """Whether every step verifies all of the plan's drafts."""

    min_drafts: int = 1
    """The drafts that a step must verify when the request must draft."""

    @property
    def flexible(self) -> bool:
        """Whether the planner chooses how many drafts each step verifies."""
        return self.plan.draft_len > 1 and not self.fixed
