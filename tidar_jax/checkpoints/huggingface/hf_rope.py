"""Translates the rotary settings of a `config.json`, in both directions."""

import math
from typing import Any

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from tidar_jax.errors import UsageError, validated
from tidar_jax.model.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRope,
    Proportional,
    Rope,
    RopeScaling,
    Yarn,
    yarn_magnitude,
)

READ_ELSEWHERE = ("partial_rotary_factor", "llama_4_scaling_beta")
UNSUPPORTED_KEYS = ("mrope_section", "short_mscale", "long_mscale", "alpha")
"""Keys that change the scaling in other model families, and are refused. Any other unknown key is
ignored, as in transformers."""


class Parameters(BaseModel, allow_inf_nan=False):
    rope_type: str
    rope_theta: PositiveFloat
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: NonNegativeFloat | None = None
    beta_slow: NonNegativeFloat | None = None
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    short_factor: tuple[PositiveFloat, ...] | None = None
    long_factor: tuple[PositiveFloat, ...] | None = None

    def require(self, *keys: str) -> list[Any]:
        for key in keys:
            if getattr(self, key) is None:
                raise UsageError(f"rope_type {self.rope_type} needs {key}")
        return [getattr(self, key) for key in keys]


def model_keys(given: dict[str, Any]) -> dict[str, Any]:
    """Returns those of the rope settings that apply to the whole model."""
    if given.get("rope_type") == "proportional":  # it has its own use for partial_rotary_factor
        return {}
    return {key: given[key] for key in READ_ELSEWHERE if key in given}


def read(given: dict[str, Any], context_len: int, rotary_width: int) -> Rope:
    """Parses `rope_scaling` or `rope_parameters`. `given` must include `rope_theta`."""
    given = {key: value for key, value in given.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    for key in UNSUPPORTED_KEYS:
        if key in given and kind not in ("default", "llama3"):
            raise UsageError(f"the rope setting {key} = {given[key]} is not implemented")
    defaults = {"rope_type": kind, "original_max_position_embeddings": context_len}
    params = validated(Parameters, defaults | given, "rope: ")
    return Rope(params.rope_theta, _scaling(params, context_len, rotary_width // 2))


def _scaling(params: Parameters, context_len: int, pairs: int) -> RopeScaling | None:
    kind, original = params.rope_type, params.original_max_position_embeddings
    factor = params.factor or context_len / original
    if kind == "default":
        return None
    if kind == "linear":
        return LinearScaling(*params.require("factor"))
    if kind == "proportional":
        return Proportional(params.partial_rotary_factor, params.factor or 1.0)
    if kind == "llama3":
        factor, low, high = params.require("factor", "low_freq_factor", "high_freq_factor")
        return Llama3Scaling(factor, low, high, original)
    if kind in ("longrope", "su") or (
        kind == "yarn" and params.long_factor
    ):  # as Phi-3 once named it
        short, long = params.require("short_factor", "long_factor")
        if not len(short) == len(long) == pairs:
            raise UsageError(f"short_factor and long_factor must each have {pairs} numbers")
        default = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
        return LongRope(short, long, original, params.attention_factor or default)
    if kind == "yarn":
        default = yarn_magnitude(factor)
        if params.mscale and params.mscale_all_dim:
            default = yarn_magnitude(factor, params.mscale) / yarn_magnitude(
                factor, params.mscale_all_dim
            )
        betas = (params.beta_fast or 32.0, params.beta_slow or 1.0)
        return Yarn(factor, original, params.attention_factor or default, *betas, params.truncate)
    raise UsageError(f"rope_type = {kind} is not implemented")


def to_config(scaling: RopeScaling | None) -> dict[str, Any]:
    """Returns the `config.json` keys for a scaling. It is the inverse of `_scaling`."""
    keys = {
        "kind": "rope_type",
        "original_context_len": "original_max_position_embeddings",
        "magnitude": "attention_factor",
        "fraction": "partial_rotary_factor",
        "short_divisors": "short_factor",
        "long_divisors": "long_factor",
    }
    fields = vars(scaling) if scaling else {"kind": "default"}
    return {keys.get(name, name): value for name, value in fields.items()}
