"""What every reader here returns: a model on the host, whose weights may still be in their file."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import safetensors

from tidar_jax.checkpoints.published import Published
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.host_weights import Deferred, fetch, is_weight
from tidar_jax.model.layer import LayerSpec
from tidar_jax.model.weights import Weights
from tidar_jax.text import markers
from tidar_jax.text.tokenizer import Tokenizer

RUN_CONFIG = "config.yaml"
RUN_VERSION: Final = 1
"""The format version of a run's config. Checkpoints are versioned in `runs/run.py`."""
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
"""The supported float types, by their names in both safetensors and GGUF files."""


@dataclass(frozen=True)
class StoredDrafter:
    config: Drafter
    weights: Weights
    shortlist: np.ndarray | None = None
    """The token ids that it may propose, if not all."""


@dataclass(frozen=True)
class StoredModel:
    config: BackboneConfig
    backbone: Weights
    tokenizer: Tokenizer | None
    drafter: StoredDrafter | None = None
    sampling_defaults: dict[str, Any] = field(default_factory=dict)
    base: "StoredModel | None" = None
    """The model that a LoRA was merged into."""
    drafter_was_named: bool = False
    """Whether the user chose the drafter, directly or by loading its run. It is never replaced."""
    published: Published = field(default_factory=dict)

    def with_all_end_tokens(self) -> "StoredModel":
        """Adds the tokenizer's end token, and those that are known by their text.

        The config's stay first, since training puts the first between documents.
        """
        if self.tokenizer is None:
            return self
        backend = self.tokenizer.backend
        added = backend.get_added_tokens_decoder()
        known = markers.end_tokens(backend.token_to_id, lambda t: t in added and added[t].special)
        more = (self.tokenizer.eos_token_id, *known)
        usable = [token for token in more if token is not None and token < self.config.vocab_size]
        ends = tuple(dict.fromkeys([*self.config.end_tokens, *usable]))
        return dataclasses.replace(self, config=dataclasses.replace(self.config, end_tokens=ends))

    def fingerprint(self) -> str:
        """Hashes a sample of each weight's values. The result does not depend on the float type."""
        return _digest(jax.tree.leaves(self.backbone, is_weight))

    def norms_fingerprint(self) -> str:
        """Hashes the matrices' shapes and the vectors' values, which quantisation preserves."""
        weights = jax.tree.leaves(self.backbone, is_weight)
        return _digest([w if len(w.shape) == 1 else np.array(w.shape) for w in weights])


def config_to_json(config: BackboneConfig) -> dict[str, Any]:
    specs = [spec.to_json() for spec in config.layer_specs]
    return dataclasses.asdict(config) | {"layer_specs": specs}


def config_from_json(fields: dict[str, Any]) -> BackboneConfig:
    """Parses a stored config. An unknown field comes from a later release and is refused, since
    ignoring it would change the model."""
    for key in fields.keys() - {known.name for known in dataclasses.fields(BackboneConfig)}:
        raise UsageError(f"the model has the setting {key}; upgrade tidar-jax")
    specs = [LayerSpec.from_json(spec) for spec in fields.get("layer_specs", ())]
    return pydantic.TypeAdapter(BackboneConfig).validate_python(fields | {"layer_specs": specs})


def _digest(weights: list[Any]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(str(weight.shape).encode() + _sample(weight))
    return digest.hexdigest()


def _sample(weight: Any) -> bytes:
    raw = weight.raw if isinstance(weight, Deferred) else None
    if len(weight.shape) == 3:  # the first row of each expert
        rows = (raw() if raw else fetch(weight))[:, 0]
        return (rows if rows.dtype == np.uint8 else rows.astype("<f4")).tobytes()
    if raw:
        rows = raw()
        return rows[:: len(rows) // 4 | 1].tobytes()
    values = fetch(weight).reshape(-1)
    return values[:: values.size // 1024 | 1].astype("<f4").tobytes()


def mapped(path: Path, dtype: Any, offset: int, shape: tuple[int, ...]) -> np.ndarray:
    """Memory-maps part of a file. It stays in memory only while the array is alive."""
    return np.asarray(np.memmap(path, dtype, "r", offset, shape))


def open_safetensors(
    path: Path, more_dtypes: Mapping[str, Any] | None = None
) -> tuple[dict[str, Deferred], dict[str, Any]]:
    """Returns a file's tensors, to be read lazily, and its metadata."""
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            metadata = checked.metadata() or {}
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged or cut short: {error}") from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    tensors, dtypes = {}, {**DTYPES, "I32": np.int32, **(more_dtypes or {})}
    for name, entry in header.items():
        if not (dtype := dtypes.get(entry["dtype"])):
            raise UsageError(f"{name} has dtype {entry['dtype']}, which is not implemented")
        shape, offset = tuple(entry["shape"]), start + entry["data_offsets"][0]
        read = functools.partial(mapped, path, dtype, offset, shape)
        tensors[name] = Deferred(shape, np.dtype(dtype).name, read)
    return tensors, metadata
