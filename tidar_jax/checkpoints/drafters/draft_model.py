"""Writes a DSpark drafter as the draft model of another engine: a folder for vLLM and SGLang, or a
GGUF file for llama.cpp. Like ours, they take the embedding and the output matrix from the model."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax import files
from tidar_jax.checkpoints import tensors
from tidar_jax.checkpoints.drafters import dflash
from tidar_jax.checkpoints.families import FAMILIES, gguf_names_of
from tidar_jax.checkpoints.gguf import gguf_config, gguf_export
from tidar_jax.checkpoints.huggingface import hf_export
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.drafters.dflash import FORMAT
from tidar_jax.drafters.dspark import MARKOV_READOUT, DSpark
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import floats, is_weight
from tidar_jax.model.quantization import quantize_weight
from tidar_jax.model.weights import Weights
from tidar_jax.text import gguf_vocabulary

LAYERS_FAMILY, GGUF_ARCHITECTURE = "qwen3", "dflash"
GGUF_NAMES = {
    "join": "fc.weight",
    "join_norm": "enc.output_norm.weight",
    "markov_embedding": "markov_w1.weight",
    "markov_readout": "markov_w2.weight",
    "confidence": "conf_proj.weight",
    "confidence_bias": "conf_proj.bias",
}
FORMATS = {"int8": FORMAT, "int4": "Q4_K"}
EXCLUDED = -1e4
"""The bias of a token outside the shortlist."""
SECTIONS = "rope.dimension_sections"


def write_folder(model: StoredModel, folder: Path) -> None:
    drafter, weights = _portable(model)
    config = hf_export.config_json(drafter.network, LAYERS_FAMILY) | {
        "architectures": [dflash.DSPARK],
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "block_size": drafter.draft_len - 1,
        "mask_token_id": drafter.mask_token,
        "target_layer_ids": list(drafter.target_layers),
        "num_target_layers": model.config.layers,
        "markov_rank": drafter.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": bool(drafter.confidence),
        "confidence_head_with_markov": drafter.confidence == "state and token",
        # Without this, llama.cpp's converter would take Gemma's scale.
        "input_embedding_scale": drafter.network.embedding_scale,
        "num_anchors": 512,  # DeepSpec requires it, though only its training reads it
    }
    files.write_json(folder / "config.json", config)
    entries = dflash.table(drafter, dflash.NAMES, dflash.HF_NAMES, gguf=False)
    hf_export.write_tensors(tensors.to_tensors(weights, entries), folder)


def write_gguf(model: StoredModel, path: Path, quantize: str | None) -> None:
    drafter, weights = _portable(model)
    network, config = drafter.network, model.config
    metadata, rope = gguf_config.metadata_of(network, GGUF_ARCHITECTURE)
    settings: dict[str, Any] = {
        "block_size": drafter.draft_len - 1,
        # llama.cpp numbers a hidden state by the layer whose input it is.
        "target_layers": [layer + 1 for layer in drafter.target_layers],
        "embedding_scale": float(network.embedding_scale),
        "sample_from_anchor": True,
        "has_confidence_head": bool(drafter.confidence),
    }
    if _has_rope_sections(config):  # it then gets the model's positions, and must use the first
        settings[SECTIONS] = [network.head_dim // 2, 0, 0, 0]
    metadata |= {f"{GGUF_ARCHITECTURE}.{key}": value for key, value in settings.items()}
    metadata |= gguf_vocabulary.metadata_of(model.tokenizer, config.vocab_size, config.end_tokens)
    metadata["tokenizer.ggml.mask_token_id"] = drafter.mask_token

    entries = dflash.table(drafter, gguf_names_of(FAMILIES[LAYERS_FAMILY]), GGUF_NAMES, gguf=True)
    named = tensors.to_tensors(weights, entries)
    for name in named if quantize else ():
        if not name.startswith(("markov", "conf")):  # those are small, and may hold `EXCLUDED`
            named[name] = quantize_weight(named[name], FORMATS[str(quantize)])
    with files.replacing(path) as partial:
        gguf_export.write_file(partial, GGUF_ARCHITECTURE, metadata, named | rope, {})


def _portable(model: StoredModel) -> tuple[DSpark, Weights]:
    """The model's drafter without a shortlist, and its weights in the shapes and type of a file."""
    if not (model.drafter and isinstance(drafter := model.drafter.config, DSpark)):
        has = f"one of the kind {model.drafter.config.kind}" if model.drafter else "none"
        raise UsageError(
            f"other engines run only a drafter of the kind dspark, and this model has {has}; "
            "run tidar teach --kind dspark first, or give a run of the config dspark"
        )
    if model.config.layers - 1 in drafter.target_layers:
        raise UsageError("the drafter reads the last layer's output, which differs between engines")
    weights = jax.tree.map(floats, model.drafter.weights, is_leaf=is_weight)
    if (shortlist := model.drafter.shortlist) is not None:
        drafter, weights = _with_shortlist_as_bias(drafter, weights, shortlist)
    if drafter.confidence:
        weights["confidence"] = weights["confidence"][None]
    return drafter, jax.tree.map(lambda w: np.ascontiguousarray(w, jnp.bfloat16), weights)


def _with_shortlist_as_bias(
    drafter: DSpark, weights: Weights, shortlist: np.ndarray
) -> tuple[DSpark, Weights]:
    """Training never lowered the logits outside the shortlist, so they must not compete. A further
    column of the Markov head excludes them, and zeros pad its rank to a power of two."""
    rank = drafter.markov_rank
    added, wider = (1 << rank.bit_length()) - rank, dict(weights)
    for name in ("markov_embedding", MARKOV_READOUT):
        wider[name] = np.pad(weights[name].astype(np.float32), ((0, 0), (0, added)))
    wider["markov_embedding"][:, rank] = 1
    wider[MARKOV_READOUT][:, rank] = EXCLUDED
    wider[MARKOV_READOUT][shortlist, rank] = 0
    if drafter.confidence == "state and token":
        wider["confidence"] = np.pad(weights["confidence"].astype(np.float32), (0, added))
    return dataclasses.replace(drafter, markov_rank=rank + added, shortlist_size=0), wider


def _has_rope_sections(config: BackboneConfig) -> bool:
    """Whether llama.cpp gives each of this model's tokens several positions, as for images."""
    architectures = FAMILIES[config.family].gguf if config.family else ()
    return any(
        f"{name}.{SECTIONS}" in gguf_config.metadata_of(config, name)[0]
        for name in architectures[:1]
    )
