"""Finds out what kind of thing a model's name points at, and reads it."""

import dataclasses
from pathlib import Path

from tidar_jax.checkpoints import drafter_file, huggingface
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.errors import UsageError


def read_model(source: str | Path, drafter: str | Path | None = None) -> StoredModel:
    """Reads a hub name, a Hugging Face folder or a run folder. `drafter` replaces its own."""
    folder = Path(source).expanduser()
    attached = None if drafter is None else drafter_file.read(Path(drafter).expanduser())
    if folder.is_file():
        raise UsageError(f"{source} is a file; a model is a folder or a Hugging Face name")
    if not folder.exists():
        model = huggingface.read(huggingface.download(str(source)))
    elif (folder / "config.json").exists():
        model = huggingface.read(folder)
    elif (folder / drafter_file.FILE_NAME).exists():
        own = drafter_file.read(folder)
        model, attached = read_model(own.backbone), attached or own
    elif (folder / "config.yaml").exists():
        from tidar_jax.checkpoints import run  # Orbax takes seconds to import

        model = run.read(folder)
    else:
        raise UsageError(f"{source} has no config.json (a model) and no config.yaml (a run)")

    if attached is None:
        return model
    if attached.fingerprint != model.fingerprint():
        raise UsageError(
            f"the drafter was trained for another backbone: {attached.backbone}, "
            "with other weights than these"
        )
    return dataclasses.replace(model, drafter=attached.drafter)
