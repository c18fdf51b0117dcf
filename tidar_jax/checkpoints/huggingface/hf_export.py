"""Writes a model as a folder that transformers loads."""

import math
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from tidar_jax import files
from tidar_jax.checkpoints import sampling_defaults, tensors
from tidar_jax.checkpoints.export_family import choose_export_family
from tidar_jax.checkpoints.families import FAMILIES, names_of
from tidar_jax.checkpoints.families.family import RECURRENT
from tidar_jax.checkpoints.huggingface import hf_config, hf_layouts, hf_rope
from tidar_jax.checkpoints.huggingface.hf_config import EXPORT_VERSION, FULL, SLIDING, Raw
from tidar_jax.checkpoints.huggingface.hf_part_keys import part_keys
from tidar_jax.checkpoints.published import CONFIG, GENERATION
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import floats
from tidar_jax.model.layer import Attention, Experts, specs_of
from tidar_jax.model.rope import LongRope, Rope

SOURCE_ONLY_KEYS = (
    *("auto_map", "torch_dtype", "_name_or_path", "time_step_limit"),
    *("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
)


def write(model: StoredModel, folder: Path) -> None:
    config = model.config
    if config.rope_divisors:
        raise UsageError(
            "config.json cannot hold this model's rope_freqs; export it as a .gguf file"
        )

    def read_back(name: str) -> BackboneConfig:
        if (scaling := config.rope_scaling) and scaling.kind not in FAMILIES[name].rope_types:
            raise UsageError(f"transformers has no {scaling.kind} rope for {name}")
        settings = hf_config.settings_of(config_json(config, name), "config.json")
        return hf_config.backbone_of(settings, "config.json")

    known = [name for name, family in FAMILIES.items() if family.in_transformers]
    name = choose_export_family(config, known, read_back, "config.json")
    family = FAMILIES[name]
    named = tensors.to_tensors(
        model.backbone, tensors.table(config, names_of(family)), family.norm_offset
    )
    named = hf_layouts.to_file(named, config, family)
    arrays = {name: np.ascontiguousarray(floats(weight)) for name, weight in named.items()}
    dtype = arrays[f"{names_of(family)['embedding']}.weight"].dtype.name
    source, generation = (model.published.get(file, {}) for file in (CONFIG, GENERATION))
    ids = _token_ids(config) | _bos_and_pad_ids(model, source)
    generated = config_json(config, name) | {"dtype": dtype} | ids
    files.write_json(folder / CONFIG, _passthrough_keys(source, name) | generated)
    if not (source and generation):
        generation = ids | sampling_defaults.as_generation(model.sampling_defaults)
    files.write_json(folder / GENERATION, generation | {"eos_token_id": ids["eos_token_id"]})
    write_tensors(arrays, folder)
    if model.tokenizer:
        model.tokenizer.save(folder)


def write_tensors(arrays: dict[str, np.ndarray], folder: Path) -> None:
    safetensors.numpy.save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    # safetensors would let only its owner read it.
    shutil.copymode(folder / "config.json", folder / "model.safetensors")


def config_json(config: BackboneConfig, name: str) -> Raw:
    """Returns `config.json` for the family `name`, in keys that old and new transformers read."""
    family = FAMILIES[name]
    mixers = [spec.mixer for spec in specs_of(config)]
    specs = [mixer for mixer in mixers if isinstance(mixer, Attention)]
    type_names = {kind: name for name, kind in reversed(list(family.layer_types.items()))}
    types = [SLIDING if m.window else FULL if m in specs else RECURRENT for m in mixers]
    gelu = config.activation == "gelu"
    raw = {
        "architectures": [family.architecture],
        "model_type": name,
        "tidar_format_version": EXPORT_VERSION,
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context_len,
        **({"hidden_activation": "gelu_pytorch_tanh"} if gelu else {"hidden_act": "silu"}),
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tied_embeddings,
        "attention_bias": "output" in config.biases,
        "mlp_bias": "gate" in config.biases,
    }
    sliding = next((spec for spec in specs if spec.window), None)
    optional = {
        "sliding_window": sliding and sliding.window,
        "use_sliding_window": bool(sliding),
        "layer_types": [type_names.get(kind, kind) for kind in types],
        "no_rope_layers": [int(spec.rotary) for spec in specs],
        "partial_rotary_factor": config.rotary_width / config.head_dim,
        "query_pre_attn_scalar": round(config.head_dim / config.query_scale**2),
        "rope_local_base_freq": ((sliding and sliding.rope) or config.rope).theta,
        # Granite 4 describes an MLP as a shared expert with no others.
        **{"num_local_experts": 0, "num_experts_per_tok": 0},
        "shared_intermediate_size": config.mlp_width,
    }
    optional |= multipliers(config) | expert_keys(config) | part_keys(config)
    raw |= {key: optional[key] for key in family.reads if key in optional}
    raw |= {alias: raw[key] for alias, key in family.aliases.items()}
    if len({spec.window for spec in specs}) == 1 and name == "mistral":
        del raw["layer_types"]  # with it, transformers would take the model for a Ministral
    sliding_rope = sliding.rope if sliding else None
    by_type = FULL in family.defaults.get("rope_parameters", {})
    return raw | _rope(config, sliding_rope, by_type) | _token_ids(config)


def multipliers(config: BackboneConfig) -> Raw:
    """Returns Granite's multiplier keys. Rounding to 12 digits removes the round-trip error."""
    values = {
        "attention_multiplier": config.query_scale / math.sqrt(config.head_dim),
        "embedding_multiplier": config.embedding_scale,
        "residual_multiplier": config.residual_scale,
        "logits_scaling": 1 / config.logit_scale,
    }
    return {key: float(f"{value:.12g}") for key, value in values.items()}


def expert_keys(config: BackboneConfig) -> Raw:
    """Returns all families' expert keys, from the first layer with experts. Empty if none has."""
    blocks = [spec.feed_forward for spec in specs_of(config)]
    if not (experts := next((block for block in blocks if isinstance(block, Experts)), None)):
        return {}
    return {
        **dict.fromkeys(("num_experts", "num_local_experts"), experts.count),
        "num_experts_per_tok": experts.per_token,
        "moe_intermediate_size": experts.width,
        "shared_intermediate_size": experts.shared_width,
        "norm_topk_prob": experts.normalize,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [at for at, b in enumerate(blocks) if not isinstance(b, Experts)],
    }


def _rope(config: BackboneConfig, sliding_rope: Rope | None, by_type: bool) -> Raw:
    raw: Raw = {"rope_theta": config.rope_theta}
    scaling = hf_rope.to_config(config.rope_scaling)
    if growth := config.query_growth:
        scaling["llama_4_scaling_beta"] = growth.rate
        scaling.setdefault("original_max_position_embeddings", growth.period)
    if isinstance(config.rope_scaling, LongRope):  # Phi-3 needs this at the top, and `type`
        raw["original_max_position_embeddings"] = config.rope_scaling.original_context_len
        scaling["type"] = "longrope"
    if by_type or (sliding_rope and sliding_rope.scaling):  # the old keys cannot express this
        sliding_rope = sliding_rope or config.rope
        sliding = hf_rope.to_config(sliding_rope.scaling) | {"rope_theta": sliding_rope.theta}
        return {"rope_parameters": {FULL: scaling | raw, SLIDING: sliding}}
    return raw | ({"rope_scaling": scaling} if config.rope_scaling or growth else {})


def _passthrough_keys(source: Raw, family: str) -> Raw:
    """Returns the source config's keys that an export copies unchanged: those that neither affect
    the forward pass nor describe the source's files."""
    if source.get("model_type") != family:
        return {}
    read = {*hf_config.Settings.model_fields, *hf_rope.READ_ELSEWHERE, *SOURCE_ONLY_KEYS}
    return {key: value for key, value in source.items() if key not in read}


def _bos_and_pad_ids(model: StoredModel, source: Raw) -> Raw:
    """Returns the BOS and padding ids from the source's config or, without one, the tokenizer."""
    given, tokenizer = source | (source.get("text_config") or {}), model.tokenizer
    if tokenizer and not source:
        named = tokenizer.special_tokens.items()
        given = {f"{name}_id": tokenizer.backend.token_to_id(token) for name, token in named}
    return {key: given.get(key) for key in ("bos_token_id", "pad_token_id")}


def _token_ids(config: BackboneConfig) -> Raw:
    """Sets every special token id, since transformers fills missing ones with family defaults."""
    ends = list(config.end_tokens) or None
    return {"bos_token_id": None, "eos_token_id": ends, "pad_token_id": None}
