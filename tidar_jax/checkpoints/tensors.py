"""Between a file's tensors and our weights, which may be named, fused and scaled otherwise."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from tidar_jax.checkpoints.families import TensorNames
from tidar_jax.errors import UsageError
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.kernels.quantizer import quantize
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred, fetch, floats, format_of
from tidar_jax.model.layer import weight_specs
from tidar_jax.model.weights import Weights

Shapes = dict[str, tuple[int, ...]]


class Entry(NamedTuple):
    parts: Shapes
    """Our weights in one tensor, by their paths, from its first rows on."""

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def table(config: BackboneConfig, names: TensorNames) -> dict[str, Entry]:
    """The tensors that a file of this model has."""
    vector, vocabulary = (config.width,), (config.vocab_size, config.width)
    layer: Shapes = {name: spec.shape for name, spec in weight_specs(config, 0).items()}
    rest: Shapes = {"embedding": vocabulary, "final_norm": vector}
    rest |= {} if config.tied_embeddings else {"readout": vocabulary}

    entries: dict[str, Entry] = {}
    for index, (ours, shape) in itertools.product(range(config.layers), layer.items()):
        module, is_bias, _ = ours.partition("_bias")
        theirs = f"{names['layer'].format(index)}.{names[module]}.{'bias' if is_bias else 'weight'}"
        entries.setdefault(theirs, Entry({})).parts[f"layer_{index}/{ours}"] = shape
    return entries | {f"{names[ours]}.weight": Entry({ours: rest[ours]}) for ours in rest}


def to_weights(
    tensors: Mapping[str, Deferred], entries: dict[str, Entry], where: Any, norm_offset: float = 0
) -> Weights:
    """Reads nothing yet. Every tensor must have a place, and every place a tensor."""
    weights: Weights = {}
    for theirs, entry in entries.items():
        if (tensor := tensors.get(theirs)) is None:
            hint = ", which tie_word_embeddings = false needs" if "readout" in entry.parts else ""
            raise UsageError(f"{where} has no {theirs}{hint}")
        if tensor.shape != entry.shape:
            raise UsageError(
                f"{where} has {theirs} of shape {tensor.shape}; its config implies {entry.shape}"
            )
        if tensor.format == "int32":
            raise UsageError(f"{theirs} has dtype {tensor.format}, which is not implemented")
        start = 0
        for ours, shape in entry.parts.items():
            rows, start = slice(start, start + shape[0]), start + shape[0]
            weights[ours] = tensor if len(entry.parts) == 1 else _rows_of(tensor, rows, shape)
            if norm_offset and ours.endswith("norm"):
                weights[ours] = np.asarray(tensor, np.float32) + np.float32(norm_offset)
    if unused := [name for name in tensors if name not in entries]:
        raise UsageError(f"{where} has {unused[0]}, which is not implemented")
    return traverse_util.unflatten_dict(weights, "/")


def to_tensors(weights: Weights, entries: dict[str, Entry], norm_offset: float = 0) -> Weights:
    """The reverse."""
    ours = traverse_util.flatten_dict(weights, sep="/")
    for name in ours if norm_offset else ():
        if name.endswith("norm"):
            ours[name] = floats(ours[name]) - np.float32(norm_offset)
    return {
        theirs: _fused([ours[name] for name in entry.parts], entry.shape)
        for theirs, entry in entries.items()
    }


def _rows_of(tensor: Deferred, rows: slice, shape: tuple[int, ...]) -> Deferred:
    def part(read: Any) -> Any:
        return read and (lambda: read()[rows])

    return Deferred(shape, tensor.format, part(tensor.read), part(tensor.raw))


def _fused(parts: list[Any], shape: tuple[int, ...]) -> Any:
    """A tensor has one format: that of its part with the most bits."""
    if len(parts) == 1:
        return parts[0]

    def bits(format: str) -> int:
        return getattr(BLOCK_FORMATS.get(format), "bits", 0) or 8 * np.dtype(format).itemsize

    format = max(map(format_of, parts), key=bits)

    def converted(part: Any) -> Any:
        if format_of(part) == format:
            return fetch(part)
        as_format = quantize if format in BLOCK_FORMATS else np.asarray
        return as_format(floats(part), format)

    joined = functools.partial(jax.tree.map, lambda *arrays: np.concatenate(arrays))
    return Deferred(shape, format, lambda: joined(*map(converted, parts)))
