"""Matches drafters to models. A drafter cannot change the output, so any that fits is allowed."""

import dataclasses
import hashlib
import json
import logging
import warnings
from pathlib import Path

import jax

from tidar_jax.checkpoints.drafters import drafter_file
from tidar_jax.checkpoints.drafters.drafter_file import DrafterFile
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.model.host_weights import is_weight

log = logging.getLogger(__name__)
SHIPPED_FOLDER = Path(__file__).parents[2] / "drafters"
SHIPPED = {
    "ed735e5b2d057295": "smollm2-135m-instruct.safetensors",
    "2a3634385ac13e02": "smollm2-1.7b-instruct.safetensors",
}
"""The keys are the start of each backbone's `norms_fingerprint`, which quantised copies share."""


def shipped_for(model: StoredModel) -> Path | None:
    name = SHIPPED.get((model.base or model).norms_fingerprint()[:16])
    return SHIPPED_FOLDER / name if name else None


def with_shipped_drafter(model: StoredModel) -> StoredModel:
    if model.drafter is None and (path := shipped_for(model)):
        model = dataclasses.replace(model, drafter=drafter_file.read(path).drafter)
    if model.base and model.drafter:
        log.info("A drafter that was trained for the LoRA's base may have fewer drafts accepted")
    return model


def file_for(model: StoredModel, drafter: StoredDrafter, backbone: str) -> DrafterFile:
    return DrafterFile(drafter, backbone, model.fingerprint(), _vocabulary_digest(model))


def attach(model: StoredModel, file: DrafterFile) -> StoredModel:
    if file.fingerprint != model.fingerprint():
        if problem := mismatch(model, file):
            raise UsageError(
                f"the drafter was trained for another backbone, {file.backbone}, {problem}"
            )
        warnings.warn(
            f"the drafter was trained for {file.backbone}, with other weights than these: "
            "the output is unaffected, but fewer drafts may be accepted",
            stacklevel=1,
        )
    return dataclasses.replace(model, drafter=file.drafter)


def mismatch(model: StoredModel, file: DrafterFile) -> str | None:
    """Why the drafter cannot run on this model, as a clause for a message, or None if it can."""
    drafter, config = file.drafter, model.config
    if not drafter.config.fits_depth(config):
        return "which has more layers"
    if drafter.shortlist is not None and drafter.shortlist.max() >= config.vocab_size:
        return "which has a larger vocabulary"
    wanted = drafter.config.weight_specs(config)
    expected_shapes, stored_shapes = (
        jax.tree.map(lambda w: w.shape, tree, is_leaf=is_weight)
        for tree in (wanted, drafter.weights)
    )
    if expected_shapes != stored_shapes:
        return "which has other shapes"
    vocabularies = {file.vocabulary, _vocabulary_digest(model)} - {None}
    return "which has another tokenizer" if len(vocabularies) > 1 else None


def _vocabulary_digest(model: StoredModel) -> str | None:
    """Hashes tokens from the middle, since fine-tunes and GGUF files rename those at either end."""
    if model.tokenizer is None:
        return None
    first = 1 << max(model.config.vocab_size.bit_length() - 2, 0)
    tokens = list(map(model.tokenizer.backend.id_to_token, range(first, first + min(first, 256))))
    return hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:16]
