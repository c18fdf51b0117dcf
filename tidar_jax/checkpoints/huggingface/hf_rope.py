"""Translates the rotary settings of a `config.json`, in both directions."""

import math
from typing import Any

from pydantic import BaseModel, NonNegativeFloat, PositiveFloat, PositiveInt

from tidar_jax.errors import UsageError, validated
from tidar_jax.model.rope import (
    LinearScaling,
    Llama3Scaling,
    LongRope,
    Rope,
    RopeScaling,
    Yarn,
    yarn_magnitude,
)

READ_ELSEWHERE = ("partial_rotary_factor", "llama_4_scaling_beta")
OF_OTHER_MODELS = ("mrope_section", "short_mscale", "long_mscale", "alpha")
"""These change how other models' code scales. Any other key is ignored, as in transformers."""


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
    short_factor: tuple[PositiveFloat, ...] | None = None
    long_factor: tuple[PositiveFloat, ...] | None = None

    def needed(self, *keys: str) -> list[Any]:
        for key in keys:
            if getattr(self, key) is None:
                raise UsageError(f"rope_type {self.rope_type} needs {key}")
        return [getattr(self, key) for key in keys]


def read(given: dict[str, Any], context_len: int, rotary_width: int) -> Rope:
    """`given` is `rope_scaling` or `rope_parameters`, with its `rope_theta`."""
    given = {key: value for key, value in given.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    for key in OF_OTHER_MODELS:
        if key in given and kind not in ("default", "llama3"):
            raise UsageError(f"the rope setting {key} = {given[key]} is not implemented")
    defaults = {"rope_type": kind, "original_max_position_embeddings": context_len}
    own = validated(Parameters, defaults | given, "rope: ")
    return Rope(own.rope_theta, _scaling(own, context_len, rotary_width // 2))


def _scaling(own: Parameters, context_len: int, pairs: int) -> RopeScaling | None:
    kind, original = own.rope_type, own.original_max_position_embeddings
    factor = own.factor or context_len / original
    if kind == "default":
        return None
    if kind == "linear":
        return LinearScaling(*own.needed("factor"))
    if kind == "llama3":
        factor, low, high = own.needed("factor", "low_freq_factor", "high_freq_factor")
        return Llama3Scaling(factor, low, high, original)
    if kind in ("longrope", "su") or (kind == "yarn" and own.long_factor):  # as Phi-3 once named it
        short, long = own.needed("short_factor", "long_factor")
        if not len(short) == len(long) == pairs:
            raise UsageError(f"short_factor and long_factor must each have {pairs} numbers")
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(original, 2)))
        return LongRope(short, long, original, own.attention_factor or usual)
    if kind == "yarn":
        usual = yarn_magnitude(factor)
        if own.mscale and own.mscale_all_dim:
            usual = yarn_magnitude(factor, own.mscale) / yarn_magnitude(factor, own.mscale_all_dim)
        betas = (own.beta_fast or 32.0, own.beta_slow or 1.0)
        return Yarn(factor, original, own.attention_factor or usual, *betas, own.truncate)
    raise UsageError(f"rope_type = {kind} is not implemented")


def written(scaling: RopeScaling | None) -> dict[str, Any]:
    """The inverse of `_scaling`."""
    keys = {
        "kind": "rope_type",
        "original_context_len": "original_max_position_embeddings",
        "magnitude": "attention_factor",
        "short_divisors": "short_factor",
        "long_divisors": "long_factor",
    }
    fields = vars(scaling) if scaling else {"kind": "default"}
    return {keys.get(name, name): value for name, value in fields.items()}
