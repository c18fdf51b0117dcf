"""Reads a Hugging Face checkpoint from its folder. None of its own code is ever run."""

import dataclasses
import functools
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tidar_jax import files
from tidar_jax.checkpoints import published, sampling_defaults, tensors
from tidar_jax.checkpoints.drafters import mtp, nemotron
from tidar_jax.checkpoints.drafters.drafter_file import IN_EXPORT
from tidar_jax.checkpoints.families import Family, names_of
from tidar_jax.checkpoints.huggingface import hf_config, hf_layouts, hf_quantized, lora
from tidar_jax.checkpoints.stored import StoredModel, open_safetensors
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred
from tidar_jax.model.weights import Weights
from tidar_jax.text.tokenizer import read_tokenizer

log = logging.getLogger(__name__)
CONFIG_FILES = ("config.json", "generation_config.json")
TOKENIZER_FILES = (
    *CONFIG_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
MODEL_FILES = (*TOKENIZER_FILES, *WEIGHT_FILES, IN_EXPORT, *nemotron.FILES)
OTHER_MODALITIES = re.compile(
    r"(model\.)?(visual|vision_(tower|embedder)|multi_modal_projector|audio_tower"
    r"|embed_(vision|audio))\."
)
TEXT_MODEL = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
"""Rewrites the prefix of text-model tensors in old and new multimodal checkpoints."""


def read(folder: Path, adapter: Path | None = None) -> StoredModel:
    """Reads the model in `folder`, and merges the LoRA in the folder `adapter`, if given."""
    settings = hf_config.read_settings(folder)
    config, names = hf_config.backbone_of(settings, "config.json"), names_of(settings.family)
    scheme = hf_quantized.scheme_of(settings.quantization_config)
    found = _text_model_tensors(read_tensors(folder, scheme.dtypes), folder)
    found = hf_quantized.with_fp8_scales(found, scheme, folder)
    embedding, readout = (f"{names[ours]}.weight" for ours in ("embedding", "readout"))
    if config.tied_embeddings and (either := found.get(embedding, found.get(readout))):
        found = {embedding: either, readout: either} | found
    if adapter:
        found = lora.merged(
            found, _text_model_tensors(lora.read_tensors(adapter), adapter), adapter
        )
        if embedding in found:  # a fine-tune may have added tokens
            config = dataclasses.replace(config, vocab_size=found[embedding].shape[0])
    if config.tied_embeddings and readout in found:
        # As in transformers: an output matrix that differs is used, even if the config ties it.
        if found[embedding] is found[readout] or np.array_equal(found[embedding], found[readout]):
            del found[readout]
        else:
            config = dataclasses.replace(config, tied_embeddings=False)

    (found, head), family = mtp.split_hf(found), settings.family
    to_weights = functools.partial(_to_weights, family=family, where=folder)
    backbone = to_weights(found, config)
    drafter = nemotron.read(folder, settings, backbone) or mtp.from_hf(
        head, found, config, to_weights, family.norm_offset
    )
    configs = published.from_folder(folder)
    # As in transformers, a folder with no file for them may have its settings in config.json.
    sampling = sampling_defaults.from_generation(
        configs[published.GENERATION] or configs[published.CONFIG]
    )
    return StoredModel(
        config, backbone, read_tokenizer(folder), drafter, sampling, published=configs
    )


def _to_weights(
    found: Mapping[str, Deferred], config: BackboneConfig, family: Family, where: Path
) -> Weights:
    """Maps a text model's tensors to our weights, whichever way its experts are stored."""
    found, names = hf_layouts.from_file(found, config, family, where), names_of(family)
    tables = (tensors.table(config, n) for n in (names, {**names, **family.stacked_names}))
    return tensors.to_weights(found, tensors.closest(tables, found), where, family.norm_offset)


def shards(folder: Path) -> list[Path]:
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        index = files.read_json(folder / "model.safetensors.index.json", optional=True)
        names = sorted(set(index.get("weight_map", {}).values()))
    if not names:
        raise UsageError(f"{folder} has no model.safetensors; pickled weights are never loaded")
    return [folder / name for name in names]


def read_tensors(folder: Path, more_dtypes: Mapping[str, Any] | None = None) -> dict[str, Deferred]:
    return {
        name: tensor
        for shard in shards(folder)
        for name, tensor in open_safetensors(shard, more_dtypes)[0].items()
        if not name.endswith("rotary_emb.inv_freq")
    }


def _text_model_tensors(found: Mapping[str, Deferred], where: Path) -> dict[str, Deferred]:
    def renamed(name: str) -> str:
        for pattern, start in TEXT_MODEL.items():
            name = re.sub(pattern, start, name)
        return name

    kept = {renamed(name): found[name] for name in found if not OTHER_MODALITIES.match(name)}
    if left_out := len(found) - len(kept):
        log.info(
            "Only the text model is loaded: %d tensors of %s are for images or sound",
            left_out,
            where,
        )
    return kept
