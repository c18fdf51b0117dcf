"""Puts host weights on the device, one at a time, in the form that its path reads fastest."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tidar_jax.kernels import native
from tidar_jax.kernels.packing import pack
from tidar_jax.kernels.quantized import Quantized
from tidar_jax.model import sharding
from tidar_jax.model.host_weights import HostWeight, fetch
from tidar_jax.model.params import Params, weight_shapes
from tidar_jax.model.rounding import with_rounded_drafter
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights


def for_decoding(module: Transformer, weights: Weights, mesh: Mesh | None = None) -> Params:
    shardings = {}
    if module.cpu_kernels:
        weights = with_rounded_drafter(weights, module.config, module.drafting)
    elif mesh is not None:
        with sharding.on_mesh(mesh, module):
            shapes = flatten_dict(sharding.sharded_shapes(weight_shapes(module), mesh))
        shardings = {path: shape.sharding for path, shape in shapes.items()}

    def place(path: tuple[str, ...], stored: HostWeight) -> Any:
        weight, where = fetch(stored), shardings.get(path, mesh and sharding.replicated(mesh))
        if len(weight.shape) == 2 and module.cpu_kernels:
            return pack(weight)
        if isinstance(weight, Quantized):
            where = where and _by_whole_blocks(where, weight)
            return jax.tree.map(lambda array: _put(array, array.dtype, where), weight)
        vector = np.int32 if weight.dtype == np.int32 else np.float32
        return _put(weight, module.dtype if weight.ndim == 2 else vector, where)

    flat = flatten_dict(weights)
    with ThreadPoolExecutor(native.thread_count()) as pool:  # converting is most of a load
        placed = dict(zip(flat, pool.map(place, flat, flat.values()), strict=True))
    return Params(module, unflatten_dict(placed), mesh)


def _put(array: np.ndarray, dtype: Any, where: NamedSharding | None) -> jax.Array:
    """Always from a copy, so that the model never reads its file again."""
    if where is None:
        return jax.block_until_ready(jax.device_put(np.array(array, dtype)))
    like = jax.ShapeDtypeStruct(array.shape, dtype, sharding=where)
    return jax.block_until_ready(sharding.put(array, like))


def _by_whole_blocks(where: NamedSharding, matrix: Quantized) -> NamedSharding:
    """The inputs stay whole on each device if a split would cut a block."""
    outputs, inputs = (*where.spec, None, None)[:2]
    if inputs and matrix.words.shape[1] % where.mesh.shape[inputs]:
        inputs = None
    return NamedSharding(where.mesh, PartitionSpec(outputs, inputs))
