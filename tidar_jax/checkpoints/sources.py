"""Finds out what kind of thing a model's name points at, and reads it."""

import re
from pathlib import Path
from typing import Literal

from tidar_jax.checkpoints import (
    drafter_file,
    drafters,
    gguf_file,
    gguf_model,
    hf_config,
    hub,
    huggingface,
)
from tidar_jax.checkpoints.stored import RUN_CONFIG, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig

Kind = Literal["name", "folder", "gguf", "drafter run", "joint run"]


def read_model(source: str | Path, drafter: str | Path | None = None) -> StoredModel:
    """Reads a hub name, a folder, a GGUF file, an export or a run. `drafter` replaces its own."""
    folder, kind = Path(source).expanduser(), kind_of(source)
    attached = None if drafter is None else drafter_file.read(Path(drafter).expanduser())
    exported = None
    if kind == "drafter run":
        own = drafter_file.read(folder)
        model, attached = read_model(own.backbone), attached or own
    elif kind == "joint run":
        from tidar_jax.checkpoints import run  # Orbax takes seconds to import

        model = run.read(folder)
    elif kind == "gguf":
        path = gguf_path(source)
        model, exported = gguf_model.read(path), drafter_file.beside_gguf(path)
    else:
        folder = hub.download(str(source)) if kind == "name" else folder
        model, exported = huggingface.read(folder), folder / drafter_file.IN_EXPORT
    if attached is None and exported and exported.exists():
        attached = drafter_file.read(exported)
    return model if attached is None else drafters.attach(model, attached)


def read_architecture(source: str) -> BackboneConfig:
    """What `read_model` would find, without reading a weight. Only a GGUF file downloads whole."""
    folder, kind = Path(source).expanduser(), kind_of(source)
    if kind == "drafter run":
        return read_architecture(drafter_file.read(folder).backbone)
    if kind == "joint run":
        from tidar_jax.checkpoints import run

        return run.read_module(folder).config
    if kind == "gguf":
        return gguf_model.read_config(gguf_path(source))
    if kind == "name":
        folder = hub.download(source, huggingface.CONFIG_FILES)
    return hf_config.read_config(folder)


def gguf_path(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return next(path.glob("*.gguf"))
    return path if path.exists() else hub.download_gguf(*str(source).split(":"))


def kind_of(source: str | Path) -> Kind:
    folder = Path(source).expanduser()
    if folder.is_file():
        if gguf_file.is_gguf(folder):
            return "gguf"
        raise UsageError(
            f"{source} is a file; a model is a folder, a GGUF file or a Hugging Face name"
        )
    if not folder.exists():
        if folder.suffix.lower() == ".gguf":
            raise UsageError(f"there is no file at {source}; one on the hub is owner/repo:Q4_K_M")
        return "gguf" if re.fullmatch(r"[\w.-]+/[\w.-]+:[\w.-]*", str(source)) else "name"
    if (folder / "config.json").exists():
        return "folder"
    if (folder / drafter_file.FILE_NAME).exists():
        return "drafter run"
    if (folder / RUN_CONFIG).exists():
        return "joint run"
    if len(inside := sorted(folder.glob("*.gguf"))) == 1:
        return "gguf"
    if inside:
        raise UsageError(f"{source} is a folder of GGUF files; name one, such as {inside[0]}")
    raise UsageError(f"{source} has no config.json (a model) and no config.yaml (a run)")
