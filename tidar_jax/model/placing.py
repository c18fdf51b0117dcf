"""Moves weights to the device one at a time, in the form that its compute path reads fastest."""

import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tidar_jax.kernels import native
from tidar_jax.kernels.gpu import tiling
from tidar_jax.kernels.packing import pack
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized
from tidar_jax.model import sharding, stacking
from tidar_jax.model.host_weights import HostWeight, fetch, format_of, is_weight
from tidar_jax.model.layer import specs_of
from tidar_jax.model.params import Params, weight_shapes
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights


def for_decoding(
    module: Transformer,
    weights: Weights,
    mesh: Mesh | None = None,
    device: jax.Device | None = None,
) -> Params:
    weights = module.drafter.decoding_weights(weights, module.config, module.cpu_kernels)
    shardings = {}
    if mesh is not None and not module.cpu_kernels:
        with sharding.on_mesh(mesh, module):
            shapes = flatten_dict(sharding.sharded_shapes(weight_shapes(module), mesh))
        shardings = {path: shape.sharding for path, shape in shapes.items()}
    if not module.cpu_kernels:
        entry_layer = module.drafter.entry_layer
        stacks = stacking.stacks_of(module.config, weights["backbone"], entry_layer, decoding=True)
        weights = stacking.stack(weights, stacks, lambda *layers: list(layers))

    def convert(stored: HostWeight) -> Any:
        """Copies a weight into its final type, so that its file is never read again."""
        # Quantising computes. On another GPU, that would make JAX reserve most of its memory.
        with jax.default_device(device if mesh is None else mesh.local_devices[0]):
            weight = fetch(stored)
        if isinstance(weight, Quantized):
            return jax.tree.map(np.array, weight)
        return np.array(weight, _dtype_for(module, weight))

    def place(path: tuple[str, ...]) -> Any:
        stored, where = flat[path], shardings.get(path, mesh and sharding.replicated(mesh))
        if isinstance(stored, list):
            weight = _stacked(pool.map(convert, stored), len(stored))
            where = where and stacking.with_layers(where)
        elif module.cpu_kernels and _cpu_kernel_reads(module, path, stored):
            return jax.device_put(pack(fetch(stored)), device)
        elif module.gpu_products and _gpu_kernel_reads(path[-1], stored):
            return jax.block_until_ready(tiling.pack(convert(stored), device))
        else:
            weight = convert(stored)
        if isinstance(weight, Quantized):
            where = where and _by_whole_blocks(where, weight)
        return jax.block_until_ready(jax.tree.map(lambda array: _put(array, where, device), weight))

    flat = flatten_dict(weights)
    # Conversion takes most of the load time.
    with ThreadPoolExecutor(native.thread_count()) as pool:
        # The host holds one stack at a time, and the threads convert its layers in parallel.
        placed = {path: place(path) for path in flat if isinstance(flat[path], list)}
        unstacked = [path for path in flat if path not in placed]
        placed |= zip(unstacked, pool.map(place, unstacked), strict=True)
    return Params(module, unflatten_dict(placed), mesh, device)


def shapes_for_decoding(module: Transformer, weights: Weights) -> Params:
    """What `for_decoding` returns on one GPU, with shapes in place of arrays. No weight is read."""

    def shape_of(path: Any, weight: HostWeight) -> Any:
        block = BLOCK_FORMATS.get(format := format_of(weight))
        if module.gpu_products and _gpu_kernel_reads(path[-1].key, weight):
            return tiling.abstract(weight.shape, format if block else "bfloat16")
        if block:
            return Quantized.abstract(weight.shape, format)
        return jax.ShapeDtypeStruct(weight.shape, _dtype_for(module, weight))

    weights = module.drafter.decoding_weights(weights, module.config, module.cpu_kernels)
    return Params(module, jax.tree.map_with_path(shape_of, weights, is_leaf=is_weight))


def _dtype_for(module: Transformer, weight: HostWeight) -> Any:
    if len(weight.shape) > 1:
        return module.dtype
    return np.int32 if format_of(weight) == "int32" else np.float32


def _gpu_kernel_reads(name: str, weight: HostWeight) -> bool:
    """Every matrix, and every stack of experts."""
    return len(weight.shape) > 1 and 0 not in weight.shape and not name.endswith("_bias")


def _cpu_kernel_reads(module: Transformer, path: tuple[str, ...], weight: HostWeight) -> bool:
    """Whether to pack the weight: any matrix, or a stack of experts whose part has a kernel."""
    if len(weight.shape) < 3:
        return len(weight.shape) == 2 and not path[-1].endswith("_bias")  # experts have a row each
    config, specs = module.config, specs_of(module.config)
    if path[0] == "backbone":  # a drafter's layer has the parts of one of the backbone's
        specs = (specs[int(path[-2].removeprefix("layer_"))],)
    parts = {part for spec in specs for part in spec.parts}
    return any(path[-1] in p.weights(config) and not p.why_no_kernel(config) for p in parts)


def _stacked(layers: Iterator[Any], count: int) -> Any:
    first = next(layers)
    stack = jax.tree.map(lambda array: np.empty((count, *array.shape), array.dtype), first)
    for index, layer in enumerate(itertools.chain([first], layers)):
        for target, array in zip(jax.tree.leaves(stack), jax.tree.leaves(layer), strict=True):
            target[index] = array
    return stack


def _put(array: np.ndarray, where: NamedSharding | None, device: jax.Device | None) -> jax.Array:
    if where is None:
        return jax.device_put(array, device)
    return sharding.put(array, jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=where))


def _by_whole_blocks(where: NamedSharding, matrix: Quantized) -> NamedSharding:
    """The sharding, with the input axis replicated if splitting it would cut a block."""
    *outputs, inputs = (*where.spec, *[None] * len(matrix.shape))[: len(matrix.shape)]
    axes = (inputs,) if isinstance(inputs, str) else inputs or ()
    if matrix.words.shape[-2] % math.prod(where.mesh.shape[axis] for axis in axes):
        inputs = None
    return NamedSharding(where.mesh, PartitionSpec(*outputs, inputs))
