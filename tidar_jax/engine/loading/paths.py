"""Chooses the compute path: the fastest that supports the model and passes its numerical check."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tidar_jax import device
from tidar_jax.kernels import matmul_check, native, paged_kernels
from tidar_jax.kernels.checking import Check
from tidar_jax.kernels.gpu import product_check, recurrence_check
from tidar_jax.kernels.paged import PagedAttention
from tidar_jax.kernels.recurrence import Kernels, Recurrence
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.layer import attention_layers, has_experts, specs_of, why_no_kernel
from tidar_jax.model.parts.recurrent import RecurrentMixer
from tidar_jax.model.transformer import Transformer

log = logging.getLogger(__name__)


class Path(NamedTuple):
    description: str
    cpu_kernels: bool = False
    attention_kernel: PagedAttention | None = None
    gpu_products: bool = False
    recurrence_kernel: Kernels | None = None
    int8_cache: bool = False

    def module(
        self, config: BackboneConfig, drafter: Drafter, dtype: Any, is_quantized: bool
    ) -> Transformer:
        return Transformer(
            config,
            drafter,
            dtype,
            self.cpu_kernels,
            half_cache=self.cpu_kernels and is_quantized,
            int8_cache=self.int8_cache,
            attention_kernel=self.attention_kernel,
            gpu_products=self.gpu_products,
            recurrence_kernel=self.recurrence_kernel,
        )


def choose_path(
    dtype: Any,
    mesh: Mesh | None,
    config: BackboneConfig,
    drafter: Drafter,
    block_formats: Sequence[str],
    int8_cache: bool = False,
) -> Path:
    """`block_formats` are the formats of the backbone's quantised weights."""
    if mesh is None and device.current().is_host:
        return _on_one_cpu(dtype, config, drafter, block_formats)._replace(int8_cache=int8_cache)
    platform, shapes = device.current().platform, attention_shapes(config, mesh)
    misfits = [heads[2] for heads in shapes if not paged_kernels.supported(*heads[1:], dtype)]
    attention = not (misfits or int8_cache) and _pass(
        lambda: (paged_kernels.check(platform, *heads, dtype) for heads in shapes)
    )
    problem = _why_no_gpu_products(dtype, mesh)
    formats = {"bfloat16", *block_formats, *(drafter.block_formats if block_formats else ())}
    products = not problem and _pass(lambda: gpu_product_checks(formats, has_experts(config)))
    recurrences = recurrences_of(config)
    no_recurrence = _why_no_gpu_recurrence(recurrences, mesh)
    recurrence = bool(recurrences and not no_recurrence) and _pass(
        lambda: (recurrence_check.check(shape, dtype) for shape in recurrences)
    )
    used = {"attention": attention, "products": products, "recurrence": recurrence}
    kernels = [name for name in used if used[name]]
    problem = problem or no_recurrence
    if not problem and misfits:
        problem = f"no attention kernel takes heads of {misfits[0]}"
    if not problem and int8_cache:
        problem = "no attention kernel reads an int8 cache"
    return Path(
        f"XLA on {_devices_in_words(mesh)}"
        + (f", with Pallas {_in_words(kernels)}" if kernels else "")
        + (f" ({problem})" if problem and platform == "gpu" else ""),
        attention_kernel=paged_kernels.kernel_for(platform) if attention else None,
        gpu_products=products,
        recurrence_kernel=recurrence_check.kernels() if recurrence else None,
        int8_cache=int8_cache,
    )


def gpu_product_checks(formats: Collection[str], with_experts: bool) -> Iterator[Check]:
    for format in sorted(formats):
        yield product_check.check(format)
        if with_experts:
            yield product_check.check_experts(format)


def _why_no_gpu_products(dtype: Any, mesh: Mesh | None) -> str | None:
    if problem := device.current().why_no_gpu_kernels:
        return problem
    if dtype != jnp.bfloat16:
        return "the GPU kernels take bfloat16 only"
    return None if mesh is None else "the kernel for products takes one device only"


def recurrences_of(config: BackboneConfig) -> list[Recurrence]:
    mixers = dict.fromkeys(spec.mixer for spec in specs_of(config))
    return [mixer.recurrence(config) for mixer in mixers if isinstance(mixer, RecurrentMixer)]


def _why_no_gpu_recurrence(recurrences: list[Recurrence], mesh: Mesh | None) -> str | None:
    if mesh is not None:
        return "the kernels for recurrences take one device only"
    unsupported = filter(None, map(recurrence_check.why_unsupported, recurrences))
    return device.current().why_no_gpu_kernels or next(unsupported, None)


def _pass(checks: Callable[[], Iterable[Check]]) -> bool:
    """Nothing can run on a card that is only compiled for, so its kernels are taken to pass."""
    return not device.current().is_present or all(check.passed_or_warn() for check in checks())


def _in_words(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _devices_in_words(mesh: Mesh | None) -> str:
    kind = jax.local_devices()[0].device_kind if device.current().is_present else "the card"
    if mesh is None:
        return kind
    sizes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    return f"{mesh.size} of {kind} ({sizes})"


def _on_one_cpu(
    dtype: Any, config: BackboneConfig, drafter: Drafter, block_formats: Sequence[str]
) -> Path:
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
    if not _pass(lambda: matmul_check.checks(instructions, formats)):
        return Path("XLA on the CPU (the kernels failed their check)")
    return Path(f"CPU kernels ({instructions})", cpu_kernels=True)


def attention_shape(config: BackboneConfig, mesh: Mesh | None) -> tuple[int, int, int]:
    """The first of `attention_shapes`, which is the config's own."""
    return attention_shapes(config, mesh)[0]


def attention_shapes(config: BackboneConfig, mesh: Mesh | None) -> list[tuple[int, int, int]]:
    """For each size of attention: its heads and KV heads on one device, and the width of a head."""
    sizes = [(config.kv_heads, config.head_dim)]
    sizes += [layer.kv_shape(config) for layer in attention_layers(config).values()]
    parts = mesh.shape["tensor"] if mesh else 1
    parts = 1 if any(kv_heads % parts for kv_heads, _ in sizes) else parts
    return [
        (config.heads // parts, kv_heads // parts, width)
        for kv_heads, width in dict.fromkeys(sizes)
    ]
