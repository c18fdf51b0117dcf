"""The arithmetic that a step needs, and the rate that the devices could do it at: MFU's halves."""

import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from tidar_jax import device
from tidar_jax.kernels.matmul import project
from tidar_jax.model import layout as layouts
from tidar_jax.model.layer import active_weights
from tidar_jax.model.transformer import Transformer
from tidar_jax.training.objectives.targets import Blocks, at

PUBLISHED_TFLOPS = {
    "NVIDIA A100": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
}
"""Dense bfloat16, by JAX's name for the device, up to its first hyphen."""


def needed_flops(
    module: Transformer,
    document: Int[Array, "batch tokens"],
    blocks: Blocks | None,
    stored_states: bool = True,
) -> Float[Array, ""]:
    """Matrix products alone: none for padding, hidden scores, remat or a teacher's second pass.

    A multiply-add is 2 FLOPs forward, 2 for the gradient of its input, and 2 for its weight's.
    """
    config, drafter = module.config, module.drafter
    frozen = not drafter.trains_backbone
    layer = statistics.fmean(active_weights(config, index) for index in range(config.layers))
    scores = 2.0 * config.heads * config.head_dim  # for each pair of tokens that attend
    seen = layouts.packed(document).position + 1.0

    total = jnp.zeros(())
    if not frozen:
        clean = config.layers * (layer + scores * seen) + float(config.vocab_size * config.width)
        total += 6 * jnp.where(document > 0, clean, 0).sum()
    elif not stored_states:
        total += 2 * jnp.where(document > 0, config.layers * (layer + scores * seen), 0).sum()
    if blocks:
        slots = blocks.target.shape[2]
        cost = drafter.cost(config, {})
        backbone = layer + scores * (at(seen, blocks.origin) + slots)
        layers = cost.layer_share * config.layers
        readout = float((drafter.shortlist_size or config.vocab_size) * config.width)
        mask = layers * (4 if frozen else 6) * backbone + 6.0 * cost.adapter_weights
        # A frozen readout has no gradient, but must also give the teacher's logits.
        mask += 6 * (readout + cost.head_weights)
        total += slots * jnp.where(blocks.weight.any(-1), mask, 0).sum()
    return total


def peak_flops(mesh: Mesh, dtype: Any) -> float:
    """A second's FLOPs on the whole mesh: the maker's figure if we know it, or else measured."""
    kind = mesh.devices.flat[0].device_kind.partition("-")[0]
    if dtype == jnp.bfloat16 and kind in PUBLISHED_TFLOPS:
        return PUBLISHED_TFLOPS[kind] * 1e12 * mesh.size
    size = 1024 if device.current().is_host else 8192
    rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    x = jnp.ones((size * mesh.size, size), dtype, device=rows)
    matrix = jnp.ones((size, size), dtype, device=NamedSharding(mesh, PartitionSpec()))
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        jax.block_until_ready(_product(x, matrix))
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 * mesh.size / statistics.median(seconds)


@jax.jit
def _product(x: Array, matrix: Array) -> Array:
    return project(x, [matrix])[0]
