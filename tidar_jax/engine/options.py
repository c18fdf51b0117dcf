"""The options of `decode`. The command line's flags are made from the same class."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from tidar_jax.errors import Section

MAX_DRAFT_LEN = 32


class DecodeOptions(Section):
    mode: Literal["tidar", "ar"] | None = Field(
        default=None, description="tidar or ar; by default tidar if the model can draft"
    )
    max_new_tokens: int = Field(default=256, ge=1, description="the longest reply")
    temperature: float = Field(default=0, ge=0, description="0 is greedy")
    top_k: int | None = Field(default=None, ge=0, description="sample from the k likeliest tokens")
    top_p: float | None = Field(
        default=None, gt=0, le=1, description="then from the likeliest that make up this mass"
    )
    seed: list[int] | int | None = Field(
        default=None, description="prompt i gets seed + i; fresh if unset"
    )
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        default=[], description="a string that ends the reply"
    )
    draft_len: int | None = Field(
        default=None, ge=1, le=MAX_DRAFT_LEN, description="K, the anchor included"
    )
    layout: Literal["quadratic"] | None = Field(
        default=None, description="how a step spends its tokens"
    )
    verify: Literal["coupled"] = Field(
        default="coupled", description="the rule that accepts drafts"
    )

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [] if stop is None else [stop] if isinstance(stop, str) else stop
