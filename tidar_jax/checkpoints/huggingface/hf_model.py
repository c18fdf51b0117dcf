"""Reads a Hugging Face checkpoint from its folder. None of its own code is ever run."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tidar_jax import files
from tidar_jax.checkpoints import published, sampling_defaults, tensors
from tidar_jax.checkpoints.drafters import nemotron
from tidar_jax.checkpoints.drafters.drafter_file import IN_EXPORT
from tidar_jax.checkpoints.families import names_of
from tidar_jax.checkpoints.huggingface import hf_config, lora
from tidar_jax.checkpoints.stored import StoredModel, open_safetensors
from tidar_jax.errors import UsageError
from tidar_jax.model.host_weights import Deferred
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
VISION_TENSOR_PATTERN = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
EXPERT_STACK = re.compile(r"(\.experts\.(gate_up|down)_proj)$")
"""transformers 5 names these without the `.weight` that every other matrix has."""
TEXT_MODEL = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
"""Rewrites the prefix of text-model tensors in old and new multimodal checkpoints."""


def read(folder: Path, adapter: Path | None = None) -> StoredModel:
    """Reads the model in `folder`, and merges the LoRA in the folder `adapter`, if given."""
    settings = hf_config.read_settings(folder)
    config, names = hf_config.backbone_of(settings, "config.json"), names_of(settings.family)
    found = _text_model_tensors(read_tensors(folder), folder)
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

    layouts = (names, {**names, **settings.family.stacked_names})
    entries = tensors.closest((tensors.table(config, layout) for layout in layouts), found)
    backbone = tensors.to_weights(found, entries, folder, settings.family.norm_offset)
    drafter = nemotron.read(folder, settings, backbone)
    configs = published.from_folder(folder)
    # As in transformers, a folder with no file for them may have its settings in config.json.
    sampling = sampling_defaults.from_generation(
        configs[published.GENERATION] or configs[published.CONFIG]
    )
    return StoredModel(
        config, backbone, read_tokenizer(folder), drafter, sampling, published=configs
    )


def shards(folder: Path) -> list[Path]:
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        index = files.read_json(folder / "model.safetensors.index.json", optional=True)
        names = sorted(set(index.get("weight_map", {}).values()))
    if not names:
        raise UsageError(f"{folder} has no model.safetensors; pickled weights are never loaded")
    return [folder / name for name in names]


def read_tensors(folder: Path) -> dict[str, Deferred]:
    return {
        EXPERT_STACK.sub(r"\1.weight", name): tensor
        for shard in shards(folder)
        for name, tensor in open_safetensors(shard)[0].items()
        if not name.endswith("rotary_emb.inv_freq")
    }


def _text_model_tensors(found: Mapping[str, Deferred], where: Path) -> dict[str, Deferred]:
    def renamed(name: str) -> str:
        for pattern, start in TEXT_MODEL.items():
            name = re.sub(pattern, start, name)
        return name

    kept = {renamed(name): found[name] for name in found if not VISION_TENSOR_PATTERN.match(name)}
    if left_out := len(found) - len(kept):
        log.info("Only the text model is loaded: %d tensors of %s are for images", left_out, where)
    return kept
