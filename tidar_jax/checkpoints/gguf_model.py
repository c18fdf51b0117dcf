"""Reads a GGUF file of a Llama, Qwen2 or Qwen3 model."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from flax import traverse_util

from tidar_jax import files
from tidar_jax.checkpoints import gguf_config, gguf_file, sampling_defaults
from tidar_jax.checkpoints.gguf_file import Tensor
from tidar_jax.checkpoints.hf_config import EXPORT_VERSION
from tidar_jax.checkpoints.huggingface import tensor_table
from tidar_jax.checkpoints.stored import DTYPES, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred, floats
from tidar_jax.model.rounding import rounded
from tidar_jax.text import gguf_tokenizer

EMBEDDING, READOUT, ROPE = "token_embd.weight", "output.weight", "rope_freqs.weight"
PROJECTIONS = {
    **{"query": "attn_q", "key": "attn_k", "value": "attn_v", "output": "attn_output"},
    **{"gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"},
}
VERSION_KEY = "tidar.format_version"
ROTATED = ("attn_q", "attn_k")


def read(path: Path) -> StoredModel:
    metadata, tensors = gguf_file.read(path)
    config, backbone = _config(path, metadata, tensors), {}
    kinds = {tensor.type.name for tensor in tensors.values() if len(tensor.shape) == 2}
    for theirs, (ours, shape) in gguf_table(config).items():
        if (tensor := tensors.pop(theirs, None)) is None:
            raise UsageError(f"{path} has no {theirs}")
        if tensor.shape != shape:
            raise UsageError(f"{theirs} has shape {tensor.shape}, and {path} implies {shape}")
        order = row_order(metadata["general.architecture"], theirs, config, shape[0])
        backbone[ours] = _deferred(theirs, tensor, None if order is None else np.argsort(order))
    if unused := [name for name in tensors if name != ROPE]:
        raise UsageError(f"{path} has {unused[0]}, which is not implemented")
    if others := sorted(kinds - {*DTYPES, *BLOCK_FORMATS}):
        warnings.warn(
            f"the {', '.join(others)} weights of {path.name} are converted to 8 bits, which is "
            "slow and takes more memory; Q4_K_M, Q5_K_M, Q6_K and Q8_0 files load as they are",
            stacklevel=1,
        )
    tokenizer, sampling = gguf_tokenizer.read(metadata, path), sampling_defaults.from_gguf(metadata)
    weights = traverse_util.unflatten_dict(backbone, "/")
    return StoredModel(config, weights, tokenizer, sampling_defaults=sampling)


def read_config(path: Path) -> BackboneConfig:
    return _config(path, *gguf_file.read(path))


def gguf_table(config: BackboneConfig) -> dict[str, tuple[str, tuple[int, ...]]]:
    """For each tensor of a GGUF file: our name for it, and its shape."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.layers)  # it has them all
    return {
        str(names.get_name(theirs, (".weight", ".bias"))): ours
        for theirs, ours in tensor_table(config).items()
    }


def row_order(family: str, name: str, config: BackboneConfig, rows: int) -> np.ndarray | None:
    """For each row of the file's tensor, which of ours it is, if they differ. In a Llama, llama.cpp
    rotates neighbouring outputs together, and we the two halves of a head."""
    if family != "llama" or name.split(".")[-2] not in ROTATED:
        return None
    return np.arange(rows).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()


def _config(path: Path, metadata: Mapping[str, Any], tensors: dict[str, Tensor]) -> BackboneConfig:
    files.check_version(metadata.get(VERSION_KEY, EXPORT_VERSION), EXPORT_VERSION, path)
    sizes = gguf_config.read_sizes(metadata, path)
    if EMBEDDING not in tensors:
        raise UsageError(f"{path} has no {EMBEDDING}")
    config = BackboneConfig(
        **sizes,
        vocab_size=tensors[EMBEDDING].shape[0],
        tied_embeddings=READOUT not in tensors,
        biases=tuple(name for name, own in PROJECTIONS.items() if f"blk.0.{own}.bias" in tensors),
        query_key_norm=metadata["general.architecture"] == "qwen3",
        end_tokens=gguf_tokenizer.end_tokens(metadata, path),
    )
    if ROPE not in tensors:
        return config
    divisors = floats(_deferred(ROPE, tensors[ROPE], None))
    if divisors.shape != (config.head_dim // 2,) or not (divisors > 0).all():
        raise UsageError(f"{path} is damaged: {ROPE} is not a factor for each rotated pair")
    return gguf_config.with_rope_divisors(config, divisors)


def _deferred(name: str, tensor: Tensor, rows: np.ndarray | None) -> Deferred:
    kind = tensor.type.name

    def read() -> np.ndarray | Quantized:
        weight = tensor.read() if rows is None else tensor.read()[rows]
        if kind not in DTYPES or len(weight.shape) == 1:  # these checks cost little
            numbers = weight.scales if isinstance(weight, Quantized) else weight
            if not np.isfinite(numbers).all():
                raise UsageError(f"{tensor.path} is damaged: {name} is not finite")
        return weight

    if kind in DTYPES:
        return Deferred(tensor.shape, np.dtype(DTYPES[kind]).name, read)
    if kind in BLOCK_FORMATS:
        return Deferred(tensor.shape, kind, read, tensor.raw)
    converted = rounded(Deferred(tensor.shape, "float32", read), "Q8_0")
    return dataclasses.replace(converted, raw=tensor.raw)
