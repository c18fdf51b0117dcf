"""Reads a GGUF file as a model."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tidar_jax import files
from tidar_jax.checkpoints import sampling_defaults, tensors
from tidar_jax.checkpoints.drafters import mtp
from tidar_jax.checkpoints.families import FAMILIES, GGUF_NAMES, TensorNames, gguf_names_of
from tidar_jax.checkpoints.gguf import gguf_config, gguf_file, gguf_layouts, gguf_rope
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
from tidar_jax.model.weights import Weights
from tidar_jax.text import gguf_tokenizer

EMBEDDING, READOUT = (f"{GGUF_NAMES[ours]}.weight" for ours in ("embedding", "readout"))
VERSION_KEY = "tidar.format_version"
BIASED = ("query", "key", "value", "output", "gate", "up", "down")
EXPERT_LAYOUTS: tuple[TensorNames, ...] = (
    {},
    dict.fromkeys(("expert_gate", "expert_up"), "ffn_gate_up_exps"),
    {f"expert_{name}": f"ffn_{name}.{tensors.EXPERT}" for name in ("gate", "up", "down")},
)
"""The ways to store experts: three stacked tensors; the same with gate and up fused; or separate
tensors for each expert, as in early files."""
EARLY_QWEN3_NEXT: TensorNames = dict.fromkeys(("mixer_in", "mixer_gate"), "ssm_in")


def read(path: Path) -> StoredModel:
    metadata, found = gguf_file.read(path)
    config = _config(path, metadata, found)
    backbone, head = found, dict[str, Tensor]()
    if metadata.get(f"{metadata['general.architecture']}.nextn_predict_layers"):
        backbone, head = mtp.split_gguf(found, config.layers)
    to_weights = functools.partial(_weights, path=path)
    weights = to_weights(backbone, config)
    drafter = mtp.from_gguf(head, backbone, config, to_weights, _deferred)
    kinds = {tensor.type.name for tensor in found.values() if len(tensor.shape) > 1}
    if others := sorted(kinds - {*DTYPES, *BLOCK_FORMATS}):
        warnings.warn(
            f"the {', '.join(others)} weights of {path.name} are converted to 8 bits, which is "
            f"slow and takes more memory; {', '.join(sorted(BLOCK_FORMATS))} load as they are",
            stacklevel=1,
        )
    tokenizer, sampling = gguf_tokenizer.read(metadata, path), sampling_defaults.from_gguf(metadata)
    published = {GENERATION: sampling_defaults.as_generation(sampling)} if sampling else {}
    return StoredModel(config, weights, tokenizer, drafter, sampling, published=published)


def read_config(path: Path) -> BackboneConfig:
    return _config(path, *gguf_file.read(path))


def _weights(found: dict[str, Tensor], config: BackboneConfig, path: Path) -> Weights:
    family = FAMILIES[str(config.family)]
    found = gguf_layouts.without_unused(gguf_layouts.unfused(found, config, path), config)
    names = {k: v for k, v in gguf_names_of(family).items() if v not in gguf_layouts.FUSED}
    mixers = ({}, EARLY_QWEN3_NEXT) if "qwen3next" in family.gguf else ({},)
    layouts = itertools.product(EXPERT_LAYOUTS, mixers)
    tables = (tensors.table(config, {**names, **a, **b}, gguf=True) for a, b in layouts)
    entries, deferred = tensors.closest(tables, found), {}
    for name in (name for name in found if name not in gguf_rope.TENSORS):
        if name not in entries:
            deferred[name] = _deferred(name, found[name])
            continue
        shape = entries[name].shape
        order = gguf_layouts.row_order(family, name, config, shape[0])
        tensor = _deferred(name, found[name], None if order is None else np.argsort(order))
        deferred[name] = gguf_layouts.in_our_shape(name, tensor, shape, config, path)
    return tensors.to_weights(deferred, entries, path)


def _config(path: Path, metadata: Mapping[str, Any], found: dict[str, Tensor]) -> BackboneConfig:
    files.check_version(metadata.get(VERSION_KEY, EXPORT_VERSION), EXPORT_VERSION, path)
    rope = {n: floats(_deferred(n, found[n])) for n in gguf_rope.TENSORS if n in found}
    config = gguf_config.read(metadata, rope, path, found)
    if EMBEDDING not in found:
        raise UsageError(f"{path} has no {EMBEDDING}")
    separate = gguf_layouts.unfused(found, config, path)
    biased = {
        name
        for layer in range(config.layers)
        for name, spec in weight_specs(config, layer).items()
        if f"blk.{layer}.{spec.gguf_name}.bias" in separate
    }
    return dataclasses.replace(
        config,
        vocab_size=found[EMBEDDING].shape[0],
        tied_embeddings=READOUT not in found,
        biases=tuple(name for name in BIASED if name in biased),
        end_tokens=gguf_tokenizer.end_tokens(metadata, path),
    )


def _deferred(name: str, tensor: Tensor, rows: np.ndarray | None = None) -> Deferred:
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
