"""Weights in host memory. Weights from a file are read lazily, one at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tidar_jax.kernels.quantized import Quantized
from tidar_jax.model.weights import Weights


@dataclass(frozen=True)
class Deferred:
    """A lazily read tensor. It uses memory only while the result of `read` is alive."""

    shape: tuple[int, ...]
    format: str
    """A dtype's name, or a block format's."""
    read: Callable[[], np.ndarray | Quantized]
    raw: Callable[[], np.ndarray] | None = None
    """Returns rows for a fingerprint more cheaply than `read`, such as a quantised file's bytes."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(floats(self), dtype, copy=copy)


HostWeight = np.ndarray | Quantized | Deferred


def is_weight(node: Any) -> bool:
    """An `is_leaf` for `jax.tree`, which would otherwise descend into a quantised matrix."""
    return not isinstance(node, dict)


def format_of(weight: Any) -> str:
    return weight.dtype.name if hasattr(weight, "dtype") else weight.format


def fetch(weight: Any) -> Any:
    return weight.read() if isinstance(weight, Deferred) else weight


def floats(weight: HostWeight) -> np.ndarray:
    weight = fetch(weight)
    return np.asarray(weight.dequantize() if isinstance(weight, Quantized) else weight)


def mean_mask(backbone: Weights, count: int = 1) -> np.ndarray:
    """Neutral initial mask embeddings: the mean of all token embeddings."""
    return np.tile(np.mean(floats(backbone["embedding"]), axis=0, dtype=np.float32), (count, 1))


def embedding_of(backbone: Weights, token: Any) -> np.ndarray:
    """One token's embedding, as the mask embedding of a model that has a mask token."""
    return floats(fetch(backbone["embedding"])[[token]]).astype(np.float32)


def shortlist_weights(backbone: Weights, token_ids: np.ndarray) -> Weights:
    """The rows of the output matrix that a drafter predicts over."""
    readout = backbone["readout" if "readout" in backbone else "embedding"]
    return {"token_ids": token_ids.astype(np.int32), "readout": fetch(readout)[token_ids]}
