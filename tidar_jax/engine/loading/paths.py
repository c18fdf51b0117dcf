"""Chooses the compute path: the fastest that supports the model and passes its numerical check."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tidar_jax import device
from tidar_jax.kernels import matmul_check, native, paged_kernels
from tidar_jax.kernels.paged import PagedAttention
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.layer import why_no_kernel

log = logging.getLogger(__name__)


class Path(NamedTuple):
    description: str
    cpu_kernels: bool = False
    attention_kernel: PagedAttention | None = None


def choose_path(
    dtype: Any,
    mesh: Mesh | None,
    config: BackboneConfig,
    drafter: Drafter,
    block_formats: Sequence[str],
) -> Path:
    """`block_formats` are the formats of the backbone's quantised weights."""
    if mesh is not None or not device.current().is_host:
        where, platform = jax.local_devices()[0].device_kind, device.current().platform
        if mesh is not None:
            sizes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
            where = f"{mesh.size} of {where} ({sizes})"
        heads = attention_shape(config, mesh)
        if paged_kernels.supported(platform, *heads[1:], dtype) and (
            paged_kernels.check(platform, *heads, dtype).passed_or_warn()
        ):
            kernel = paged_kernels.kernel_for(platform)
            return Path(f"XLA on {where}, with Pallas attention", attention_kernel=kernel)
        return Path(f"XLA on {where}")
    if dtype != jnp.float32:
        return Path("XLA on the CPU (the kernels take float32 only)")
    if problem := why_no_kernel(config):
        log.warning("This model's layers run in plain JAX, which is slower: %s", problem)
    if block_formats and problem:
        # XLA would run their attention, and quantised activations would magnify its rounding error.
        return Path(f"XLA on the CPU ({problem})")
    if not (instructions := native.instruction_set()):
        return Path("XLA on the CPU (the kernels are not available, or TIDAR_KERNELS is off)")
    formats = {*block_formats, *drafter.block_formats}
    if not all(check.passed_or_warn() for check in matmul_check.checks(instructions, formats)):
        return Path("XLA on the CPU (the kernels failed their check)")
    return Path(f"CPU kernels ({instructions})", cpu_kernels=True)


def attention_shape(config: BackboneConfig, mesh: Mesh | None) -> tuple[int, int, int]:
    """The numbers of heads and of KV heads on one device, and the width of a head."""
    parts = mesh.shape["tensor"] if mesh and not config.kv_heads % mesh.shape["tensor"] else 1
    return config.heads // parts, config.kv_heads // parts, config.head_dim
