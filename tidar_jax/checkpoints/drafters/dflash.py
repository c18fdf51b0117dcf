"""Reads a published DFlash checkpoint as the drafter of a model."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tidar_jax import files
from tidar_jax.checkpoints import tensors
from tidar_jax.checkpoints.families import LLAMA_NAMES
from tidar_jax.checkpoints.huggingface import hf_config, hf_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.dflash import PREFIX, DFlash
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import MAX_DRAFT_LEN, BackboneConfig
from tidar_jax.model.host_weights import embedding_of

ARCHITECTURE = "DFlashDraftModel"
NAMES = {**LLAMA_NAMES, "layer": "layers.{}", "final_norm": "norm"}
LOOKUP_MATCH = 12
"""The shortest match at which prompt lookup is preferred to this drafter in a chain."""


class Settings(BaseModel, extra="forbid", allow_inf_nan=False):
    """The keys of `dflash_config`, which may also be at the top level of the config."""

    mask_token_id: NonNegativeInt
    num_target_layers: PositiveInt
    target_layer_ids: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    block_size: int = Field(default=16, ge=2)
    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    is_causal: Literal[False] | None = None
    final_logit_softcapping: Literal[0] | None = None


def read_config(folder: Path) -> tuple[DFlash, Settings]:
    raw = files.read_json(folder / "config.json")
    if (architectures := raw.pop("architectures", None)) != [ARCHITECTURE]:
        raise UsageError(
            f"{folder} has the architectures {architectures}; a drafter has {ARCHITECTURE}"
        )
    top_level = {key: raw.pop(key) for key in Settings.model_fields if key in raw}
    nested = raw.pop("dflash_config", None) or {}
    options = validated(
        Settings, top_level | nested if isinstance(nested, dict) else nested, "dflash_config: "
    )
    where = "the drafter's config.json"
    settings = hf_config.settings_of(raw | {"model_type": "qwen3"}, where)
    network = hf_config.backbone_of(settings, where)
    if network.layer_specs:
        raise UsageError(f"{where} has sliding_attention in layer_types, which is not implemented")
    changes: dict[str, Any] = {"embedding_scale": options.input_embedding_scale, "end_tokens": ()}
    network = dataclasses.replace(network, tied_embeddings=True, **changes)
    targets = options.target_layer_ids or _default_target_layers(
        network.layers, options.num_target_layers
    )
    drafter = DFlash(
        draft_len=min(options.block_size, MAX_DRAFT_LEN),
        lookup_match=LOOKUP_MATCH,
        acceptance=1.0,
        network=network,
        target_layers=tuple(targets),
    )
    return drafter, options


def read(folder: Path, model: StoredModel) -> StoredDrafter:
    config, options = read_config(folder)
    _check_fit(config, options, model.config)
    width, entries = config.network.width, tensors.table(config.network, NAMES)
    del entries[f"{NAMES['embedding']}.weight"]  # it uses the model's embedding and readout
    entries["fc.weight"] = tensors.Entry({"join": (width, len(config.target_layers) * width)})
    entries["hidden_norm.weight"] = tensors.Entry({"join_norm": (width,)})
    found = tensors.to_weights(hf_model.read_tensors(folder), entries, folder)
    found["final_norm"] = np.asarray(found["final_norm"], np.float32) * options.output_multiplier
    weights = {name if name.startswith("join") else PREFIX + name: found[name] for name in found}
    return StoredDrafter(
        config, weights | {"masks": embedding_of(model.backbone, options.mask_token_id)}
    )


def _default_target_layers(layers: int, target_layers: int) -> list[int]:
    """Returns DFlash's default target layers: one per drafter layer, evenly spaced from the second
    layer to the third last."""
    if layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (layers - 1)) for index in range(layers)]


def _check_fit(config: DFlash, options: Settings, model: BackboneConfig) -> None:
    sizes = {
        "hidden_size": (config.network.width, model.width),
        "num_target_layers": (options.num_target_layers, model.layers),
        "vocab_size": (config.network.vocab_size, model.vocab_size),
    }
    for key, (wanted, found) in sizes.items():
        if wanted != found:
            raise UsageError(
                f"the drafter was trained for another backbone: its {key} is {wanted}, and the "
                f"model has {found}"
            )
    if not {*config.target_layers} <= {*range(model.layers)}:
        raise UsageError(f"the model has no layers for target_layer_ids {config.target_layers}")
    if options.mask_token_id >= model.vocab_size:
        raise UsageError(f"the model has no token for mask_token_id {options.mask_token_id}")
