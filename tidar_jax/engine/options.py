"""The options of `decode`. The command line's flags are made from the same class."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from tidar_jax.decoding.logprobs import MAX_TOP
from tidar_jax.decoding.settings import DEFAULT_ENTROPY_BOUND, LayoutName
from tidar_jax.errors import Section, validated

MAX_DRAFT_LEN = 32
MAX_STOPS, MAX_STOP_LEN = 64, 1024
DIFFUSION_OPTIONS = ("entropy_bound", "block_len", "max_passes")
CachePolicy = Literal["bucketed", "exact", "full"]
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LEN)]


class DecodeOptions(Section):
    mode: Literal["tidar", "ar", "diffusion"] | None = Field(
        default=None, description="tidar, ar or diffusion; by default tidar where drafting pays"
    )
    max_new_tokens: int = Field(default=256, ge=1, description="the longest reply")
    temperature: float = Field(default=0, ge=0, le=1e6, description="0 is greedy")
    top_k: int | None = Field(default=None, ge=0, description="sample from the k likeliest tokens")
    top_p: float | None = Field(
        default=None, gt=0, le=1, description="then from the likeliest that make up this mass"
    )
    seed: list[int] | int | None = Field(
        default=None, description="prompt i gets seed + i; fresh if unset"
    )
    stop: list[StopString] = Field(
        default=[], max_length=MAX_STOPS, description="a string that ends the reply"
    )
    logprobs: int | None = Field(
        default=None,
        ge=0,
        le=MAX_TOP,
        description="report each token's log-probability, and those of this many likeliest",
    )
    guidance_scale: float = Field(
        default=1, ge=-1e3, le=1e3, description="classifier-free guidance; 1 is off"
    )
    negative_prompt: Any = Field(
        default=None, description="what guidance leads away from; by default the last token alone"
    )

    draft_len: int | None = Field(
        default=None, ge=1, le=MAX_DRAFT_LEN, description="K, the anchor included"
    )
    layout: LayoutName | None = Field(
        default=None, description="how a step spends its tokens: quadratic, linear or tree"
    )
    verify: Literal["coupled", "rejection"] = Field(
        default="coupled", description="the rule that accepts drafts: coupled or rejection"
    )
    ar_mix: float = Field(
        default=1, ge=0, le=1, description="below 1, mixes in the masks' logits: another output"
    )

    entropy_bound: float | None = Field(
        default=None, ge=0, description=f"diffusion: nats a pass ({DEFAULT_ENTROPY_BOUND})"
    )
    block_len: int | None = Field(
        default=None, ge=1, le=MAX_DRAFT_LEN, description="diffusion: masks in a block"
    )
    max_passes: int | None = Field(
        default=None, ge=1, description="diffusion: the most passes for a block"
    )

    cache: CachePolicy = Field(
        default="bucketed", description="bucketed, exact or full; all use the pool of pages"
    )
    reuse_cache: bool = Field(
        default=True, description="share the pages of other texts that begin alike"
    )

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [] if stop is None else [stop] if isinstance(stop, str) else stop

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_count(cls, logprobs: Any) -> Any:
        return None if logprobs is False else 0 if logprobs is True else logprobs

    @model_validator(mode="after")
    def _check(self) -> "DecodeOptions":
        if self.mode == "diffusion":
            if self.verify != "coupled" or self.layout:
                raise ValueError("verify and layout are not for mode 'diffusion': it has no drafts")
        else:
            for name in DIFFUSION_OPTIONS:
                if getattr(self, name) is not None:
                    raise ValueError(f"{name} needs mode 'diffusion'")
        if self.ar_mix < 1 and (self.mode in ("ar", "diffusion") or self.draft_len == 1):
            raise ValueError("ar_mix needs mode 'tidar', with a draft_len above 1")
        if self.ar_mix < 1 and self.layout not in (None, "quadratic"):
            raise ValueError("ar_mix needs layout 'quadratic', whose masks are in the same pass")
        return self


class EngineOptions(Section):
    max_rows: int | None = Field(
        default=None, ge=1, le=1024, description="rows that decode at once; a guided request is two"
    )
    cache_tokens: int | None = Field(
        default=None, ge=64, le=1 << 28, description="the pool's size; by default from the memory"
    )
    token_budget: int | None = Field(
        default=None, ge=16, le=8192, description="the most tokens in a step"
    )


def over_defaults(defaults: dict[str, Any], own: dict[str, Any]) -> DecodeOptions:
    """A request's options, with a command's flags for those that it leaves out."""
    if own.get("mode") not in (None, "diffusion"):
        defaults = {key: value for key, value in defaults.items() if key not in DIFFUSION_OPTIONS}
    return validated(DecodeOptions, defaults | own)
