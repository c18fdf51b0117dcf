"""Puts weights and batches on the mesh, each straight into its shards."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from tidar_jax.data.packing import Row, empty_row
from tidar_jax.errors import UsageError
from tidar_jax.model import sharding, stacking
from tidar_jax.model.host_weights import floats
from tidar_jax.model.params import init_weights, weight_shapes
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training.config.schema import Phase, TrainConfig
from tidar_jax.training.distillation import states


def mesh_for(config: TrainConfig, devices: list[Any] | None = None) -> Mesh:
    mesh = sharding.make_mesh(**config.mesh.model_dump(), devices=devices)
    shards = mesh.size // config.mesh.tensor
    for name, stage, *_ in config.timeline():
        if stage.batch_size % (shards * stage.microbatches):
            raise UsageError(
                f"stages.{name}.batch_size {stage.batch_size} does not divide over "
                f"{shards} devices x {stage.microbatches} microbatches"
            )
    return mesh


def shapes_on(mesh: Mesh, module: Transformer) -> tuple[Weights, Weights]:
    """Returns shapes for the trainable weights (float32) and the frozen ones (compute dtype)."""
    shapes = sharding.sharded_shapes(weight_shapes(module), mesh)
    if module.drafter.trains_backbone:
        return shapes, {}
    if size := module.drafter.shortlist_size:
        replicated = sharding.replicated(mesh)
        shapes["shortlist"] = {
            "token_ids": jax.ShapeDtypeStruct((size,), np.int32, sharding=replicated),
            "readout": jax.ShapeDtypeStruct((size, module.config.width), "f4", sharding=replicated),
        }
    trained = {"drafter": shapes.pop("drafter")}
    return trained, jax.tree.map(
        lambda x: x.update(dtype=module.dtype) if x.ndim >= 2 else x, shapes
    )


def stacked(state: Any, frozen: Weights, module: Transformer) -> tuple[Any, Weights, list[range]]:
    """Stacks the layers of a training state and of the frozen weights, if the device scans them.

    It takes arrays or shapes, and frees the input arrays. It also returns the stacked layer ranges.
    """
    backbone, uses_fsdp = (
        (frozen | state.weights)["backbone"],
        jax.sharding.get_abstract_mesh().shape.get("fsdp", 1) > 1,
    )
    stacks = stacking.stacks_of(
        module.config, backbone, module.drafter.entry_layer, decoding=False, uses_fsdp=uses_fsdp
    )
    arrays = isinstance(jax.tree.leaves(state)[0], jax.Array)
    join: Any = stacking.join if arrays else stacking.stacked_shape
    state, frozen = stacking.stack((state, frozen), stacks, join)
    return state, frozen, stacks


def drop_layers_before_entry(frozen: Weights, module: Transformer) -> Weights:
    """Drops the layers before the entry layer, which a step on stored states never runs."""
    early = {f"layer_{index}" for index in range(module.drafter.entry_layer)}
    return {
        part: {name: weight for name, weight in weights.items() if name not in early}
        for part, weights in frozen.items()
    }


def create(shapes: Weights, given: Weights, module: Transformer, seed: int) -> Weights:
    """Creates weights of these shapes, from `given` where present and otherwise initialised."""
    wanted, on_host = traverse_util.flatten_dict(shapes), traverse_util.flatten_dict(given)
    fresh = {path: shape.sharding for path, shape in wanted.items() if path not in on_host}

    def initialise() -> dict[tuple[str, ...], jax.Array]:
        key = jax.random.key(seed)
        everything = traverse_util.flatten_dict(nn.unbox(init_weights(module, key)))
        return {path: everything[path] for path in fresh}

    weights = jax.jit(initialise, out_shardings=fresh)() if fresh else {}
    for path in (path for path in wanted if path not in fresh):
        weights[path] = sharding.put(floats(on_host[path]), wanted[path])
    return traverse_util.unflatten_dict(weights)


def batch_shapes(
    mesh: Mesh, module: Transformer, phase: Phase, with_states: bool = False
) -> dict[str, Any]:
    where, size, seq_len = sharding.batch_sharding(mesh), phase.stage.batch_size, phase.data.seq_len
    row = states.empty_row(module, seq_len) if with_states else empty_row(seq_len)
    return {
        name: jax.ShapeDtypeStruct((size, *column.shape), column.dtype, sharding=where)
        for name, column in (row | {"stop": np.array(False)}).items()
    }


def local_rows(mesh: Mesh, size: int) -> list[int]:
    """The rows of a batch that this host's devices hold."""
    shards = sharding.batch_sharding(mesh).addressable_devices_indices_map((size,))
    return sorted({row for index in shards.values() if index for row in range(size)[index[0]]})


def place_batch(local: Row, stop: bool, shapes: dict[str, Any]) -> dict[str, jax.Array]:
    """Builds the global batch from this host's rows. The `stop` flag is part of the batch, so that
    the step tells all hosts when any of them has received a signal."""
    local = local | {"stop": np.full(len(local["tokens"]), stop)}
    return {
        name: jax.make_array_from_process_local_data(like.sharding, local[name], like.shape)
        for name, like in shapes.items()
    }
