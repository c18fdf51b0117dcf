"""The keys of a Hugging Face `config.json` that we implement, with their types and defaults."""

from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from tidar_jax.checkpoints.families import FAMILIES, Family
from tidar_jax.checkpoints.families.family import FULL, RECURRENT, SLIDING
from tidar_jax.errors import UsageError

MAX_LAYERS = 1024
MAX_EXPERTS = 65_536
Raw = dict[str, Any]


class HeadSizes(BaseModel, extra="forbid"):
    """What `per_layer_config` may change in a layer."""

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class PartSettings(BaseModel, allow_inf_nan=False):
    """The keys of parts that few families have. A family sees only those in its `reads`."""

    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(default=4, ge=2)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    shared_expert_intermediate_size: NonNegativeInt = 0

    full_attn_idxs: list[int] | None = None
    conv_L_cache: int = Field(default=3, ge=2)
    conv_bias: bool = False
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = None
    block_multiple_of: PositiveInt = 256
    num_dense_layers: NonNegativeInt = 2
    use_expert_bias: bool = True
    routed_scaling_factor: PositiveFloat = 1.0

    position_embedding_type: Literal["rope", "nope"] | None = None
    mamba_n_heads: PositiveInt = 128
    mamba_n_groups: PositiveInt = 1
    mamba_d_state: PositiveInt = 256
    mamba_d_head: PositiveInt | Literal["auto"] = "auto"
    mamba_d_conv: int = Field(default=4, ge=2)
    mamba_expand: PositiveInt = 2
    mamba_conv_bias: bool = True
    mamba_proj_bias: bool = False

    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: PositiveFloat = 1.702

    final_logit_softcapping: PositiveFloat | None = None
    hidden_size_per_layer_input: NonNegativeInt = 0
    vocab_size_per_layer_input: NonNegativeInt = 262_144
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, HeadSizes] | None = None
    """It replaces the two keys before it."""
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False


class Settings(PartSettings):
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
    quantization_config: Raw | None = None

    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: NonNegativeInt | None = None
    use_sliding_window: bool | None = None
    layer_types: list[str] | None = None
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
        for entry in {*(self.layer_types or ())} - self.family.layer_types.keys():
            raise ValueError(f"layer_types has {entry}, which {self.model_type} does not have")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError("vocab_size_per_layer_input must equal vocab_size")
        new = self.rope_parameters or {}
        if not all(isinstance(new.get(key) or {}, dict) for key in (FULL, SLIDING)):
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
        if new.keys() & {FULL, SLIDING}:
            given, original = (new.get(layer_type) or {}) | (self.rope_scaling or {}), {}
        else:
            given = self.rope_scaling or new
        # A text has the same position in all of the sections, so they only matter for images.
        sections = {"mrope_section": None} if "mrope_section" in self.family.reads else {}
        layers = ({"rope_theta": theta}, given | sections, original)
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

    def is_recurrent(self, layer: int, by_default: bool) -> bool:
        if not self.layer_types:
            return by_default
        return self.family.layer_types[self.layer_types[layer]] == RECURRENT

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
