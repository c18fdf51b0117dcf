"""Where `tidar teach` keeps its drafters, so that `load` uses them by default.

DATA/drafters/NORMS/WEIGHTS/drafter.safetensors     the best drafter so far
                            backbone.json           a few of the backbone's weights
                            start.safetensors       the drafter that teaching starts from
                            KIND.safetensors        the last of a kind that teaching has left
                            held_out.json           which recorded conversations are held out
                            run/                    the last teaching run, as an ordinary run

NORMS is a digest that a model's quantised copies and most of its LoRAs share. WEIGHTS is a digest
of the exact weights.
"""

import contextlib
import dataclasses
import logging
from pathlib import Path

import numpy as np

from tidar_jax import files
from tidar_jax.checkpoints.drafters import drafter_file, matching
from tidar_jax.checkpoints.drafters.drafter_file import FILE_NAME, DrafterFile
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.model.host_weights import fetch, floats

log = logging.getLogger(__name__)
FORMAT_VERSION, RECORD, START = 1, "backbone.json", "start.safetensors"
SAMPLE_SIZE, MIN_SIMILARITY = 256, 0.9
FileVersions = dict[Path, tuple[int, int, int]]


def folder_for(model: StoredModel) -> Path:
    return norms_folder(model) / model.fingerprint()[:16]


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


def takes_taught_drafter(model: StoredModel) -> bool:
    return not (model.drafter_was_named or (model.drafter and model.drafter.config.trains_backbone))


def with_found_drafter(model: StoredModel) -> StoredModel:
    """Gives the model its default drafter, in the order that docs/teaching.md lists."""
    if not takes_taught_drafter(model):
        return model
    return _first_usable(model, *_candidates(model)) or matching.with_shipped_drafter(model)


def set_aside_path(folder: Path, kind: str) -> Path:
    return folder / f"{kind}.safetensors"


def with_drafter_of_kind(model: StoredModel, kind: str) -> StoredModel:
    """The model with its default drafter, unless that is of another kind and one of this kind was
    taught for it. A taught drafter that is not the best is kept, but not used by default."""
    found = with_found_drafter(model)
    if model.drafter_was_named or (found.drafter and found.drafter.config.kind == kind):
        return found
    folder = folder_for(model)
    for path in filter(Path.exists, (set_aside_path(folder, kind), folder / START)):
        if drafter_file.read(path).drafter.config.kind == kind:
            log.info("Using the drafter %s", path)
            return with_drafter_at(model, path)
    return found


def file_versions(folder: Path) -> FileVersions:
    """The drafters under a `norms_folder`, each with a value that changes when it is rewritten."""
    versions = {}
    for path in folder.glob(f"*/{FILE_NAME}"):
        with contextlib.suppress(OSError):  # it has just been deleted
            status = path.stat()
            versions[path] = (status.st_ino, status.st_size, status.st_mtime_ns)
    return versions


def preferred_file(model: StoredModel) -> Path | None:
    """The taught drafter that `with_found_drafter` tries first."""
    return next((folder / FILE_NAME for folder in _candidates(model)), None)


def with_drafter_at(model: StoredModel, path: Path) -> StoredModel:
    file = drafter_file.read(path)
    if problem := matching.mismatch(model, file):
        raise UsageError(f"{path} was trained for another backbone, {problem}")
    return dataclasses.replace(model, drafter=file.drafter)


def _first_usable(model: StoredModel, *folders: Path) -> StoredModel | None:
    for path in (folder / FILE_NAME for folder in folders):
        try:
            found = with_drafter_at(model, path)
        except (UsageError, OSError) as error:
            log.warning("The taught drafter %s is not used: %s", path, error)
        else:
            log.info("Drafting with %s", path)
            return found
    return None


def _candidates(model: StoredModel) -> list[Path]:
    """Returns the model's folder, its LoRA base's, and those of quantised copies, newest first."""
    paths = sorted(
        norms_folder(model).glob(f"*/{FILE_NAME}"), key=lambda path: -path.stat().st_mtime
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


def norms_folder(model: StoredModel) -> Path:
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
