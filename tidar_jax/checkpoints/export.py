"""Writes a model as a Hugging Face folder: an ordinary AR model, with its drafter beside it."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import traverse_util

from tidar_jax import files
from tidar_jax.checkpoints import drafter_file, hf_config, huggingface
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.errors import UsageError


def export(source: Path, folder: Path) -> None:
    """No weight is rounded, so the export decodes exactly as its source does."""
    if not source.exists():
        raise UsageError(f"there is no run at {source}")
    folder = folder.resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} already holds something; give a new or empty folder")
    model = read_model(source)
    ours = traverse_util.flatten_dict(model.backbone, sep="/")
    tensors = {
        theirs: np.ascontiguousarray(ours[name])
        for theirs, (name, _) in huggingface.tensor_table(model.config).items()
    }
    with files.new_folder(folder) as partial:
        hf_config.write_config(partial, model.config, ours["embedding"].dtype.name)
        safetensors.numpy.save_file(tensors, partial / "model.safetensors", {"format": "pt"})
        # safetensors would let only its owner read it.
        shutil.copymode(partial / "config.json", partial / "model.safetensors")
        if model.tokenizer:
            model.tokenizer.save(partial)
        if model.drafter:
            path = partial / drafter_file.IN_EXPORT
            path.parent.mkdir()
            contents = drafter_file.DrafterFile(model.drafter, "this export", model.fingerprint())
            drafter_file.write(path, contents, dtype=None)
