"""Reads Hugging Face Llama, Qwen2 and Qwen3 checkpoints, from their folder."""

import dataclasses
from pathlib import Path

import numpy as np
from flax import traverse_util

from tidar_jax import files
from tidar_jax.checkpoints import sampling_defaults
from tidar_jax.checkpoints.drafter_file import IN_EXPORT
from tidar_jax.checkpoints.hf_config import read_config
from tidar_jax.checkpoints.stored import StoredModel, open_safetensors
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred
from tidar_jax.model.layer import GROUPS, projection_specs
from tidar_jax.text.tokenizer import read_tokenizer

EMBEDDING, READOUT = "model.embed_tokens.weight", "lm_head.weight"
PROJECTIONS = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    **{name: f"mlp.{name}_proj" for name in GROUPS["mlp_in"] + GROUPS["mlp_out"]},
}
CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    *CONFIG_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
MODEL_FILES = (*TOKENIZER_FILES, "model*.safetensors", "model.safetensors.index.json", IN_EXPORT)


def read(folder: Path) -> StoredModel:
    config, tensors = read_config(folder), _read_tensors(folder)
    if config.tied_embeddings and READOUT in tensors:
        # As in transformers: a second matrix that differs is the truth, whatever the config says.
        if np.array_equal(tensors.setdefault(EMBEDDING, tensors[READOUT]), tensors[READOUT]):
            del tensors[READOUT]
        else:
            config = dataclasses.replace(config, tied_embeddings=False)

    backbone = {}
    for theirs, (ours, shape) in tensor_table(config).items():
        if theirs not in tensors:
            hint = ", which tie_word_embeddings = false needs" if theirs == READOUT else ""
            raise UsageError(f"the weights in {folder} have no {theirs}{hint}")
        backbone[ours] = tensor = tensors.pop(theirs)
        if tensor.shape != shape:
            raise UsageError(f"{theirs} has shape {tensor.shape}, and config.json implies {shape}")
        if tensor.format == "int32":
            raise UsageError(f"{theirs} has dtype {tensor.format}, which is not implemented")
    if unused := [name for name in tensors if not name.endswith("rotary_emb.inv_freq")]:
        raise UsageError(f"the weights in {folder} have {unused[0]}, which is not implemented")
    weights, sampling = (
        traverse_util.unflatten_dict(backbone, "/"),
        sampling_defaults.from_folder(folder),
    )
    return StoredModel(config, weights, read_tokenizer(folder), sampling_defaults=sampling)


def tensor_table(config: BackboneConfig) -> dict[str, tuple[str, tuple[int, ...]]]:
    """For each tensor of a Hugging Face file: our name for it, and its shape."""
    vector, vocabulary = (config.width,), (config.vocab_size, config.width)
    layer: dict[str, tuple[str, tuple[int, ...]]] = {
        "input_layernorm.weight": ("attention_norm", vector),
        "post_attention_layernorm.weight": ("mlp_norm", vector),
    }
    for name, spec in projection_specs(config).items():
        layer[f"{PROJECTIONS[name]}.weight"] = (name, spec.shape)
        if name in config.biases:
            layer[f"{PROJECTIONS[name]}.bias"] = (f"{name}_bias", spec.shape[:1])
    if config.query_key_norm:
        layer["self_attn.q_norm.weight"] = ("query_norm", (config.head_dim,))
        layer["self_attn.k_norm.weight"] = ("key_norm", (config.head_dim,))

    table = {
        f"model.layers.{index}.{theirs}": (f"layer_{index}/{ours}", shape)
        for index in range(config.layers)
        for theirs, (ours, shape) in layer.items()
    }
    table |= {EMBEDDING: ("embedding", vocabulary), "model.norm.weight": ("final_norm", vector)}
    return table if config.tied_embeddings else table | {READOUT: ("readout", vocabulary)}


def shards(folder: Path) -> list[Path]:
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        index = files.read_json(folder / "model.safetensors.index.json", optional=True)
        names = sorted(set(index.get("weight_map", {}).values()))
    if not names:
        raise UsageError(f"{folder} has no model.safetensors; pickled weights are never loaded")
    return [folder / name for name in names]


def _read_tensors(folder: Path) -> dict[str, Deferred]:
    return {
        name: tensor
        for shard in shards(folder)
        for name, tensor in open_safetensors(shard)[0].items()
    }
