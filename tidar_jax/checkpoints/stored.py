"""What every reader here returns: a model on the host, in NumPy arrays."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import jax
import numpy as np
import safetensors

from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.weights import Weights
from tidar_jax.text.tokenizer import Tokenizer

RUN_CONFIG = "config.yaml"
RUN_VERSION: Final = 1
"""The format version of a run: its config, and its checkpoints."""


@dataclass(frozen=True)
class StoredDrafter:
    config: DrafterConfig
    weights: Weights
    shortlist: np.ndarray | None = None
    """The token ids that it may propose, if not all."""


@dataclass(frozen=True)
class StoredModel:
    config: BackboneConfig
    backbone: Weights
    tokenizer: Tokenizer | None
    drafter: StoredDrafter | None = None

    def fingerprint(self) -> str:
        """Tells backbones apart by about a thousand values from each weight, whatever its dtype."""
        digest = hashlib.sha256()
        for weight in jax.tree.leaves(self.backbone):
            spread = weight.reshape(-1)[:: weight.size // 1024 | 1]
            digest.update(str(weight.shape).encode() + spread.astype("<f4").tobytes())
        return digest.hexdigest()


def read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """A file's tensors and its metadata."""
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return {
                name: file.get_tensor(name) for name in file.offset_keys()
            }, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is damaged or cut short: {error}") from None
