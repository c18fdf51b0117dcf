"""Finds out what kind of thing a model's name points at, and reads it."""

import dataclasses
from pathlib import Path
from typing import Literal

from tidar_jax.checkpoints import drafter_file, hf_config, huggingface
from tidar_jax.checkpoints.stored import RUN_CONFIG, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig

SHIPPED_DRAFTERS = Path(__file__).parents[1] / "drafters"


def read_model(source: str | Path, drafter: str | Path | None = None) -> StoredModel:
    """Reads a hub name, a Hugging Face folder, an export or a run. `drafter` replaces its own."""
    folder, kind = Path(source).expanduser(), _kind(source)
    attached = None if drafter is None else drafter_file.read(Path(drafter).expanduser())
    if kind == "drafter run":
        own = drafter_file.read(folder)
        model, attached = read_model(own.backbone), attached or own
    elif kind == "joint run":
        from tidar_jax.checkpoints import run  # Orbax takes seconds to import

        model = run.read(folder)
    else:
        folder = huggingface.download(str(source)) if kind == "name" else folder
        model = huggingface.read(folder)
        if attached is None and (folder / drafter_file.IN_EXPORT).exists():
            attached = drafter_file.read(folder / drafter_file.IN_EXPORT)

    if attached is None:
        return model
    if attached.fingerprint != model.fingerprint():
        raise UsageError(
            f"the drafter was trained for another backbone: {attached.backbone}, "
            "with other weights than these"
        )
    return dataclasses.replace(model, drafter=attached.drafter)


def with_shipped_drafter(model: StoredModel) -> StoredModel:
    """A model with no drafter gets the package's, if that was trained for these very weights."""
    if model.drafter is None:
        for shipped in map(drafter_file.read, SHIPPED_DRAFTERS.glob("*.safetensors")):
            if shipped.fingerprint == model.fingerprint():
                return dataclasses.replace(model, drafter=shipped.drafter)
    return model


def read_architecture(source: str) -> BackboneConfig:
    """What `read_model` would find, without reading or downloading a weight."""
    folder, kind = Path(source).expanduser(), _kind(source)
    if kind == "drafter run":
        return read_architecture(drafter_file.read(folder).backbone)
    if kind == "joint run":
        from tidar_jax.checkpoints import run

        return run.read_module(folder).config
    if kind == "name":
        folder = huggingface.download(source, huggingface.CONFIG_FILES)
    return hf_config.read_config(folder)


def _kind(source: str | Path) -> Literal["name", "folder", "drafter run", "joint run"]:
    folder = Path(source).expanduser()
    if folder.is_file():
        raise UsageError(f"{source} is a file; a model is a folder or a Hugging Face name")
    if not folder.exists():
        return "name"
    if (folder / "config.json").exists():
        return "folder"
    if (folder / drafter_file.FILE_NAME).exists():
        return "drafter run"
    if (folder / RUN_CONFIG).exists():
        return "joint run"
    raise UsageError(f"{source} has no config.json (a model) and no config.yaml (a run)")
