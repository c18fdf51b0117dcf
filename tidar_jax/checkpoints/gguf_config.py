"""Translates a GGUF file's metadata, and refuses what the model does not implement."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from tidar_jax.checkpoints.hf_config import ARCHITECTURES
from tidar_jax.errors import UsageError, validated
from tidar_jax.model import rope
from tidar_jax.model.config import BackboneConfig, RopeScaling

# Settings that change the forward pass, each with the only values that we implement.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "rope.scaling.type": ("none",),
    "rope.scaling.factor": (0, 1),
    "rope.scale_linear": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "expert_count": (0,),
    "attention.sliding_window": (0,),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "pooling_type": (0,),
}
MOST_LAYERS = 1024


class _Sizes(BaseModel):
    """By our names, the keys that follow the architecture's, with llama.cpp's defaults."""

    width: PositiveInt = Field(alias="embedding_length")
    layers: PositiveInt = Field(alias="block_count", le=MOST_LAYERS)
    heads: PositiveInt = Field(alias="attention.head_count")
    kv_heads: PositiveInt | None = Field(default=None, alias="attention.head_count_kv")
    head_dim: PositiveInt | None = Field(default=None, alias="attention.key_length")
    mlp_width: PositiveInt = Field(alias="feed_forward_length")
    context_len: PositiveInt = Field(alias="context_length")
    rope_theta: PositiveFloat = Field(default=10_000.0, alias="rope.freq_base", allow_inf_nan=False)
    norm_eps: PositiveFloat = Field(alias="attention.layer_norm_rms_epsilon", allow_inf_nan=False)


SAME_AS_HEAD_DIM = ("attention.value_length", "rope.dimension_count")


def read_sizes(metadata: Mapping[str, Any], where: Any) -> dict[str, Any]:
    """The fields of `BackboneConfig` that the metadata gives. The tensors tell the rest."""
    family = metadata.get("general.architecture")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise UsageError(
            f"{where} has the architecture {family!r}, which is not implemented; "
            f"these are: {', '.join(ARCHITECTURES)}"
        )
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    sizes = validated(_Sizes, own, f"{where}: ")
    sizes.kv_heads = sizes.kv_heads or sizes.heads
    sizes.head_dim = sizes.head_dim or sizes.width // sizes.heads
    # The file has it as a float32. Its shortest digits are what the model's config had.
    sizes.norm_eps = float(str(np.float32(sizes.norm_eps)))
    for key, allowed in (IMPLEMENTED | dict.fromkeys(SAME_AS_HEAD_DIM, (sizes.head_dim,))).items():
        if key in own and own[key] not in allowed:
            raise UsageError(f"{where} sets {family}.{key} = {own[key]}, which is not implemented")
    return sizes.model_dump()


def metadata_of(config: BackboneConfig, family: str) -> dict[str, int | float]:
    """The inverse of `read_sizes`."""
    values = {
        str(field.alias): getattr(config, name) for name, field in _Sizes.model_fields.items()
    }
    values |= dict.fromkeys(SAME_AS_HEAD_DIM, config.head_dim) | {"vocab_size": config.vocab_size}
    return {f"{family}.{key}": value for key, value in values.items()}


def rope_divisors(config: BackboneConfig) -> np.ndarray:
    """GGUF keeps Llama 3's rope scaling as a tensor: what each frequency is divided by."""
    plain = dataclasses.replace(config, rope_scaling=None, rope_divisors=())
    return rope.frequencies(plain) / rope.frequencies(config)


def with_rope_divisors(config: BackboneConfig, divisors: np.ndarray) -> BackboneConfig:
    """As Llama 3's own settings if they give this tensor, since only those can be exported."""
    usual = dataclasses.replace(
        config, rope_scaling=RopeScaling(float(divisors.max()), 1.0, 4.0, 8192)
    )
    if np.allclose(rope_divisors(usual), divisors, rtol=1e-5):
        return usual
    return dataclasses.replace(config, rope_divisors=tuple(divisors.tolist()))
