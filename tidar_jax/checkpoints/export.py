"""Writes a model for other programs, as an ordinary AR model with its drafter beside it. It
can also write the drafter alone, as their draft model."""

import dataclasses
import uuid
from pathlib import Path

from tidar_jax import buckets, files
from tidar_jax.checkpoints.drafters import draft_model, drafter_file, matching, taught
from tidar_jax.checkpoints.gguf import gguf_export, gguf_model, head_order
from tidar_jax.checkpoints.huggingface import hf_export, hf_model
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.drafters.dspark import DSpark
from tidar_jax.errors import UsageError
from tidar_jax.model.quantization import check_quantization, quantized


def export(
    source: str | Path, target: Path, quantize: str | None = None, as_draft_model: bool = False
) -> Path:
    """Writes a Hugging Face folder or, with `quantize` or for a `.gguf` name, a GGUF file.

    The drafter, and without `quantize` the weights, are those that `load` has.
    Returns what it wrote.
    """
    check_quantization(quantize)
    named_gguf = target.suffix.lower() == ".gguf"
    if not buckets.is_url(target):
        return _export(source, target.resolve(), quantize, as_draft_model)
    copy = buckets.working_copy(target, user := f"exporting-{uuid.uuid4().hex}")
    parts = [copy, *[drafter_file.beside_gguf(copy)] * (named_gguf and not as_draft_model)]
    for path in filter(buckets.is_nonempty, parts):
        raise UsageError(f"{buckets.display_path(path)} already holds something; give a new name")
    try:
        written = _export(source, copy, quantize, as_draft_model)
        for path in reversed(parts):
            buckets.push(path)
        return written
    finally:
        buckets.drop_copies(user)


def _export(source: str | Path, target: Path, quantize: str | None, as_draft_model: bool) -> Path:
    write_folder = draft_model.write_folder if as_draft_model else _write_folder
    write_gguf = draft_model.write_gguf if as_draft_model else _write_gguf
    if target.suffix.lower() == ".gguf":
        for path in filter(Path.exists, (target, drafter_file.beside_gguf(target))):
            raise UsageError(f"{path} already exists; give a new name")
        model = _read(source, as_draft_model)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_gguf(model, target, quantize)
        return target
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UsageError(f"{target} already holds something; give a new or empty folder")
    model = _read(source, as_draft_model)
    name = f"model-{quantize}.gguf" if quantize else ""
    with files.new_folder(target) as partial:
        if quantize:
            write_gguf(model, partial / name, quantize)
        else:
            write_folder(model, partial)
    return target / name


def _read(source: str | Path, as_draft_model: bool) -> StoredModel:
    model = read_model(source)
    if as_draft_model:
        return taught.with_drafter_of_kind(model, DSpark.kind)
    return taught.with_found_drafter(model)


def _write_folder(model: StoredModel, folder: Path) -> None:
    hf_export.write(head_order.reordered(model, tiled=False), folder)
    if model.drafter:
        path = folder / drafter_file.IN_EXPORT
        path.parent.mkdir()
        contents = matching.file_for(hf_model.read(folder), model.drafter, "this export")
        drafter_file.write(path, contents, dtype=None)


def _write_gguf(model: StoredModel, path: Path, quantize: str | None) -> None:
    model = head_order.for_gguf(model)
    backbone = quantized(model.backbone, model.config, quantize)
    with files.replacing(path) as partial:
        gguf_export.write(dataclasses.replace(model, backbone=backbone), partial)
        if model.drafter:
            contents = matching.file_for(gguf_model.read(partial), model.drafter, "this export")
            drafter_file.write(drafter_file.beside_gguf(path), contents, dtype=None)
