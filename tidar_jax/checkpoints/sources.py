"""Detects whether a source is a hub name, a folder, a GGUF file, a LoRA or a run, and reads it."""

import contextlib
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from tidar_jax import buckets, files
from tidar_jax.checkpoints.drafters import dflash, drafter_file, matching
from tidar_jax.checkpoints.gguf import gguf_file, gguf_model
from tidar_jax.checkpoints.huggingface import hf_config, hf_model, hub, lora
from tidar_jax.checkpoints.huggingface.hub_names import NAME, require_hub_name
from tidar_jax.checkpoints.runs.checkpoint_names import split_checkpoint
from tidar_jax.checkpoints.stored import RUN_CONFIG, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.text.tokenizer import read_tokenizer

Kind = Literal["name", "folder", "gguf", "lora", "drafter run", "joint run"]


def read_model(source: str | Path, drafter: str | Path | None = None) -> StoredModel:
    """Reads anything that `load` takes. `drafter` replaces any drafter stored with the model."""
    source, checkpoint = split_checkpoint(source)
    folder, kind = _locate(source := _fetch_if_in_bucket(source), hub.MODEL)
    drafter_path = None
    if kind == "drafter run":
        model, drafter_path = read_model(_backbone_of(folder)), folder
    elif kind == "joint run":
        from tidar_jax.checkpoints.runs import run  # Orbax takes seconds to import

        model = run.read(folder, checkpoint)
    elif kind == "gguf":
        path = gguf_path(source)
        model, drafter_path = gguf_model.read(path), drafter_file.beside_gguf(path)
    elif kind == "lora" or (kind_of(source) == "folder" and _has_unmerged_lora(folder)):
        model = _read_lora(folder)
    else:
        model, drafter_path = hf_model.read(folder), folder / drafter_file.IN_EXPORT
    model = model.with_all_end_tokens()
    if drafter is not None:
        return dataclasses.replace(_with_drafter(model, drafter), drafter_was_named=True)
    model = dataclasses.replace(model, drafter_was_named=kind == "drafter run")
    if drafter_path and drafter_path.exists():
        return matching.attach(model, _read_drafter(drafter_path, checkpoint))
    return model


def read_architecture(source: str) -> BackboneConfig:
    """Returns the model's config without reading weights. Only a GGUF file is downloaded whole."""
    folder, kind = _locate(
        local := _fetch_if_in_bucket(split_checkpoint(source)[0]), hub.ARCHITECTURE
    )
    if kind == "drafter run":
        return read_architecture(_backbone_of(folder))
    if kind == "joint run":
        from tidar_jax.checkpoints.runs import run  # Orbax takes seconds to import

        return run.read_module(folder).config
    if kind == "gguf":
        return gguf_model.read_config(gguf_path(local))
    return hf_config.read_config(_base_of(folder, hub.ARCHITECTURE) if kind == "lora" else folder)


def _fetch_if_in_bucket(source: str | Path) -> str | Path:
    """Downloads a bucket source, with a GGUF file's drafter. Other sources are returned as is."""
    if not buckets.is_url(source):
        return source
    if (copy := buckets.fetched(source)).is_file():
        buckets.pull(drafter_file.beside_gguf(copy))
    return copy


def _locate(
    source: str | Path, kinds: Mapping[str, hub.DownloadSpec], revision: str | None = None
) -> tuple[Path, Kind]:
    is_name = kind_of(source) == "name"
    folder = hub.download(str(source), kinds, revision) if is_name else Path(source).expanduser()
    return folder, kind_of(folder if is_name else source)


def _backbone_of(drafter: Path) -> str:
    backbone = drafter_file.read(drafter).backbone
    if Path(backbone).resolve() == drafter.resolve():
        raise UsageError(f"{drafter} is a drafter; name its model, and give it as the drafter")
    return backbone


def _read_lora(folder: Path) -> StoredModel:
    """Merges a LoRA into its base. It uses the LoRA's tokenizer, if any, and the base's drafter."""
    base_folder = _base_of(folder, hub.MODEL)
    model, base = hf_model.read(base_folder, folder), read_model(base_folder)
    config = dataclasses.replace(model.config, end_tokens=base.config.end_tokens)
    tokenizer = read_tokenizer(folder, model.tokenizer)
    model = dataclasses.replace(model, config=config, tokenizer=tokenizer)
    return dataclasses.replace(model, drafter=model.drafter or base.drafter, base=base)


def _has_unmerged_lora(folder: Path) -> bool:
    """Whether the folder holds a LoRA together with its base's weights, and not merged weights."""
    if not all((folder / name).exists() for name in lora.FILES):
        return False
    config = files.read_json(folder / lora.CONFIG)
    name = str(config.get("base_model_name_or_path"))
    local = Path(name).expanduser()
    base = local if local.is_dir() else hub.cached_model(name, config.get("revision"))
    fingerprint = hf_model.read(folder).fingerprint()
    if base and not base.samefile(folder):
        with contextlib.suppress(UsageError):  # such as for a base in bitsandbytes' 4 bits
            return fingerprint == hf_model.read(base).fingerprint()
    raise UsageError(
        f"{folder} has both a model's weights and a LoRA, and without a copy of the LoRA's base we "
        f"cannot tell whether it is merged; move {lora.CONFIG} and {lora.WEIGHTS} to another "
        "folder, and load that one to apply the LoRA, or this one if it is merged already"
    )


def _base_of(adapter: Path, kinds: Mapping[str, hub.DownloadSpec]) -> Path:
    """Finds a LoRA's base as PEFT does: a path from the working directory, or else a hub name."""
    config = lora.read_config(adapter)
    if not (name := config.base_model_name_or_path):
        raise UsageError(f"{adapter / lora.CONFIG} has no base_model_name_or_path")
    try:
        folder, kind = _locate(name, kinds, config.revision)
    except UsageError as error:
        raise UsageError(f"the LoRA's base_model_name_or_path: {error}") from None
    if kind != "folder":
        raise UsageError(f"the LoRA's base, {name}, is not a Hugging Face model")
    return folder


def _with_drafter(model: StoredModel, source: str | Path) -> StoredModel:
    source, checkpoint = split_checkpoint(source)
    path = buckets.fetched(source)
    if not path.exists():
        require_hub_name(source, "drafter")
        path = hub.download(str(source), hub.DRAFTER)
    if (path / drafter_file.IN_EXPORT).exists():
        path /= drafter_file.IN_EXPORT
    elif (path / "config.json").exists() and not (path / drafter_file.FILE_NAME).exists():
        return dataclasses.replace(model, drafter=dflash.read(path, model))
    return matching.attach(model, _read_drafter(path, checkpoint))


def _read_drafter(path: Path, checkpoint: str | None) -> drafter_file.DrafterFile:
    if checkpoint is None:
        return drafter_file.read(path)
    from tidar_jax.checkpoints.runs import run

    return run.read_drafter(path, checkpoint)


def gguf_path(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        return next(path.glob("*.gguf"))
    return path if path.exists() else hub.download_gguf(*str(source).split(":"))


def kind_of(source: str | Path) -> Kind:
    folder = Path(split_checkpoint(source)[0]).expanduser()
    if folder.is_file():
        if gguf_file.is_gguf(folder):
            return "gguf"
        raise UsageError(
            f"{source} is a file; a model is a folder, a GGUF file or a Hugging Face name"
        )
    if not folder.exists():
        if folder.suffix.lower() == ".gguf":
            raise UsageError(f"there is no file at {source}; one on the hub is owner/repo:Q4_K_M")
        require_hub_name(source, "model or run")
        name = NAME.fullmatch(str(source))
        return "gguf" if name and name["quantization"] else "name"
    if lora.is_lora(folder):
        return "lora"
    if (folder / "config.json").exists():
        return "folder"
    if (folder / drafter_file.FILE_NAME).exists():
        return "drafter run"
    if (folder / RUN_CONFIG).exists():
        return "joint run"
    if len(gguf_files := sorted(folder.glob("*.gguf"))) == 1:
        return "gguf"
    if gguf_files:
        raise UsageError(f"{source} is a folder of GGUF files; name one, such as {gguf_files[0]}")
    raise UsageError(f"{source} has no config.json (a model) and no config.yaml (a run)")
