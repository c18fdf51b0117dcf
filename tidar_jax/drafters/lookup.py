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


@dataclass(frozen=True, kw_only=True)
class StateReader(LookupOnly):
    """Stands in for a model's drafter, to ask each pass for the outputs of these layers."""

    layers: tuple[int, ...]

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self.layers


PROMPT_LOOKUP_ONLY = LookupOnly(draft_len=1, lookup_match=1)
