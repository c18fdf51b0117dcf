"""A trained drafter as one safetensors file, which also records the backbone that it belongs to."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util

from tidar_jax import files
from tidar_jax.checkpoints.gguf import gguf_file
from tidar_jax.checkpoints.stored import (
    StoredDrafter,
    open_safetensors,
)
from tidar_jax.drafters import descriptions
from tidar_jax.errors import UsageError

FORMAT_VERSION = 1
FILE_NAME = "drafter.safetensors"
# It is in a subfolder, since some loaders read every safetensors file next to the model's.
IN_EXPORT = f"tidar/{FILE_NAME}"


def beside_gguf(path: Path) -> Path:
    """Returns a GGUF export's drafter path: a separate file, as llama.cpp refuses extra tensors."""
    return path.with_suffix(f".{FILE_NAME}")


class DrafterFile(NamedTuple):
    drafter: StoredDrafter
    backbone: str
    """A hub name or an absolute path."""
    fingerprint: str
    vocabulary: str | None = None
    """A digest of the backbone's tokenizer. Older files have none."""


def write(path: Path, contents: DrafterFile, dtype: Any = jnp.bfloat16) -> None:
    """Writes the file, with weights cast to `dtype` if given. The cast can change a draft, but
    never the output."""
    drafter = contents.drafter
    flat = traverse_util.flatten_dict(drafter.weights, sep="/")
    tensors = {name: np.ascontiguousarray(weight, dtype) for name, weight in flat.items()}
    if drafter.shortlist is not None:
        tensors["shortlist"] = drafter.shortlist
    description = {
        "format_version": FORMAT_VERSION,
        "config": descriptions.describe(drafter.config),
        "backbone": contents.backbone,
        "fingerprint": contents.fingerprint,
        "vocabulary": contents.vocabulary,
    }
    with files.replacing(path) as partial:
        partial.write_bytes(safetensors.numpy.save(tensors, {"drafter": json.dumps(description)}))


def read(path: Path) -> DrafterFile:
    """Reads a drafter from its file, or from a run folder that holds one."""
    path = path / FILE_NAME if path.is_dir() else path
    if not path.exists():
        raise UsageError(f"there is no drafter at {path}")
    if gguf_file.is_gguf(path):
        raise UsageError(
            f"{path} is a GGUF file, which cannot be given as the drafter; "
            "a prediction head is read only from its model's own file"
        )
    unread, metadata = open_safetensors(path)
    if "drafter" not in metadata:
        raise UsageError(f"{path} is not a drafter")
    description = json.loads(metadata["drafter"])
    files.check_version(description["format_version"], FORMAT_VERSION, path)
    tensors = {name: np.array(tensor) for name, tensor in unread.items()}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise UsageError(f"{path} is damaged: it has weights that are not finite")
    shortlist = tensors.pop("shortlist", None)
    weights = traverse_util.unflatten_dict(tensors, "/")
    drafter = StoredDrafter(
        descriptions.from_description(description["config"]), weights, shortlist
    )
    return DrafterFile(
        drafter, description["backbone"], description["fingerprint"], description.get("vocabulary")
    )
