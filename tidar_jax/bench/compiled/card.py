"""Makes XLA compile for a GPU from a description of it. Nothing can run on such a device."""

import contextlib
import importlib.metadata
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.topologies import get_topology_desc
from jax.sharding import AbstractDevice, AbstractMesh, Sharding, make_single_device_sharding

from tidar_jax import device
from tidar_jax.errors import UsageError
from tidar_jax.kernels.attention import fused_attention


class Card(NamedTuple):
    name: str
    memory_bytes: int
    description_file: str

    @property
    def usable_bytes(self) -> int:
        """What JAX allocates, unless XLA_PYTHON_CLIENT_MEM_FRACTION is set."""
        return round(0.75 * self.memory_bytes)


CARDS = {"h100": Card("NVIDIA H100 80GB HBM3", 84_942_979_072, "h100_sxm.txtpb")}
OPTIONS_WITHOUT_CARD: dict[str, Any] = {"xla_gpu_enable_cub_radix_sort": False}
"""CUB asks the card how much scratch memory a sort needs, so XLA's own sort takes its place."""


def connect(card: Card) -> Sharding:
    """Returns the placement that makes a program compile for this card."""
    return make_single_device_sharding(devices(card, 1)[0])


def devices(card: Card, count: int) -> list[Any]:
    """Returns this many cards of one machine, to compile for.

    XLA reads its settings once, so call this before anything else uses a device.
    """
    try:
        importlib.metadata.version("jax-cuda12-plugin")
        nvcc = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(
            '--compile-for needs the CUDA compiler, on Linux: pip install "tidar-jax[compile]"'
        ) from None
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # it would look for a driver
    cuda_flag = f"--xla_gpu_cuda_data_dir={nvcc.locate_file('nvidia/cuda_nvcc')}"
    os.environ["XLA_FLAGS"] = f"{cuda_flag} {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program dumps no thunks
    description = Path(__file__).with_name(card.description_file).read_text(encoding="utf-8")
    topology = get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return topology.devices


@contextlib.contextmanager
def tracing_for(where: Sharding) -> Iterator[None]:
    """Makes our code, Pallas's and JAX's cuDNN attention trace and lower for this card."""
    gpu: Any = next(iter(where.device_set))
    capability = _version(gpu.compute_capability)
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(gpu.device_kind, None, "gpu"))
    with (
        device.tracing_for("gpu", capability),
        jax.sharding.use_abstract_mesh(mesh),
        # JAX would ask this machine's card, find none, and refuse heads above 128.
        patch.object(cudnn, "check_compute_capability", lambda at: capability >= _version(at)),
    ):
        yield


def compile_step(lowered: Any) -> tuple[Any, int]:
    """Also returns the number of launches. XLA's command buffer, a CUDA graph, counts as one."""
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile(OPTIONS_WITHOUT_CARD | {"xla_dump_to": folder})
        [thunks] = Path(folder).glob("*.thunk_sequence_after_thunk_passes.txt")
        lines = thunks.read_text(encoding="utf-8").splitlines()
    return compiled, sum(line[:1].isdigit() for line in lines)  # a graph's kernels are indented


def compiles_cudnn(where: Sharding) -> bool:
    """Whether this JAX compiles cuDNN's attention with no card. 0.11.2 does, and 0.12.1 fails."""
    try:
        importlib.metadata.version("nvidia-cudnn-cu12")
    except importlib.metadata.PackageNotFoundError:
        raise UsageError(
            'the training steps need cuDNN: pip install "tidar-jax[compile]"'
        ) from None
    heads = jax.ShapeDtypeStruct((1, 64, 2, 64), jnp.bfloat16, sharding=where)
    mask = jax.ShapeDtypeStruct((1, 64, 64), bool, sharding=where)
    with tracing_for(where):
        lowered = jax.jit(fused_attention).lower(heads, heads, heads, mask)
    try:
        lowered.compile(OPTIONS_WITHOUT_CARD)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _version(text: str) -> tuple[int, int]:
    major, minor = text.split(".")
    return int(major), int(minor)
