"""Reads a Hugging Face `config.json`, and refuses what the model does not implement."""

import dataclasses
import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tidar_jax import files
from tidar_jax.checkpoints.families import FAMILIES, MULTIMODAL, Family
from tidar_jax.checkpoints.huggingface import hf_keys, hf_rope
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import BackboneConfig, QueryGrowth
from tidar_jax.model.layer import Attention, Experts, LayerSpec, layer_specs
from tidar_jax.model.rope import LongRope, Rope, Yarn

EXPORT_VERSION = 1
MAX_LAYERS = 1024
MAX_EXPERTS = 65_536
Raw = dict[str, Any]

LAYER_TYPES = FULL, SLIDING = "full_attention", "sliding_attention"


class Settings(BaseModel, allow_inf_nan=False):
    """The keys that we read, with the defaults that most families have."""

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt = Field(le=MAX_LAYERS)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = None
    hidden_act: str | None = None
    hidden_activation: str | None = None
    rope_theta: PositiveFloat | None = None
    rope_scaling: Raw | None = None
    rope_parameters: Raw | None = None
    original_max_position_embeddings: PositiveInt | None = None

    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    max_window_layers: int = 28
    sliding_window_pattern: PositiveInt = 6
    no_rope_layers: list[bool] | None = None
    no_rope_layer_interval: PositiveInt = 4
    partial_rotary_factor: float | None = Field(default=None, gt=0, le=1)
    query_pre_attn_scalar: PositiveFloat | None = None
    rope_local_base_freq: PositiveFloat | None = None
    llama_4_scaling_beta: float | None = None
    mask_token_id: int | None = None
    block_size: int | None = None

    attention_multiplier: PositiveFloat | None = None
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    num_experts: NonNegativeInt | None = None
    """Another name for `num_local_experts`."""
    num_local_experts: NonNegativeInt = Field(default=0, le=MAX_EXPERTS)
    num_experts_per_tok: NonNegativeInt = 0
    moe_intermediate_size: PositiveInt = 1
    shared_intermediate_size: NonNegativeInt = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] = []

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, raw: Raw) -> Raw:
        """Drops null values for keys whose default is not None, so that the default applies."""
        fields = cls.model_fields
        return {
            k: v
            for k, v in raw.items()
            if v is not None or k not in fields or fields[k].default is None
        }

    @model_validator(mode="after")
    def _check(self) -> "Settings":
        for key in ("layer_types", "no_rope_layers"):
            if len(entries := getattr(self, key) or ()) < self.num_hidden_layers and entries:
                raise ValueError(f"{key} has fewer entries than there are layers")
        new = self.rope_parameters or {}
        if not all(isinstance(new.get(key) or {}, dict) for key in LAYER_TYPES):
            raise ValueError("rope_parameters must hold an object for each type of layer")
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        return self

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def rope_for(self, layer_type: str) -> Raw:
        """Returns the rope settings for a layer type. Old files have `rope_theta` beside
        `rope_scaling`. New ones hold both in `rope_parameters`, perhaps for each layer type."""
        new, theta = self.rope_parameters or {}, self.rope_theta or 10_000.0
        if layer_type == SLIDING and self.rope_local_base_freq:
            return {"rope_theta": self.rope_local_base_freq} | (new.get(SLIDING) or {})
        original = {"original_max_position_embeddings": self.original_max_position_embeddings}
        if new.keys() & {*LAYER_TYPES}:
            given, original = (new.get(layer_type) or {}) | (self.rope_scaling or {}), {}
        else:
            given = self.rope_scaling or new
        layers = ({"rope_theta": theta}, given, original)
        return {
            key: value
            for settings in layers
            for key, value in settings.items()
            if value is not None
        }

    def rotates(self, layer: int) -> bool:
        if "no_rope_layers" not in self.family.reads:
            return True
        if self.no_rope_layers:  # in spite of its name, true is a layer that rotates
            return self.no_rope_layers[layer]
        return (layer + 1) % self.no_rope_layer_interval > 0

    def window(self, layer: int) -> int | None:
        reads = self.family.reads
        switched_on = self.use_sliding_window or "use_sliding_window" not in reads
        size = self.sliding_window or None if switched_on else None
        default_window = size if size and self.family.slides(self, layer) else None
        if not self.layer_types:
            return default_window
        window = size if (slides := self.layer_types[layer] == SLIDING) else None
        if (slides and not size) or (window != default_window and "layer_types" not in reads):
            raise UsageError(
                f"layer_types has {self.layer_types[layer]}, but the window settings disagree"
            )
        return window


def read_config(folder: Path) -> BackboneConfig:
    return backbone_of(read_settings(folder), "config.json")


def read_settings(folder: Path) -> Settings:
    raw = files.read_json(folder / "config.json")
    files.check_version(raw.get("tidar_format_version", EXPORT_VERSION), EXPORT_VERSION, folder)
    if "dflash_config" in raw:
        raise UsageError(f"{folder} is a DFlash drafter; give it as the drafter of its model")
    raw, generation = (
        _text_model(raw),
        files.read_json(folder / "generation_config.json", optional=True),
    )
    if generation.get("eos_token_id") is not None:
        raw["eos_token_id"] = generation["eos_token_id"]
    return settings_of(raw, "config.json")


def settings_of(raw: Raw, where: Any) -> Settings:
    if not isinstance(name := raw.get("model_type"), str) or name not in FAMILIES:
        raise hf_keys.unknown_model(f"model_type {name!r}", raw, [*FAMILIES, *MULTIMODAL])
    family = FAMILIES[name]
    _check_architectures(raw, family.architecture)
    if "num_experts" in family.reads and (count := raw.get("num_experts")) is not None:
        if raw.get("num_local_experts") not in (None, count):
            raise UsageError(f"{where} has different values for num_experts and num_local_experts")
        raw = raw | {"num_local_experts": count}
    settings = validated(Settings, {**family.defaults, **raw}, f"{where}: ")
    for key in hf_rope.READ_ELSEWHERE:
        raw = raw | {key: settings.rope_for(FULL).get(key, raw.get(key))}
    settings = validated(Settings, {**family.defaults, **raw}, f"{where}: ")

    hf_keys.check(raw, name, Settings.model_fields, where)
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
        hf_rope.read(given.rope_for(t), context_len, rotated) for t in LAYER_TYPES
    )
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
        mlp_width=given.intermediate_size,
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
