"""Reads a published DFlash or DSpark checkpoint as the drafter of a model."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from tidar_jax import files
from tidar_jax.checkpoints import tensors
from tidar_jax.checkpoints.families import LLAMA_NAMES
from tidar_jax.checkpoints.huggingface import hf_config, hf_model
from tidar_jax.checkpoints.huggingface.hf_config import EXPORT_VERSION
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.dflash import PREFIX, DFlash
from tidar_jax.drafters.dspark import DSpark
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.config import MAX_DRAFT_LEN, BackboneConfig
from tidar_jax.model.host_weights import Deferred, embedding_of, fetch, floats

DFLASH, DSPARK = "DFlashDraftModel", "Qwen3DSparkModel"
NAMES = {**LLAMA_NAMES, "layer": "layers.{}", "final_norm": "norm"}
HF_NAMES = {
    "join": "fc.weight",
    "join_norm": "hidden_norm.weight",
    "markov_embedding": "markov_head.markov_w1.weight",
    "markov_readout": "markov_head.markov_w2.weight",
    "confidence": "confidence_head.proj.weight",
    "confidence_bias": "confidence_head.proj.bias",
}
"""The tensors that an ordinary model does not have."""
COPIES = {"embed_tokens.weight": "embedding", "lm_head.weight": "readout"}
"""DSpark's checkpoints may hold frozen copies of these matrices of the model."""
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


class DSparkSettings(Settings):
    """Here `block_size` counts the drafts, since the anchor's slot gives one too."""

    target_layer_ids: list[NonNegativeInt] = Field(min_length=1)
    block_size: PositiveInt = 7
    output_multiplier: float = Field(default=1.0, ge=1, le=1)
    markov_rank: PositiveInt
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False
    sample_from_anchor: Literal[True] = True
    projector_type: Literal["dspark"] = "dspark"
    draft_vocab_size: PositiveInt | None = None


ARCHITECTURES: dict[str, type[Settings]] = {
    DFLASH: Settings,
    DSPARK: DSparkSettings,
    "DSparkDraftModel": DSparkSettings,
}


def read_config(folder: Path) -> tuple[DFlash, Settings]:
    raw = files.read_json(folder / "config.json")
    files.check_version(raw.get("tidar_format_version", EXPORT_VERSION), EXPORT_VERSION, folder)
    if (architectures := raw.pop("architectures", None)) not in [[name] for name in ARCHITECTURES]:
        raise UsageError(
            f"{folder} has the architectures {architectures}; a drafter has one of "
            f"{', '.join(ARCHITECTURES)}"
        )
    if "transformer_layer_config" in raw:
        raise UsageError(f"{folder} is in the format of speculators, which is not implemented")
    schema = ARCHITECTURES[architectures[0]]
    top_level = {key: raw.pop(key) for key in schema.model_fields if key in raw}
    nested = raw.pop("dflash_config", None) or {}
    options = validated(
        schema, top_level | nested if isinstance(nested, dict) else nested, "dflash_config: "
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
    shared: dict[str, Any] = {"network": network, "target_layers": tuple(targets)}
    shared |= {"lookup_match": LOOKUP_MATCH, "acceptance": 1.0}
    if not isinstance(options, DSparkSettings):
        return DFlash(min(options.block_size, MAX_DRAFT_LEN), **shared), options
    if options.draft_vocab_size not in (None, network.vocab_size):
        raise UsageError(f"{where} has a smaller draft_vocab_size, which is not implemented")
    inputs: Any = "state and token" if options.confidence_head_with_markov else "state"
    drafter = DSpark(
        min(options.block_size + 1, MAX_DRAFT_LEN),
        entry_layer=options.num_target_layers,
        mask_token=options.mask_token_id,
        markov_rank=options.markov_rank,
        confidence=inputs if options.enable_confidence_head else None,
        **shared,
    )
    return drafter, options


def table(drafter: DFlash, layer_names: Any, names: dict[str, str], gguf: bool) -> tensors.Table:
    """Lists a file's tensors. The drafter uses the model's embedding and output matrix."""
    entries = {
        name: tensors.Entry({PREFIX + path: shape for path, shape in entry.parts.items()})
        for name, entry in tensors.table(drafter.network, layer_names, gguf).items()
        if "embedding" not in entry.parts
    }
    for name, spec in drafter.weight_specs(drafter.network).items():
        if name in names:  # a file has the confidence head as a matrix of one row
            shape = (1, *spec.shape) if name == "confidence" else spec.shape
            entries[names[name]] = tensors.Entry({name: shape})
    return entries


def read(folder: Path, model: StoredModel) -> StoredDrafter:
    config, options = read_config(folder)
    _check_fit(config, options, model.config)
    found = dict(hf_model.read_tensors(folder))
    for name in COPIES.keys() & found.keys() if isinstance(config, DSpark) else ():
        _check_copy(name, found.pop(name), model)
    weights = tensors.to_weights(found, table(config, NAMES, HF_NAMES, gguf=False), folder)
    final_norm = np.asarray(weights[f"{PREFIX}final_norm"], np.float32)
    weights[f"{PREFIX}final_norm"] = final_norm * options.output_multiplier
    if not isinstance(config, DSpark):
        weights["masks"] = embedding_of(model.backbone, options.mask_token_id)
    elif config.confidence:
        weights["confidence"] = floats(weights["confidence"])[0]
    return StoredDrafter(config, weights)


def _check_copy(name: str, copy: Deferred, model: StoredModel) -> None:
    """Warns unless some rows are as close to the model's as quantisation leaves them."""
    original = model.backbone[COPIES[name] if COPIES[name] in model.backbone else "embedding"]
    if copy.shape != original.shape:
        raise UsageError(f"the drafter's {name} is {copy.shape}, and the model's {original.shape}")
    rows = np.arange(0, copy.shape[0], max(copy.shape[0] // 64, 1))
    ours, theirs = (floats(fetch(matrix)[rows]).astype(np.float32) for matrix in (original, copy))
    if np.linalg.norm(ours - theirs) > 0.25 * np.linalg.norm(ours):
        warnings.warn(
            f"the drafter's {name} differs from the model's, which is used in its place: "
            "the output is unaffected, but fewer drafts may be accepted",
            stacklevel=1,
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
