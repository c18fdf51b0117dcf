"""Reads a Hugging Face `config.json`, and refuses what the model does not implement."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.checkpoints.families import FAMILIES, MULTIMODAL
from tidar_jax.checkpoints.families.family import FULL, SLIDING
from tidar_jax.checkpoints.huggingface import hf_keys, hf_quantized, hf_rope
from tidar_jax.checkpoints.huggingface.hf_settings import MAX_LAYERS, PartSettings, Raw, Settings
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import BackboneConfig, QueryGrowth
from tidar_jax.model.layer import Attention, Experts, LayerSpec, layer_specs
from tidar_jax.model.rope import LongRope, Proportional, Rope, Yarn

__all__ = ["FULL", "MAX_LAYERS", "SLIDING", "Raw", "Settings"]

EXPORT_VERSION = 1


def read_config(folder: Path) -> BackboneConfig:
    return backbone_of(read_settings(folder), "config.json")


def read_settings(folder: Path) -> Settings:
    raw = files.read_json(folder / "config.json")
    files.check_version(raw.get("tidar_format_version", EXPORT_VERSION), EXPORT_VERSION, folder)
    if "dflash_config" in raw or "markov_rank" in raw:
        kind = "DSpark" if "markov_rank" in raw else "DFlash"
        raise UsageError(f"{folder} is a {kind} drafter; give it as the drafter of its model")
    raw, generation = (
        _text_model(raw),
        files.read_json(folder / "generation_config.json", optional=True),
    )
    if generation.get("eos_token_id") is not None:
        raw["eos_token_id"] = generation["eos_token_id"]
    return settings_of(raw, "config.json")


def settings_of(raw: Raw, where: Any) -> Settings:
    if not isinstance(name := raw.get("model_type"), str) or name not in FAMILIES:
        known = ", ".join([*FAMILIES, *MULTIMODAL])
        raise UsageError(f"model_type {name!r} is not implemented; these are: {known}")
    family = FAMILIES[name]
    _check_architectures(raw, family.architecture)
    if "num_experts" in family.reads and (count := raw.get("num_experts")) is not None:
        if raw.get("num_local_experts") not in (None, count):
            raise UsageError(f"{where} has different values for num_experts and num_local_experts")
        raw = raw | {"num_local_experts": count}
    raw = raw | {key: raw[own] for own, key in family.aliases.items() if raw.get(own) is not None}
    unread = PartSettings.model_fields.keys() - family.reads
    given = {key: value for key, value in ({**family.defaults, **raw}).items() if key not in unread}
    rope = validated(Settings, given, f"{where}: ").rope_for(FULL)
    moved = hf_rope.model_keys(rope)
    settings = validated(Settings, given | moved, f"{where}: ")

    hf_quantized.scheme_of(settings.quantization_config)
    hf_keys.check(raw | moved, name, Settings.model_fields.keys() - unread, where)
    return settings


def backbone_of(settings: Settings, where: Any) -> BackboneConfig:
    try:
        return _backbone(settings)
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _backbone(given: Settings) -> BackboneConfig:
    family, context_len = given.family, given.max_position_embeddings
    head_dim = given.head_dim or given.hidden_size // given.num_attention_heads
    rotated = int(head_dim * (given.partial_rotary_factor or 1) + 1e-9)
    if rotated < 2 or rotated % 2:
        raise UsageError(f"head_dim and partial_rotary_factor give {rotated} rotary dimensions")
    rope, sliding_rope = (
        hf_rope.read(given.rope_for(t), context_len, rotated) for t in (FULL, SLIDING)
    )
    if isinstance(rope.scaling, Proportional) and "proportional" not in family.rope_types:
        raise UsageError(f"rope_type = proportional is not implemented for {given.model_type}")
    _check_theta_is_kept(given, rope.theta)
    if sliding_rope != rope and isinstance(sliding_rope.scaling, LongRope):
        raise UsageError("rope_parameters has longrope for sliding layers alone")
    sliding_override: Rope | None = None if sliding_rope == rope else sliding_rope
    specs = [_layer(given, index, sliding_override) for index in range(given.num_hidden_layers)]
    if isinstance(yarn := rope.scaling, Yarn):  # users add it to a config, and leave the length
        context_len = max(context_len, int(yarn.factor * yarn.original_context_len))

    growth = None
    if "llama_4_scaling_beta" in family.reads:
        period = given.rope_for(FULL).get("original_max_position_embeddings")
        if given.llama_4_scaling_beta is None or not period:
            raise UsageError(
                "rope_parameters needs llama_4_scaling_beta and original_max_position_embeddings"
            )
        growth = QueryGrowth(given.llama_4_scaling_beta, period)
    biased = {
        "attention_bias": ("query", "key", "value", "output"),
        "mlp_bias": ("gate", "up", "down"),
    }
    keys = (key for key in biased if key in family.reads and getattr(given, key))
    ends = [given.eos_token_id] if isinstance(given.eos_token_id, int) else given.eos_token_id
    fields: Raw = {"biases": tuple(name for key in keys for name in biased[key]), **family.always}
    query_scale = math.sqrt(head_dim / (given.query_pre_attn_scalar or head_dim))
    if given.attention_multiplier:  # it replaces the usual scale
        query_scale = given.attention_multiplier * math.sqrt(head_dim)
    embedding_scale = math.sqrt(given.hidden_size) if family.scales_embedding else 1.0
    return BackboneConfig(
        vocab_size=given.vocab_size,
        width=given.hidden_size,
        layers=given.num_hidden_layers,
        heads=given.num_attention_heads,
        kv_heads=given.num_key_value_heads or given.num_attention_heads,
        head_dim=head_dim,
        mlp_width=family.mlp_width(given),
        context_len=context_len,
        rope_theta=rope.theta,
        rope_scaling=rope.scaling,
        unrotated=head_dim - rotated,
        norm_eps=given.rms_norm_eps,
        tied_embeddings=given.tie_word_embeddings,
        end_tokens=tuple(ends or ()),
        embedding_scale=embedding_scale * given.embedding_multiplier,
        query_scale=query_scale,
        residual_scale=given.residual_multiplier,
        logit_scale=1 / given.logits_scaling,
        logit_cap=given.final_logit_softcapping,
        layer_embedding_width=given.hidden_size_per_layer_input,
        query_growth=growth,
        layer_specs=layer_specs(specs),
        family=given.model_type,
        **fields,
    )


def _layer(given: Settings, index: int, sliding_rope: Rope | None) -> LayerSpec:
    mixer, block = given.family.mixer(given, index), given.family.feed_forward(given, index)
    if isinstance(mixer, Attention) and mixer.window:
        mixer = dataclasses.replace(mixer, rope=sliding_rope)
    if isinstance(block, Experts) and not 1 <= block.per_token <= block.count:
        raise UsageError(
            f"num_experts_per_tok is {block.per_token}, and must be at least 1 and at most the "
            f"number of experts, which is {block.count}"
        )
    return LayerSpec(mixer, block)


def _check_theta_is_kept(given: Settings, theta: float) -> None:
    """Raises if `rope_scaling` would discard the trained `rope_theta`.

    Model cards say to add `rope_scaling` for a longer context. In a file that has
    `rope_parameters`, transformers then uses the default `rope_theta`, which ruins the output.
    """
    trained = (given.rope_parameters or {}).get("rope_theta") or theta
    is_default = given.rope_theta == given.family.defaults.get("rope_theta")
    if trained != theta and is_default and "rope_theta" not in (given.rope_scaling or {}):
        raise UsageError(
            f"rope_scaling would replace rope_parameters, and lose its rope_theta of {trained}; "
            "move the keys of rope_scaling into rope_parameters"
        )


def _text_model(raw: Raw) -> Raw:
    """Returns the text model's config from a multimodal config, and any other config unchanged."""
    if str(raw.get("model_type")) not in MULTIMODAL:
        return raw
    architecture, family = MULTIMODAL[raw["model_type"]]
    _check_architectures(raw, architecture)
    if not isinstance(text := raw.get("text_config"), dict):
        raise UsageError("config.json has no text_config")
    shared = ("eos_token_id", "tie_word_embeddings", "quantization_config")
    outer = {key: raw[key] for key in shared if raw.get(key) is not None}
    return (
        {"model_type": family, "tie_word_embeddings": True} | text | outer | {"architectures": []}
    )


def _check_architectures(raw: Raw, wanted: str) -> None:
    if (found := raw.get("architectures")) and found != [wanted]:
        raise UsageError(f"config.json has the architectures {found}, and not {wanted}")
