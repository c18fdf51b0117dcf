"""Reads a GGUF file as a model."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tidar_jax import files
from tidar_jax.checkpoints import sampling_defaults, tensors
from tidar_jax.checkpoints.families import FAMILIES, GGUF_NAMES, Family, TensorNames
from tidar_jax.checkpoints.gguf import gguf_config, gguf_file, gguf_rope
from tidar_jax.checkpoints.gguf.gguf_file import Tensor
from tidar_jax.checkpoints.huggingface.hf_config import EXPORT_VERSION
from tidar_jax.checkpoints.published import GENERATION
from tidar_jax.checkpoints.stored import DTYPES, StoredModel
from tidar_jax.errors import UsageError
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred, floats
from tidar_jax.model.layer import weight_specs
from tidar_jax.model.quantization import quantize_weight
from tidar_jax.text import gguf_tokenizer

EMBEDDING, READOUT = (f"{GGUF_NAMES[ours]}.weight" for ours in ("embedding", "readout"))
VERSION_KEY = "tidar.format_version"
ROTATED = ("attn_q", "attn_k")
BIASED = ("query", "key", "value", "output", "gate", "up", "down")
EXPERT_LAYOUTS: tuple[TensorNames, ...] = (
    {},
    dict.fromkeys(("expert_gate", "expert_up"), "ffn_gate_up_exps"),
    {f"expert_{name}": f"ffn_{name}.{tensors.EXPERT}" for name in ("gate", "up", "down")},
)
"""The ways to store experts: three stacked tensors; the same with gate and up fused; or separate
tensors for each expert, as in early files."""
FUSED = {"attn_qkv": ("query", "key", "value"), "ffn_up": ("gate", "up")}
"""Tensors that may hold several projections, one after another. A fused MLP has no ffn_gate."""


def read(path: Path) -> StoredModel:
    metadata, found = gguf_file.read(path)
    config = _config(path, metadata, found)
    family, found = FAMILIES[str(config.family)], _unfused(found, config, path)
    tables = (tensors.table(config, {**GGUF_NAMES, **names}, gguf=True) for names in EXPERT_LAYOUTS)
    entries, deferred = tensors.closest(tables, found), {}
    for name in (name for name in found if name not in gguf_rope.TENSORS):
        order = row_order(family, name, config, entries[name].shape[0]) if name in entries else None
        deferred[name] = _deferred(name, found[name], None if order is None else np.argsort(order))
    weights = tensors.to_weights(deferred, entries, path)
    kinds = {tensor.type.name for tensor in found.values() if len(tensor.shape) > 1}
    if others := sorted(kinds - {*DTYPES, *BLOCK_FORMATS}):
        warnings.warn(
            f"the {', '.join(others)} weights of {path.name} are converted to 8 bits, which is "
            f"slow and takes more memory; {', '.join(sorted(BLOCK_FORMATS))} load as they are",
            stacklevel=1,
        )
    tokenizer, sampling = gguf_tokenizer.read(metadata, path), sampling_defaults.from_gguf(metadata)
    published = {GENERATION: sampling_defaults.as_generation(sampling)} if sampling else {}
    return StoredModel(config, weights, tokenizer, sampling_defaults=sampling, published=published)


def read_config(path: Path) -> BackboneConfig:
    return _config(path, *gguf_file.read(path))


def row_order(family: Family, name: str, config: BackboneConfig, rows: int) -> np.ndarray | None:
    """Returns our row index for each row of the file's tensor, or None if the order is the same."""
    if not family.gguf_interleaves or name.split(".")[-2] not in ROTATED:
        return None
    return np.arange(rows).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()


def _config(path: Path, metadata: Mapping[str, Any], found: dict[str, Tensor]) -> BackboneConfig:
    files.check_version(metadata.get(VERSION_KEY, EXPORT_VERSION), EXPORT_VERSION, path)
    rope = {n: floats(_deferred(n, found[n], None)) for n in gguf_rope.TENSORS if n in found}
    config = gguf_config.read(metadata, rope, path)
    if EMBEDDING not in found:
        raise UsageError(f"{path} has no {EMBEDDING}")
    first_layer = _unfused({n: found[n] for n in found if n.startswith("blk.0.")}, config, path)
    return dataclasses.replace(
        config,
        vocab_size=found[EMBEDDING].shape[0],
        tied_embeddings=READOUT not in found,
        biases=tuple(
            name
            for name, spec in weight_specs(config, 0).items()
            if name in BIASED and f"blk.0.{spec.gguf_name}.bias" in first_layer
        ),
        end_tokens=gguf_tokenizer.end_tokens(metadata, path),
    )


def _unfused(found: dict[str, Tensor], config: BackboneConfig, path: Path) -> dict[str, Tensor]:
    """Splits fused tensors into one per projection. Any layer's weights or biases may be fused."""
    result, layers = dict(found), [weight_specs(config, at) for at in range(config.layers)]
    for layer, fused, kind in itertools.product(range(config.layers), FUSED, ("weight", "bias")):
        name = f"blk.{layer}.{fused}.{kind}"
        specs = [layers[layer][part] for part in FUSED[fused] if part in layers[layer]]
        parts = {f"blk.{layer}.{spec.gguf_name}.{kind}": spec.shape[0] for spec in specs}
        if not parts or name not in found or any(part in found for part in parts if part != name):
            continue
        if (rows := found[name].shape[0]) != (wanted := sum(parts.values())):
            if name in parts:  # it is not fused, and its neighbour is missing
                continue
            raise UsageError(f"{path} has {name} with {rows} rows; its config implies {wanted}")
        tensor, start = result.pop(name), 0
        for part, count in parts.items():
            result[part], start = tensor.rows(start, count), start + count
    return result


def _deferred(name: str, tensor: Tensor, rows: np.ndarray | None) -> Deferred:
    kind = tensor.type.name

    def read() -> np.ndarray | Quantized:
        weight = tensor.read() if rows is None else tensor.read()[rows]
        is_cheap_to_check = kind not in DTYPES or len(weight.shape) == 1
        if is_cheap_to_check and not _is_finite(weight):
            raise UsageError(f"{tensor.path} is damaged: {name} is not finite")
        return weight

    if kind in DTYPES:
        return Deferred(tensor.shape, np.dtype(DTYPES[kind]).name, read)
    if kind in BLOCK_FORMATS:
        return Deferred(tensor.shape, kind, read, tensor.raw)
    converted = quantize_weight(Deferred(tensor.shape, "float32", read), "Q8_0")
    return dataclasses.replace(converted, raw=tensor.raw)


def _is_finite(weight: np.ndarray | Quantized) -> bool:
    if not isinstance(weight, Quantized):
        return bool(np.isfinite(weight).all())
    if weight.format == "MXFP4":  # from this exponent on, a weight may overflow float32
        return bool((weight.scales < 253).all())
    return bool(np.isfinite(weight.scales).all())
