"""Converts the tensors that Hugging Face checkpoints arrange differently from our weights."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.checkpoints.families import Family, names_of
from tidar_jax.checkpoints.huggingface.hf_quantized import BLOCKS, SCALES, with_mxfp4_scales
from tidar_jax.errors import UsageError
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred, floats
from tidar_jax.model.layer import Attention, Experts, GatedDeltaNet, specs_of
from tidar_jax.model.parts.recurrent import RecurrentMixer

SHARED_KV_MODULES = ("k_proj", "v_proj", "k_norm", "v_norm")
"""Checkpoints may have these in a layer that reads another's keys and values, and so never uses
them."""


class Conversion(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """The tensor's name and shape in the file."""
    ours: tuple[str, ...]
    """The names, as `tensors.table` has them, of the tensors that it becomes."""
    read: Callable[[Deferred], list[Deferred]]
    write: Callable[..., np.ndarray]
    """Takes those as arrays, and returns the file's."""


def from_file(
    tensors: Mapping[str, Deferred], config: BackboneConfig, family: Family, where: Any
) -> dict[str, Deferred]:
    unused = tuple(
        f"{names_of(family)['layer'].format(index)}.self_attn.{module}."
        for index, spec in enumerate(specs_of(config))
        if isinstance(spec.mixer, Attention) and spec.mixer.kv_layer is not None
        for module in SHARED_KV_MODULES
    )
    result = {name: tensors[name] for name in tensors if not name.startswith(unused)}
    for name, shape, ours, read, _ in _conversions(config, family, tensors):
        if (tensor := result.pop(name, None)) is None:
            raise UsageError(f"{where} has no {name}")
        if tensor.shape != shape:
            raise UsageError(
                f"{where} has {name} of shape {tensor.shape}; its config implies {shape}"
            )
        result |= zip(ours, read(tensor), strict=True)
    return with_mxfp4_scales(result, where) if family.interleaves_experts else result


def to_file(tensors: Mapping[str, Any], config: BackboneConfig, family: Family) -> dict[str, Any]:
    """The inverse of `from_file`."""
    result = dict(tensors)
    for name, _, ours, _, write in _conversions(config, family, ()):
        result[name] = write(*(floats(result.pop(part)) for part in ours))
    return result


def _conversions(
    config: BackboneConfig, family: Family, found: Collection[str]
) -> Iterator[Conversion]:
    names = names_of(family)
    for index, spec in enumerate(specs_of(config)):
        layer, (mixer, block) = names["layer"].format(index), spec.parts
        if isinstance(mixer, RecurrentMixer):
            shape, weights = mixer.recurrence(config), mixer.weights(config)
            name = f"{layer}.{weights['convolution'].hf_name}.weight"
            yield _convolution(name, shape.channels, shape.taps)
            if "decay_rate" in weights:
                yield _decay_rate(f"{layer}.{weights['decay_rate'].hf_name}", shape.heads)
        if isinstance(mixer, GatedDeltaNet) and "mixer_in" in family.names:
            keys, heads = mixer.key_heads * mixer.key_dim, mixer.heads
            values = heads * mixer.value_dim
            fused = {"mixer_in": (keys, keys, values, values), "mixer_beta": (heads, heads)}
            for weight, sizes in fused.items():
                name = f"{layer}.{names[weight]}.weight"
                yield _grouped_rows(name, sizes, mixer.key_heads, config.width)
        if isinstance(block, Experts) and family.interleaves_experts:
            gate, up, down = (f"{layer}.{names[f'expert_{n}']}" for n in ("gate", "up", "down"))
            count, stacks = block.count, f"{layer}.mlp.experts"
            into = (count, 2 * block.width, config.width)
            yield from _interleaved(f"{stacks}.gate_up_proj", into, (gate, up), found)
            yield from _interleaved(
                f"{stacks}.down_proj", (count, config.width, block.width), (down,), found
            )


def _vector(size: int, compute: Callable[[], np.ndarray]) -> list[Deferred]:
    return [Deferred((size,), "float32", lambda: compute().astype(np.float32))]


def _convolution(name: str, channels: int, taps: int) -> Conversion:
    def read(tensor: Deferred) -> list[Deferred]:
        return _vector(taps * channels, lambda: floats(tensor)[:, 0].T.ravel())

    def write(vector: np.ndarray) -> np.ndarray:
        return vector.reshape(taps, 1, channels).T

    return Conversion(name, (channels, 1, taps), (name,), read, write)


def _decay_rate(name: str, heads: int) -> Conversion:
    """The file holds `log(-rate)`. In float64, a rate survives the way there and back."""

    def read(tensor: Deferred) -> list[Deferred]:
        return _vector(heads, lambda: -np.exp(np.asarray(tensor, np.float64)))

    def write(rate: np.ndarray) -> np.ndarray:
        return np.log(-rate.astype(np.float64)).astype(np.float32)

    return Conversion(name, (heads,), (name,), read, write)


def _grouped_rows(name: str, sizes: tuple[int, ...], groups: int, width: int) -> Conversion:
    """Fused projections of these sizes, whose rows the file orders first by their key head."""
    projections = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    our_rows = np.hstack([rows.reshape(groups, -1) for rows in projections]).ravel()

    def read(tensor: Deferred) -> list[Deferred]:
        return [dataclasses.replace(tensor, read=lambda: tensor.read()[np.argsort(our_rows)])]

    return Conversion(name, (sum(sizes), width), (name,), read, lambda matrix: matrix[our_rows])


def _interleaved(
    name: str, shape: tuple[int, int, int], modules: tuple[str, ...], found: Collection[str]
) -> Iterator[Conversion]:
    """A stack of `[experts, outputs, inputs]` and its bias, whose outputs alternate between
    `modules`. The file holds the stack transposed, unless it is in MXFP4."""
    (count, outputs, inputs), step = shape, len(modules)

    def conversion(suffix: str, ours: str, rest: tuple[int, ...], axis: int = 1) -> Conversion:
        """`axis` is that of the outputs in the file, and `rest` the shape of one output."""

        def part(tensor: Deferred, start: int) -> np.ndarray:
            return floats(tensor).swapaxes(1, axis)[:, start::step]

        def read(tensor: Deferred) -> list[Deferred]:
            if tensor.format in BLOCK_FORMATS:
                raise UsageError(f"{name} is in FP8, which is not implemented for these experts")
            readers = (functools.partial(part, tensor, start) for start in range(step))
            return [Deferred((count, outputs // step, *rest), tensor.format, r) for r in readers]

        def write(*parts: np.ndarray) -> np.ndarray:
            return np.stack(parts, axis=2).reshape(count, outputs, *rest).swapaxes(1, axis)

        stored = (count, outputs, *rest) if axis == 1 else (count, *rest, outputs)
        return Conversion(name + suffix, stored, tuple(m + ours for m in modules), read, write)

    yield conversion("_bias", ".bias", ())
    if name + BLOCKS in found:
        blocks = inputs / BLOCK_FORMATS["MXFP4"].weights
        if blocks % 1:
            raise UsageError(f"{name} has {inputs} inputs, which are not whole MXFP4 blocks")
        yield conversion(BLOCKS, f".weight{BLOCKS}", (int(blocks), 16))
        yield conversion(SCALES, f".weight{SCALES}", (int(blocks),))
    else:
        yield conversion("", ".weight", (inputs,), axis=2)
