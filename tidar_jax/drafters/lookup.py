"""The drafter of a model that has no trained one: it has no weights, and uses prompt lookup."""

from dataclasses import dataclass
from typing import ClassVar

from tidar_jax.model.drafter import Drafter


@dataclass(frozen=True)
class LookupOnly(Drafter):
    kind: ClassVar[str] = "lookup"
    is_learned: ClassVar[bool] = False

    @property
    def masks_share_pass(self) -> bool:
        """It has no masks, so every layout is possible."""
        return True


PROMPT_LOOKUP_ONLY = LookupOnly(draft_len=1, lookup_match=1)
