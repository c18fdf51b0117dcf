"""Translates a GGUF file's rope scaling, which is partly metadata and partly tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, NonNegativeFloat, PositiveFloat, PositiveInt

from tidar_jax.checkpoints.huggingface import hf_rope
from tidar_jax.checkpoints.huggingface.hf_config import Raw
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import attention_layers
from tidar_jax.model.rope import Llama3Scaling, LongRope, Proportional, Yarn, yarn_magnitude

TENSORS = DIVISORS, SHORT, LONG = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
Tensors = Mapping[str, np.ndarray]
PREFIX = "rope.scaling."
YARN_KEYS = ("beta_fast", "beta_slow", "truncate")
STILL = 1e30
"""The divisor of a pair that does not turn."""


class _Scaling(BaseModel, allow_inf_nan=False):
    """The keys that follow PREFIX, with llama.cpp's defaults."""

    type: str = "linear"
    factor: NonNegativeFloat = 0.0
    original_context_length: PositiveInt
    attn_factor: PositiveFloat = 1.0
    yarn_log_multiplier: NonNegativeFloat = 0.0


def read(settings: Raw, tensors: Tensors, where: Any) -> Raw:
    """Returns the scaling as a `config.json`'s `rope_scaling`. `settings` is the metadata without
    the architecture prefix."""
    keys = {key.removeprefix(PREFIX): settings[key] for key in settings if key.startswith(PREFIX)}
    fallbacks = {
        "factor": settings.get("rope.scale_linear", 0),
        "original_context_length": settings["context_length"],
    }
    given = validated(_Scaling, fallbacks | keys, f"{where}: {PREFIX}")
    scaling: Raw = {"original_max_position_embeddings": given.original_context_length}
    scaling["llama_4_scaling_beta"] = settings.get("attention.temperature_scale")
    factor = given.factor or 1.0
    if LONG in tensors or given.type == "longrope":
        lists = {"short_factor": SHORT, "long_factor": LONG}
        scaling |= {key: tensors[name].tolist() for key, name in lists.items() if name in tensors}
        return scaling | {"rope_type": "longrope", "attention_factor": given.attn_factor}
    if given.type == "yarn":
        # As in llama.cpp, yarn_attn_factor is not read: converters write two settings to that key.
        default_magnitude = yarn_magnitude(factor) / yarn_magnitude(
            factor, given.yarn_log_multiplier
        )
        scaling |= {key: keys.get(f"yarn_{key}") for key in YARN_KEYS}
        scaling["attention_factor"] = default_magnitude * given.attn_factor
    elif given.attn_factor != 1:
        raise UsageError(
            f"{where} sets attn_factor = {given.attn_factor}, which is not implemented"
        )
    elif given.type == "none" or factor == 1:
        return scaling
    return scaling | {"rope_type": given.type, "factor": factor}


def to_metadata(config: BackboneConfig) -> tuple[Raw, dict[str, np.ndarray]]:
    """Returns the metadata and tensors for a config's scaling. It is the inverse of `read`."""
    scaling, keys, tensors = config.rope_scaling, Raw(), {}
    if growth := config.query_growth:
        keys["original_context_length"] = growth.period
    if isinstance(scaling, Llama3Scaling) or config.rope_divisors:
        tensors[DIVISORS] = divisors_of(config)
    elif isinstance(scaling, Proportional):
        full = (layer for layer in attention_layers(config).values() if not layer.window)
        pairs = next((layer.kv_shape(config)[1] for layer in full), config.head_dim) // 2
        tensors[DIVISORS] = _proportional_divisors(scaling, pairs)
    elif scaling:
        fields = hf_rope.to_config(scaling)
        keys |= {"type": scaling.kind, "factor": fields.get("factor")}
        keys |= {f"yarn_{key}": fields.get(key) for key in YARN_KEYS}
    if isinstance(scaling, Yarn | LongRope):
        default_magnitude = yarn_magnitude(scaling.factor) if isinstance(scaling, Yarn) else 1
        keys["attn_factor"] = scaling.magnitude / default_magnitude
        keys["original_context_length"] = scaling.original_context_len
    if isinstance(scaling, LongRope):
        tensors[SHORT] = np.array(scaling.short_divisors, np.float32)
        tensors[LONG] = np.array(scaling.long_divisors, np.float32)
    settings = {PREFIX + key: value for key, value in keys.items()}
    return settings | {"attention.temperature_scale": growth and growth.rate}, tensors


def proportional(tensors: Tensors, head_dim: int) -> Raw:
    """Returns the `config.json` keys of the proportional RoPE that a file stores as divisors."""
    if (divisors := tensors.get(DIVISORS)) is None:
        raise UsageError(f"has no {DIVISORS}")
    turning = int((divisors < STILL / 10).sum())
    scaling = Proportional(turning / divisors.size, float(divisors.min()))
    if not np.array_equal(divisors, _proportional_divisors(scaling, head_dim // 2)):
        raise UsageError(
            f"has a {DIVISORS} that is not proportional RoPE, which is not implemented"
        )
    return hf_rope.to_config(scaling)


def _proportional_divisors(scaling: Proportional, pairs: int) -> np.ndarray:
    return np.minimum(scaling.divisors(np.ones(pairs), 1.0), STILL).astype(np.float32)


def divisors_of(config: BackboneConfig) -> np.ndarray:
    """Returns the divisor of each frequency, which is how GGUF stores Llama 3's rope scaling."""
    divisors = config.rope.divisors(config.rotary_width) * (config.rope_divisors or 1)
    return divisors.astype(np.float32)


def with_divisors(config: BackboneConfig, divisors: np.ndarray, where: Any) -> BackboneConfig:
    """Adds the divisors to the config. If Llama 3's scaling reproduces them, that is used instead,
    since `config.json` cannot hold raw divisors."""
    if divisors.shape != (config.rotary_width // 2,) or not (divisors > 0).all():
        raise UsageError(f"{where} is damaged: {DIVISORS} is not a factor for each rotated pair")
    if config.rope_scaling:
        raise UsageError(f"{where} has {DIVISORS} beside rope scaling, which is not implemented")
    scaling = Llama3Scaling(float(divisors.max()), 1.0, 4.0, 8192)
    as_llama3 = dataclasses.replace(config, rope_scaling=scaling)
    if np.allclose(divisors_of(as_llama3), divisors, rtol=1e-5):
        return as_llama3
    return dataclasses.replace(config, rope_divisors=tuple(divisors.tolist()))
