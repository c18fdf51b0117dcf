"""Converts between GGUF metadata and `BackboneConfig`. Reading goes via `config.json` keys."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tidar_jax.checkpoints.families import FAMILIES
from tidar_jax.checkpoints.gguf import gguf_rope, head_order
from tidar_jax.checkpoints.gguf.gguf_architectures import (
    ARCHITECTURES,
    EXPERT_WIDTH,
    KV_HEADS,
    MLP_WIDTH,
    PATTERN,
    SHARED_WIDTH,
    SLIDING_THETA,
    Architecture,
)
from tidar_jax.checkpoints.huggingface import hf_config, hf_export
from tidar_jax.checkpoints.huggingface.hf_config import FULL, MAX_LAYERS, SLIDING, Raw
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Attention, specs_of
from tidar_jax.model.rope import Proportional

# Settings that change the forward pass, each with the only values that we implement. llama.cpp
# computes with no other key for these architectures, so any that we do not read is ignored.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "rope.scaling.type": ("none", "linear", "yarn", "longrope"),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "expert_group_count": (0, 1),
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "pooling_type": (0,),
    "nextn_predict_layers": (0,),
    "prism.hadamard.version": (),
}
FAMILY_SPECIFIC_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": EXPERT_WIDTH,
    "shared_intermediate_size": SHARED_WIDTH,
}
"""Maps family-specific `config.json` keys to GGUF keys. In GGUF, 0 means unset."""
WINDOW, ROTATED = "attention.sliding_window", "rope.dimension_count"
BY_LAYER = ("attention.head_count", KV_HEADS, MLP_WIDTH, EXPERT_WIDTH)
"""Keys that may list a value for each layer, even if all are the same."""
GEMMA_27B_LAYERS = 62
"""GGUF has no key for Gemma 27B's query scale, so llama.cpp detects that model by its depth."""


class _Sizes(BaseModel, allow_inf_nan=False):
    """The model's sizes. Field names are `config.json` keys, and aliases are GGUF keys without the
    architecture prefix."""

    hidden_size: PositiveInt = Field(alias="embedding_length")
    num_hidden_layers: PositiveInt = Field(alias="block_count", le=MAX_LAYERS)
    num_attention_heads: PositiveInt = Field(alias="attention.head_count")
    num_key_value_heads: PositiveInt | None = Field(default=None, alias="attention.head_count_kv")
    head_dim: PositiveInt | None = Field(default=None, alias="attention.key_length")
    intermediate_size: PositiveInt = Field(alias="feed_forward_length")
    max_position_embeddings: PositiveInt = Field(alias="context_length")
    rope_theta: PositiveFloat = Field(default=10_000.0, alias="rope.freq_base")
    rms_norm_eps: PositiveFloat = Field(alias="attention.layer_norm_rms_epsilon")
    sliding_window: NonNegativeInt | None = Field(default=None, alias="attention.sliding_window")
    rotated: PositiveInt | None = Field(default=None, alias="rope.dimension_count", exclude=True)


def read(
    metadata: Mapping[str, Any], rope: gguf_rope.Tensors, where: Any, tensors: Collection[str] = ()
) -> BackboneConfig:
    """Builds the config from the metadata and the names of the tensors. The caller fills in the
    vocabulary size, tied embeddings, biases and end tokens from the tensors and the tokenizer."""
    architecture = metadata.get("general.architecture")
    settings = {
        key.removeprefix(f"{architecture}."): _shortest_decimal(metadata[key]) for key in metadata
    }
    for key in BY_LAYER:
        if isinstance(each := settings.get(key), list) and each and each == each[:1] * len(each):
            settings[key] = each[0]
    name = _family_of(architecture, settings, where)
    specific = validated(ARCHITECTURES.get(str(architecture), Architecture), settings, f"{where}: ")
    settings = {key: v for key, v in (settings | specific.usual()).items() if v is not None}
    sizes = validated(_Sizes, settings, f"{where}: ")
    reads, width_per_head = FAMILIES[name].reads, sizes.hidden_size // sizes.num_attention_heads
    head_dim = sizes.head_dim or width_per_head

    head_widths = (
        "attention.value_length",
        "attention.key_length_swa",
        "attention.value_length_swa",
    )
    allowed = IMPLEMENTED | dict.fromkeys(head_widths, (head_dim,))
    allowed[f"{ROTATED}_swa"] = (sizes.rotated or head_dim,)
    allowed |= {} if "partial_rotary_factor" in reads else {ROTATED: (head_dim,)}
    allowed |= (
        {} if "sliding_window" in reads and "use_sliding_window" not in reads else {WINDOW: (0,)}
    )
    for key in ("attention_multiplier", "num_local_experts"):
        allowed |= {} if key in reads else {FAMILY_SPECIFIC_KEYS[key]: (0,)}
    if architecture == "granite":  # there, false switches the rotary embedding off
        allowed["rope.scaling.finetuned"] = (True,)
    for key, values in allowed.items():
        if key in settings and settings[key] not in values:
            full_key = key if key in metadata else f"{architecture}.{key}"
            raise UsageError(f"{where} sets {full_key} = {settings[key]}, which is not implemented")

    raw = sizes.model_dump() | {"model_type": name, "vocab_size": 1, "head_dim": head_dim}
    raw["sliding_window"] = sizes.sliding_window or None
    raw["rope_scaling"] = gguf_rope.read(settings, rope, where)
    raw["original_max_position_embeddings"] = None  # or a default would replace the file's
    raw["partial_rotary_factor"] = (sizes.rotated or head_dim) / head_dim
    if "query_pre_attn_scalar" in reads:
        raw["query_pre_attn_scalar"] = (
            width_per_head if sizes.num_hidden_layers == GEMMA_27B_LAYERS else head_dim
        )
    if "attention_multiplier" in reads:
        raw["attention_multiplier"] = max(head_dim, 1) ** -0.5
    if "num_local_experts" in reads:
        raw |= {"num_local_experts": 0, "num_experts_per_tok": 0, "norm_topk_prob": True}
    raw |= {
        key: settings[gguf_key]
        for key, gguf_key in FAMILY_SPECIFIC_KEYS.items()
        if key in reads and settings.get(gguf_key)
    }
    if SLIDING_THETA in settings:
        raw["rope_local_base_freq"] = settings[SLIDING_THETA]
    if isinstance(pattern := settings.get(PATTERN), list):
        raw["layer_types"] = [SLIDING if slides else FULL for slides in pattern]
    elif pattern:
        raw["sliding_window_pattern"] = pattern
    try:
        raw |= specific.keys(rope, tensors)
    except UsageError as error:
        raise UsageError(f"{where} {error}") from None
    config = hf_config.backbone_of(hf_config.settings_of(raw, where), where)
    config = head_order.with_order(config, tiled=architecture in head_order.TILED)
    if gguf_rope.DIVISORS not in rope or isinstance(config.rope_scaling, Proportional):
        return config
    return gguf_rope.with_divisors(config, rope[gguf_rope.DIVISORS], where)


def metadata_of(config: BackboneConfig, architecture: str) -> tuple[Raw, dict[str, np.ndarray]]:
    """Returns the metadata and the RoPE tensors for a config. It is the inverse of `read`."""
    windows = [spec.mixer.window for spec in specs_of(config)]
    mixers = [spec.mixer for spec in specs_of(config) if isinstance(spec.mixer, Attention)]
    values = (
        *(config.width, config.layers, config.heads, config.kv_heads, config.head_dim),
        *(config.mlp_width, config.context_len, config.rope_theta, config.norm_eps),
        *(next(filter(None, windows), None), config.rotary_width),
    )
    settings, rope = gguf_rope.to_metadata(config)
    settings |= zip(
        (str(field.alias) for field in _Sizes.model_fields.values()), values, strict=True
    )
    settings |= {"attention.value_length": config.head_dim, "vocab_size": config.vocab_size}
    settings[PATTERN] = [bool(window) for window in windows] if any(windows) else None
    settings[SLIDING_THETA] = next((mixer.rope.theta for mixer in mixers if mixer.rope), None)
    families = [family for family in FAMILIES.values() if architecture in family.gguf]
    reads = {key for family in families for key in family.reads}
    optional = hf_export.multipliers(config) | hf_export.expert_keys(config)
    settings |= {
        gguf_key: optional.get(key) or None
        for key, gguf_key in FAMILY_SPECIFIC_KEYS.items()
        if key in reads
    }
    settings |= ARCHITECTURES.get(architecture, Architecture).metadata_of(config)
    return {
        f"{architecture}.{key}": settings[key] for key in settings if settings[key] is not None
    }, rope


def _family_of(architecture: Any, settings: Raw, where: Any) -> str:
    """Returns the first family of this architecture that supports the features the file uses."""
    if not (names := [name for name in FAMILIES if architecture in FAMILIES[name].gguf]):
        known = dict.fromkeys(name for family in FAMILIES.values() for name in family.gguf)
        raise UsageError(
            f"{where}: the architecture {architecture!r} is not implemented; these are: "
            f"{', '.join(known)}"
        )
    traits = {"sliding_window": WINDOW, "llama_4_scaling_beta": "attention.temperature_scale"}
    if settings.get("expert_count"):
        traits |= {
            k: FAMILY_SPECIFIC_KEYS[k] for k in ("num_local_experts", "shared_intermediate_size")
        }
    needed = {trait for trait, key in traits.items() if settings.get(key)}
    return next((name for name in names if needed <= {*FAMILIES[name].reads}), names[0])


def _shortest_decimal(value: Any) -> Any:
    """Returns the shortest decimal equal to a float32, which recovers the original config value."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
