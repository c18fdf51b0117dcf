"""Where `tidar teach` keeps its drafters, so that `load` uses them by default.

DATA/drafters/NORMS/WEIGHTS/drafter.safetensors     the best drafter so far
                            backbone.json           a few of the backbone's weights
                            start.safetensors       the drafter that teaching starts from
                            run/                    the last teaching run, as an ordinary run

NORMS is a digest that a model's quantised copies and most of its LoRAs share. WEIGHTS is a digest
of the exact weights.
"""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from tidar_jax import files
from tidar_jax.checkpoints.drafters import drafter_file, matching
from tidar_jax.checkpoints.drafters.drafter_file import FILE_NAME, DrafterFile
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.model.host_weights import fetch, floats

log = logging.getLogger(__name__)
FORMAT_VERSION, RECORD = 1, "backbone.json"
SAMPLE_SIZE, MIN_SIMILARITY = 256, 0.9


def folder_for(model: StoredModel) -> Path:
    return _norms_folder(model) / model.fingerprint()[:16]


def store(model: StoredModel, file: DrafterFile) -> Path:
    folder = folder_for(model)
    record = {"format_version": FORMAT_VERSION, "is_lora": bool(model.base)}
    files.write_json(folder / RECORD, record | {"sample": _sample(model).tolist()})
    drafter_file.write(folder / FILE_NAME, file)
    return folder / FILE_NAME


def is_damaged(folder: Path) -> bool:
    """Whether the folder holds a drafter that cannot be read. A drafter from a later release raises
    an error, so that teaching does not replace it."""
    try:
        drafter_file.read(folder)
    except UsageError as error:
        if str(error).endswith("upgrade tidar-jax"):
            raise
        return (folder / FILE_NAME).exists()
    return False


def with_found_drafter(model: StoredModel) -> StoredModel:
    """Gives the model its default drafter, in the order that docs/teaching.md lists."""
    if model.drafter_was_named or (model.drafter and model.drafter.config.trains_backbone):
        return model
    found = _first_usable(model, *_candidates(model))
    return (
        dataclasses.replace(model, drafter=found) if found else matching.with_shipped_drafter(model)
    )


def _first_usable(model: StoredModel, *folders: Path) -> StoredDrafter | None:
    for path in (folder / FILE_NAME for folder in folders):
        try:
            file = drafter_file.read(path)
            problem = matching.mismatch(model, file)
        except (UsageError, OSError) as error:
            problem = str(error)
        if not problem:
            log.info("Drafting with %s", path)
            return file.drafter
        log.warning("The taught drafter %s is not used: %s", path, problem)
    return None


def _candidates(model: StoredModel) -> list[Path]:
    """Returns the model's folder, its LoRA base's, and those of quantised copies, newest first."""
    paths = sorted(
        _norms_folder(model).glob(f"*/{FILE_NAME}"), key=lambda path: -path.stat().st_mtime
    )
    if not (folders := [path.parent for path in paths]):
        return []
    if model.drafter:
        return [folder for folder in folders if folder == folder_for(model)]
    exact = [folder_for(candidate) for candidate in (model, model.base) if candidate]
    stored = [candidate for candidate in exact if candidate in folders]
    # What looks like a copy may be a merged fine-tune, so its drafter never replaces another.
    if matching.shipped_for(model):
        return stored
    return stored + [
        candidate
        for candidate in folders
        if candidate not in exact and _is_copy(candidate, model.base or model)
    ]


def _is_copy(folder: Path, model: StoredModel) -> bool:
    """Whether the folder's backbone is a copy of this model, perhaps quantised. Untrained models
    also have equal norms, so a sample of other weights must be similar too."""
    try:
        record = files.read_json(folder / RECORD)
        files.check_version(record.get("format_version"), FORMAT_VERSION, folder)
    except (UsageError, OSError) as error:
        log.warning("The taught drafter in %s is not used: %s", folder, error)
        return False
    return not record["is_lora"] and float(_sample(model) @ record["sample"]) >= MIN_SIMILARITY


def _norms_folder(model: StoredModel) -> Path:
    return files.data_folder() / "drafters" / (model.base or model).norms_fingerprint()[:16]


def _sample(model: StoredModel) -> np.ndarray:
    """Returns a few weights of the first layer, as a vector of unit length."""
    layer = model.backbone["layer_0"]
    # A layer of experts has no `down`, and a recurrent layer has no `output`.
    matrix = next(layer[name] for name in ("down", "output", "mixer_out") if name in layer)
    rows = floats(fetch(matrix)[:SAMPLE_SIZE]).astype(np.float32)
    values = (
        rows[:, :SAMPLE_SIZE].diagonal()
        if min(rows.shape) >= SAMPLE_SIZE
        else rows.ravel()[:SAMPLE_SIZE]
    )
    return values / (np.linalg.norm(values) or 1)
