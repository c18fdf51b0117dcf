"""The config's `drafter` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator
from pydantic import NonNegativeInt as Count
from pydantic import PositiveInt as Size

from tidar_jax.decoding.sources.prompt_lookup import LONGEST_MATCH
from tidar_jax.errors import Section
from tidar_jax.model.config import MAX_DRAFT_LEN, BackboneConfig
from tidar_jax.model.drafter import DrafterSettings
from tidar_jax.model.layer import active_weights, layers_after_recurrent

AUTO_LAYER_WEIGHTS = 1e7
"""With `layers: auto`, masks run through layers with about this many weights in total. More layers
do not help with the little distillation data that a CPU can generate."""
AUTO_HEAD_WIDTH = 1024


class DrafterSection(Section):
    """The drafter's shape. These defaults are for the joint recipe. The shipped config `drafter`
    has those for the drafter recipe."""

    kind: str | None = None
    """The kind of drafter to train. By default it is `joint` in the joint recipe, and `adapters` in
    the drafter recipe, which also trains `pointer` and `dspark`."""
    draft_len: int = Field(default=4, ge=2, le=MAX_DRAFT_LEN)
    """The K to train for, the anchor included."""
    layers: Size | Literal["auto"] | None = None
    """Masks run through this many of the last layers; `null` is all. `auto` is those with about 10M
    active weights: at least one, and at most a quarter. For `dspark`, the number of its own
    layers. `pointer` runs no layer."""
    adapter_rank: int = Field(default=0, ge=0, le=4096)
    """The rank of the adapters, which act only on mask tokens; 0 means no adapters."""
    head_width: Annotated[int, Field(ge=0, le=1 << 16)] | Literal["auto"] = 0
    """The width of the previous-token head; 0 means no head. `auto` is twice the model's width, up
    to 1,024. For `dspark`, the rank of its Markov head."""
    shortlist_size: Count = 0
    """Masks predict only this many frequent tokens; 0 is all. Drafter recipe only."""
    copy_match: int = Field(default=0, ge=0, le=LONGEST_MATCH)
    """Prompt lookup drafts when this many of the last tokens also occur earlier in the text; 0
    turns it off. Drafter recipe only."""
    start: str | None = None
    """An existing drafter of this shape, whose weights to start from. Drafter recipe only."""

    @field_validator("layers", "head_width", mode="wrap")
    @classmethod
    def _with_one_message(cls, value: Any, validate: Any) -> Any:
        """Reports one error for a bad value. pydantic would report one per member of the union."""
        try:
            return validate(value)
        except ValidationError as error:
            raise ValueError(f"{error.errors()[0]['msg']}, or be auto") from None

    def fitted_to(self, backbone: BackboneConfig) -> DrafterSettings:
        layers, head_width = self.layers or backbone.layers, self.head_width
        if layers == "auto":
            layer_weights = active_weights(backbone, backbone.layers - 1)
            most = min(backbone.layers // 4, layers_after_recurrent(backbone))
            layers = max(min(round(AUTO_LAYER_WEIGHTS / layer_weights), most), 1)
        if head_width == "auto":
            head_width = min(2 * backbone.width, AUTO_HEAD_WIDTH)
        return DrafterSettings(
            self.draft_len,
            layers,
            self.adapter_rank,
            head_width,
            self.shortlist_size,
            self.copy_match,
        )
