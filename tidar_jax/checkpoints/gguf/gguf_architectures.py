"""The metadata that only some GGUF architectures have, with a class for each.

Field names are `config.json` keys, and aliases are GGUF keys without the architecture prefix. A
field that is excluded from the dump has no such key of its own. Sizes that differ by layer are read
from one layer, and the tensors' shapes check the rest. The sources are llama.cpp's `conversion/`
and `src/models/`.
"""

from collections.abc import Collection
from typing import Any, Literal

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tidar_jax.checkpoints.families.family import FULL, RECURRENT, SLIDING
from tidar_jax.checkpoints.gguf import gguf_rope
from tidar_jax.checkpoints.huggingface.hf_part_keys import part_keys
from tidar_jax.checkpoints.huggingface.hf_settings import MAX_LAYERS, Raw
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Attention, Mlp, specs_of

KV_HEADS, MLP_WIDTH = "attention.head_count_kv", "feed_forward_length"
EXPERT_WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
PATTERN, SLIDING_THETA = "attention.sliding_window_pattern", "rope.freq_base_swa"
SIGMOID = 2
"""llama.cpp's number for that way of scoring experts."""


def _other(alias: str, default: Any = ..., **limits: Any) -> Any:
    return Field(default, alias=alias, exclude=True, **limits)


class Architecture(BaseModel, allow_inf_nan=False):
    """An architecture with only the usual keys."""

    blocks: PositiveInt = _other("block_count", le=MAX_LAYERS)

    def usual(self) -> Raw:
        """Returns replacements for usual GGUF keys. None removes one that this class reads."""
        return {}

    def keys(self, rope: gguf_rope.Tensors, tensors: Collection[str]) -> Raw:
        """Returns the keys for `config.json`. `tensors` has the names of the file's tensors."""
        return self.model_dump()

    @classmethod
    def metadata_of(cls, config: BackboneConfig) -> Raw:
        """The inverse of `usual` and `keys`."""
        keys, fields = part_keys(config), cls.model_fields
        return {str(f.alias): keys.get(name) for name, f in fields.items() if not f.exclude}

    def _by_layer(self, value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * self.blocks


def _attention(config: BackboneConfig) -> list[Attention | None]:
    return [spec.mixer if isinstance(spec.mixer, Attention) else None for spec in specs_of(config)]


class Qwen35(Architecture):
    linear_conv_kernel_dim: int = Field(alias="ssm.conv_kernel")
    linear_key_head_dim: int = Field(alias="ssm.state_size")
    linear_num_key_heads: int = Field(alias="ssm.group_count")
    linear_num_value_heads: PositiveInt = Field(alias="ssm.time_step_rank")
    values: PositiveInt = _other("ssm.inner_size")
    interval: int = _other("full_attention_interval", 4)
    recurrent: list[bool] = _other("attention.recurrent_layers", [])
    head_blocks: NonNegativeInt = _other("nextn_predict_layers", 0)
    """The last blocks, which hold the multi-token prediction head."""

    def usual(self) -> Raw:
        return {"block_count": self.blocks - self.head_blocks, "nextn_predict_layers": None}

    def keys(self, rope: gguf_rope.Tensors, tensors: Collection[str]) -> Raw:
        return self.model_dump() | {
            "linear_value_head_dim": self.values // self.linear_num_value_heads,
            "full_attention_interval": self.interval,
            "layer_types": [RECURRENT if recurrent else FULL for recurrent in self.recurrent],
        }

    @classmethod
    def metadata_of(cls, config: BackboneConfig) -> Raw:
        keys, pairs = part_keys(config), config.rotary_width // 2
        heads, head_dim = (
            keys.get(f"linear_{k}", 0) for k in ("num_value_heads", "value_head_dim")
        )
        return super().metadata_of(config) | {
            "ssm.inner_size": heads * head_dim,
            "attention.recurrent_layers": [not layer for layer in _attention(config)],
            # The pairs go to an image's three axes in turn. In a text, all have the same position.
            "rope.dimension_sections": [*(len(range(axis, pairs, 3)) for axis in range(3)), 0],
        }


class QwenWithExperts(Qwen35):
    shared_expert_intermediate_size: PositiveInt = Field(alias="expert_shared_feed_forward_length")
    expert_width: PositiveInt = _other(EXPERT_WIDTH)
    mlp_width: int = _other(MLP_WIDTH, 0)

    def usual(self) -> Raw:
        return super().usual() | {MLP_WIDTH: self.mlp_width or self.expert_width}


class _RecurrentWithoutKvHeads(Architecture):
    """A layer is recurrent if it has no KV heads."""

    kv_heads: list[NonNegativeInt] | NonNegativeInt = _other(KV_HEADS)

    def usual(self) -> Raw:
        return {KV_HEADS: max(self._by_layer(self.kv_heads), default=0) or None}

    def _layer_types(self, recurrent: str) -> list[str]:
        return [FULL if heads else recurrent for heads in self._by_layer(self.kv_heads)]

    @classmethod
    def metadata_of(cls, config: BackboneConfig) -> Raw:
        heads = [config.kv_heads if layer else 0 for layer in _attention(config)]
        return super().metadata_of(config) | {KV_HEADS: heads}


class Lfm2(_RecurrentWithoutKvHeads):
    conv_L_cache: int = Field(alias="shortconv.l_cache")

    def keys(self, rope: gguf_rope.Tensors, tensors: Collection[str]) -> Raw:
        fixed = {"block_auto_adjust_ff_dim": False}
        return self.model_dump() | fixed | {"layer_types": self._layer_types("conv")}


class Lfm2WithExperts(Lfm2):
    num_dense_layers: int = Field(default=0, alias="leading_dense_block_count")
    scoring: Literal[2] = _other("expert_gating_func")

    @classmethod
    def metadata_of(cls, config: BackboneConfig) -> Raw:
        return super().metadata_of(config) | {"expert_gating_func": SIGMOID}


class GraniteHybrid(_RecurrentWithoutKvHeads):
    mamba_d_conv: int = Field(alias="ssm.conv_kernel")
    mamba_d_state: int = Field(alias="ssm.state_size")
    mamba_n_groups: int = Field(alias="ssm.group_count")
    mamba_n_heads: int = Field(alias="ssm.time_step_rank")
    values: PositiveInt = _other("ssm.inner_size")
    width: PositiveInt = _other("embedding_length")
    rotates: bool = _other("rope.scaling.finetuned", True)
    experts: int = _other("expert_count", 0)
    mlp_width: int = _other(MLP_WIDTH)
    shared_width: int = _other(SHARED_WIDTH, 0)

    def keys(self, rope: gguf_rope.Tensors, tensors: Collection[str]) -> Raw:
        return self.model_dump() | {
            "layer_types": self._layer_types(RECURRENT),
            "mamba_expand": self.values // self.width,
            "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
            "position_embedding_type": "rope" if self.rotates else "nope",
            "shared_intermediate_size": self.shared_width
            or (0 if self.experts else self.mlp_width),
        }

    @classmethod
    def metadata_of(cls, config: BackboneConfig) -> Raw:
        keys = part_keys(config)
        return super().metadata_of(config) | {
            "ssm.inner_size": keys.get("mamba_expand", 0) * config.width,
            "rope.scaling.finetuned": keys["position_embedding_type"] == "rope",
        }


class GptOss(Architecture):
    expert_width: PositiveInt = _other(EXPERT_WIDTH)
    window: PositiveInt = _other("attention.sliding_window")
    pattern: list[bool] | Literal[2] = _other(PATTERN, 2)
    truncates: bool = _other("rope.scaling.yarn_truncate", False)
    """The model was trained without, and early files lack the key."""
    theta: float = _other("rope.freq_base", 10_000.0)
    sliding_theta: float | None = _other(SLIDING_THETA, None)

    def usual(self) -> Raw:
        return {
            MLP_WIDTH: self.expert_width,
            "rope.scaling.yarn_truncate": self.truncates,
            SLIDING_THETA: None if self.sliding_theta == self.theta else self.sliding_theta,
        }

    @classmethod
    def metadata_of(cls, config: BackboneConfig) -> Raw:
        return {EXPERT_WIDTH: config.mlp_width}


class Gemma4(Architecture):
    """The usual keys for a head's width describe its full layers, and ours its sliding ones."""

    hidden_size_per_layer_input: int = Field(alias="embedding_length_per_layer_input")
    num_kv_shared_layers: int = Field(default=0, alias="attention.shared_kv_layers")
    softcap: NonNegativeFloat = _other("final_logit_softcapping", 0.0)
    slides: list[bool] = _other(PATTERN, min_length=1)
    kv_heads: list[PositiveInt] | PositiveInt = _other(KV_HEADS)
    mlp_widths: list[PositiveInt] | PositiveInt = _other(MLP_WIDTH)
    full_head_dim: PositiveInt = _other("attention.key_length")
    sliding_head_dim: PositiveInt = _other("attention.key_length_swa")
    full_rotated: int | None = _other("rope.dimension_count", None)
    theta: PositiveFloat = _other("rope.freq_base", 10_000.0)
    sliding_theta: PositiveFloat = _other(SLIDING_THETA, 10_000.0)
    scaling: Literal["none"] = _other("rope.scaling.type", "none")
    experts: int = _other("expert_count", 0)

    @model_validator(mode="after")
    def _check(self) -> "Gemma4":
        if self.full_rotated not in (None, self.full_head_dim):
            raise ValueError("rope.dimension_count must equal attention.key_length")
        return self

    def usual(self) -> Raw:
        by_layer = zip(self._by_layer(self.kv_heads), self.slides, strict=False)
        return {
            KV_HEADS: next((heads for heads, slides in by_layer if slides), None),
            MLP_WIDTH: min(self._by_layer(self.mlp_widths), default=None),
            "attention.key_length": self.sliding_head_dim,
            "rope.dimension_count": None,
            **dict.fromkeys(("attention.value_length", "final_logit_softcapping", SLIDING_THETA)),
        }

    def keys(self, rope: gguf_rope.Tensors, tensors: Collection[str]) -> Raw:
        by_layer = enumerate(zip(self._by_layer(self.kv_heads), self.slides, strict=False))
        full = {index: heads for index, (heads, slides) in by_layer if not slides}
        first = [f"blk.{min(full, default=0)}.attn_{name}.weight" for name in ("v", "qkv")]
        return self.model_dump() | {
            "vocab_size_per_layer_input": 1,  # like vocab_size, until the tensors give it
            "final_logit_softcapping": self.softcap or None,
            "per_layer_config": {
                index: {"head_dim": self.full_head_dim, "num_key_value_heads": heads}
                for index, heads in full.items()
            },
            "attention_k_eq_v": not any(name in tensors for name in first),
            "use_double_wide_mlp": len({*self._by_layer(self.mlp_widths)}) > 1,
            "enable_moe_block": self.experts > 0,
            "rope_scaling": None,
            "rope_parameters": {
                FULL: gguf_rope.proportional(rope, self.full_head_dim) | {"rope_theta": self.theta},
                SLIDING: {"rope_theta": self.sliding_theta},
            },
        }

    @classmethod
    def metadata_of(cls, config: BackboneConfig) -> Raw:
        layers, full = [*filter(None, _attention(config))], part_keys(config)["global_head_dim"]
        blocks = [spec.feed_forward for spec in specs_of(config)]
        widths = [b.width if isinstance(b, Mlp) else getattr(b, "mlp_width", 0) for b in blocks]
        head_keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        ropes = [layer.rope or config.rope for layer in layers if layer.window]
        return super().metadata_of(config) | {
            **dict.fromkeys(head_keys, full),
            **{f"{key}_swa": config.head_dim for key in head_keys},
            KV_HEADS: [layer.kv_heads or config.kv_heads for layer in layers],
            MLP_WIDTH: [width or config.mlp_width for width in widths],
            SLIDING_THETA: ropes[0].theta if ropes else None,
            "final_logit_softcapping": config.logit_cap or 0.0,  # llama.cpp's default is 30
        }


ARCHITECTURES: dict[str, type[Architecture]] = {
    "qwen35": Qwen35,
    "qwen35moe": QwenWithExperts,
    "qwen3next": QwenWithExperts,
    "lfm2": Lfm2,
    "lfm2moe": Lfm2WithExperts,
    "granitehybrid": GraniteHybrid,
    "gpt-oss": GptOss,
    "gemma4": Gemma4,
}
