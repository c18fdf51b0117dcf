"""Translates a Hugging Face `config.json`, and refuses what the model does not implement."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt

from tidar_jax import files
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import BackboneConfig, RopeScaling

EXPORT_VERSION = 1
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# Settings that change the forward pass, each with the only values that we implement.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
}


class _Sizes(BaseModel):
    """The keys that we read, with transformers' defaults."""

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    eos_token_id: int | list[int] | None = None


class _Llama3Rope(BaseModel):
    rope_type: Literal["llama3"] = "llama3"
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt | None = None


def read_config(folder: Path) -> BackboneConfig:
    raw = files.read_json(folder / "config.json")
    files.check_version(raw.get("tidar_format_version", EXPORT_VERSION), EXPORT_VERSION, folder)
    # Old files have rope_theta beside rope_scaling; new ones hold both in rope_parameters.
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    _refuse_unimplemented(raw, rope)
    family = raw["model_type"]

    defaults = {"max_position_embeddings": 2048 if family == "llama" else 32768}
    defaults |= {"head_dim": 128} if family == "qwen3" else {}
    generation = files.read_json(folder / "generation_config.json", optional=True)
    if generation.get("eos_token_id") is not None:
        raw["eos_token_id"] = generation["eos_token_id"]
    sizes = validated(_Sizes, defaults | raw, "config.json: ")
    ends = [sizes.eos_token_id] if isinstance(sizes.eos_token_id, int) else sizes.eos_token_id

    biases: tuple[str, ...] = ()
    if family == "qwen2":
        biases = ("query", "key", "value")
    elif sizes.attention_bias:
        biases = ("query", "key", "value", "output")
    if family == "llama" and sizes.mlp_bias:
        biases += ("gate", "up", "down")

    return BackboneConfig(
        vocab_size=sizes.vocab_size,
        width=sizes.hidden_size,
        layers=sizes.num_hidden_layers,
        heads=sizes.num_attention_heads,
        kv_heads=sizes.num_key_value_heads or sizes.num_attention_heads,
        head_dim=sizes.head_dim or sizes.hidden_size // sizes.num_attention_heads,
        mlp_width=sizes.intermediate_size,
        context_len=sizes.max_position_embeddings,
        rope_theta=float(rope.get("rope_theta") or raw.get("rope_theta") or 10_000),
        rope_scaling=_rope_scaling(rope, sizes.max_position_embeddings),
        norm_eps=sizes.rms_norm_eps,
        tied_embeddings=sizes.tie_word_embeddings,
        biases=biases,
        query_key_norm=family == "qwen3",
        end_tokens=tuple(ends or ()),
    )


def family_of(config: BackboneConfig) -> str:
    only_qkv_biases = config.biases == ("query", "key", "value")
    return "qwen3" if config.query_key_norm else "qwen2" if only_qkv_biases else "llama"


def write_config(folder: Path, config: BackboneConfig, dtype: str) -> None:
    """The inverse of `read_config`, in the keys that both old and new transformers read."""
    if config.rope_divisors:
        raise UsageError(
            "config.json cannot hold this model's rope_freqs; export it as a .gguf file"
        )
    family = family_of(config)
    # transformers would fill in token ids that are missing with those of the family's first model.
    tokens = {"bos_token_id": None, "eos_token_id": list(config.end_tokens) or None}
    raw = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "tidar_format_version": EXPORT_VERSION,
        "dtype": dtype,
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context_len,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "tie_word_embeddings": config.tied_embeddings,
        "attention_bias": "output" in config.biases,
        "mlp_bias": "gate" in config.biases,
    }
    if scaling := config.rope_scaling:
        raw["rope_scaling"] = _Llama3Rope(
            factor=scaling.factor,
            low_freq_factor=scaling.low_freq_factor,
            high_freq_factor=scaling.high_freq_factor,
            original_max_position_embeddings=scaling.original_context_len,
        ).model_dump()
    files.write_json(folder / "config.json", raw | tokens)
    files.write_json(folder / "generation_config.json", tokens)


def _refuse_unimplemented(raw: dict[str, Any], rope: dict[str, Any]) -> None:
    family = raw.get("model_type")
    if family not in ARCHITECTURES:
        raise UsageError(
            f"model_type {family!r} is not implemented; these are: {', '.join(ARCHITECTURES)}"
        )
    for architecture in raw.get("architectures") or ():
        if architecture != ARCHITECTURES[family]:
            raise _unimplemented("architectures", architecture)
    for key, allowed in IMPLEMENTED.items():
        value = rope.get(key, raw.get(key))
        if value is not None and value not in allowed:
            raise _unimplemented(key, value)
    for layer_type in raw.get("layer_types") or ():
        if layer_type != "full_attention":
            raise _unimplemented("layer_types", f"{layer_type} (use_sliding_window)")
    if raw.get("use_sliding_window"):
        raise _unimplemented("use_sliding_window", True)
    # Qwen files give a window that is switched off; in a Llama file, a window would count.
    if family == "llama" and raw.get("sliding_window") is not None:
        raise _unimplemented("sliding_window", raw["sliding_window"])
    if any(isinstance(value, dict) for value in rope.values()):
        raise _unimplemented("rope_parameters", "for each layer type")


def _rope_scaling(rope: dict[str, Any], context_len: int) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise _unimplemented("rope_scaling or rope_parameters with rope_type", kind)
    scaling = validated(_Llama3Rope, rope, "config.json, rope scaling: ")
    return RopeScaling(
        scaling.factor,
        scaling.low_freq_factor,
        scaling.high_freq_factor,
        scaling.original_max_position_embeddings or context_len,
    )


def _unimplemented(key: str, value: Any) -> UsageError:
    return UsageError(f"config.json sets {key} = {value}, which is not implemented")
