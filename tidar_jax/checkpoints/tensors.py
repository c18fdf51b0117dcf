"""Translates between a file's tensors and our weights.

A file may name a weight differently, fuse several weights into one tensor, or store each expert of
a stack as a tensor of its own.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util

from tidar_jax.checkpoints.families import TensorNames
from tidar_jax.errors import UsageError
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.kernels.quantizer import QUANTIZERS, quantize
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred, fetch, floats, format_of
from tidar_jax.model.layer import layer_embedding_specs, weight_specs
from tidar_jax.model.parts.part import WeightSpec
from tidar_jax.model.weights import Weights

Shapes = dict[str, tuple[int, ...]]
EXPERT = "{}"
"""The placeholder for an expert's index in a tensor name."""
WHOLE_NAME = re.compile(
    r"(^|\.)(A_log|D|dt_bias|ssm_a|ssm_d|sinks|expert_bias|layer_scalar|(per_expert_)?scale"
    r"|experts\.(gate_up|down)_proj)$"
)
"""Matches the tensors that are not a module's `.weight` or `.bias`."""


class Entry(NamedTuple):
    """One tensor of a file or, if its name contains `EXPERT`, one tensor for each expert."""

    parts: Shapes
    """The weights that it holds, by their paths, in the order of its rows."""

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        first, axis = shapes[0], _row_axis(shapes[0])
        return (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])


Table = dict[str, Entry]


def table(config: BackboneConfig, names: TensorNames, gguf: bool = False) -> Table:
    """Lists the tensors of a file for this model. `names` overrides the parts' default names."""
    entries: Table = {}
    for index in range(config.layers):
        for weight_name, spec in weight_specs(config, index).items():
            name = _tensor_name(weight_name, spec, names, gguf)
            tensor_name = f"{names['layer'].format(index)}.{name}"
            entries.setdefault(tensor_name, Entry({})).parts[f"layer_{index}/{weight_name}"] = (
                spec.shape
            )
    vocabulary = (config.vocab_size, config.width)
    rest: Shapes = {"embedding": vocabulary, "final_norm": (config.width,)}
    rest |= {} if config.tied_embeddings else {"readout": vocabulary}
    for weight_name, shape in rest.items():
        entries[f"{names[weight_name]}.weight"] = Entry({weight_name: shape})
    for weight_name, spec in layer_embedding_specs(config).items():
        entries[_tensor_name(weight_name, spec, names, gguf)] = Entry({weight_name: spec.shape})
    return entries


def _tensor_name(weight_name: str, spec: WeightSpec, names: TensorNames, gguf: bool) -> str:
    weight = weight_name.removesuffix("_bias")
    module = names.get(weight_name) or names.get(weight, spec.gguf_name if gguf else spec.hf_name)
    if WHOLE_NAME.search(module):
        return module
    return f"{module}.{'bias' if weight != weight_name or module == 'ssm_dt' else 'weight'}"


def closest(tables: Iterable[Table], found: Collection[str]) -> Table:
    """Returns the first of the tables that match the most tensor names in `found`."""
    return max(tables, key=lambda entries: sum(name.format(0) in found for name in entries))


def to_weights(
    tensors: Mapping[str, Deferred], entries: Table, where: Any, norm_offset: float = 0
) -> Weights:
    """Maps a file's tensors to lazily read weights. Raises if any is missing or unexpected."""
    unused, weights = dict(tensors), Weights()

    def take(name: str, shape: tuple[int, ...], entry: Entry) -> Deferred:
        if (tensor := unused.pop(name, None)) is None:
            hint = ", which tie_word_embeddings = false needs" if "readout" in entry.parts else ""
            raise UsageError(f"{where} has no {name}{hint}")
        if tensor.shape != shape:
            raise UsageError(
                f"{where} has {name} of shape {tensor.shape}; its config implies {shape}"
            )
        if tensor.format in ("int32", "uint8"):
            raise UsageError(f"{name} has dtype {tensor.format}, which is not implemented")
        return tensor

    for name, entry in entries.items():
        if EXPERT in name:
            count, shape = entry.shape[0], entry.shape[1:]
            tensor = _stacked([take(name.format(at), shape, entry) for at in range(count)])
        else:
            tensor = take(name, entry.shape, entry)
        start = 0
        for path, shape in entry.parts.items():
            weights[path] = tensor if len(entry.parts) == 1 else _rows_of(tensor, start, shape)
            start += shape[_row_axis(shape)]
            if norm_offset and path.endswith("norm"):
                weights[path] = np.asarray(tensor, np.float32) + np.float32(norm_offset)
    for name in unused:
        raise UsageError(f"{where} has {name}, which is not implemented")
    return traverse_util.unflatten_dict(weights, "/")


def to_tensors(weights: Weights, entries: Table, norm_offset: float = 0) -> Weights:
    """The inverse of `to_weights`. A stack that must be split into experts is read at once."""
    flat = traverse_util.flatten_dict(weights, sep="/")
    tensors: Weights = {}
    for name in flat if norm_offset else ():
        if name.endswith("norm"):
            flat[name] = floats(flat[name]) - np.float32(norm_offset)
    for name, entry in entries.items():
        tensor = _fused([flat[path] for path in entry.parts], entry.shape)
        if EXPERT in name:
            stack = fetch(tensor)
            tensors |= {name.format(at): stack[at] for at in range(entry.shape[0])}
        else:
            tensors[name] = tensor
    return tensors


def _row_axis(shape: tuple[int, ...]) -> int:
    """Returns the output axis, along which weights are fused. A stack's axis 0 is the experts."""
    return max(len(shape) - 2, 0)


def _rows_of(tensor: Deferred, start: int, shape: tuple[int, ...]) -> Deferred:
    axis = _row_axis(shape)
    rows = (*[slice(None)] * axis, slice(start, start + shape[axis]))

    def part(read: Any) -> Any:
        return read and (lambda: read()[rows])

    return Deferred(shape, tensor.format, part(tensor.read), part(tensor.raw))


def _stacked(experts: list[Deferred]) -> Deferred:
    stack = _joined(experts, (len(experts), *experts[0].shape), np.stack)

    def first_rows() -> np.ndarray:
        """A fingerprint needs only these, so it does not have to read the whole stack."""
        readers: list[Any] = [expert.raw or expert.read for expert in experts]
        rows = [read()[:1].copy() for read in readers]
        same_size = min(row.size for row in rows)  # they differ if the experts' formats do
        return np.stack([row[:, :same_size] for row in rows])

    return Deferred(stack.shape, stack.format, stack.read, first_rows)


def _fused(parts: list[Any], shape: tuple[int, ...]) -> Any:
    if len(parts) == 1:
        return parts[0]
    return _joined(parts, shape, functools.partial(np.concatenate, axis=_row_axis(shape)))


def _joined(parts: list[Any], shape: tuple[int, ...], join: Any) -> Deferred:
    """Lazily joins weights into one array, in the format of the part that has the most bits.

    If the others would have to be quantised to a format that we only read, all become Q8_0.
    """

    def bits(format: str) -> int:
        return getattr(BLOCK_FORMATS.get(format), "bits", 0) or 8 * np.dtype(format).itemsize

    formats = {format_of(part) for part in parts}
    format = max(sorted(formats), key=bits)
    if len(formats) > 1 and format in BLOCK_FORMATS.keys() - QUANTIZERS:
        format = "Q8_0"

    def converted(part: Any) -> Any:
        if format_of(part) == format:
            # A mapping holds its file open, and a layer may have hundreds of experts.
            return jax.tree.map(np.array, fetch(part))
        as_format = quantize if format in BLOCK_FORMATS else np.asarray
        return as_format(floats(part), format)

    def read() -> Any:
        return jax.tree.map(lambda *arrays: join(arrays), *map(converted, parts))

    return Deferred(shape, format, read)
