"""What the device can do. Code asks for a capability here, and never for the backend's name."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace

import jax


@dataclass(frozen=True)
class Device:
    platform: str
    """JAX's name for it. It selects the kernels that are written for one platform."""
    is_host: bool
    """It is the CPU that Python runs on, and its memory is the machine's."""

    # How XLA compiles for it.

    scans_layers: bool
    """A scan over stacked layers is worth its shorter compilation. A CPU would copy each layer."""
    scans_in_decoding: bool
    """The same for a decode step. On a GPU the copies would triple the bytes that it moves."""
    has_16_bit_floats: bool
    """Without them, XLA widens a whole array of 16-bit floats to use any part of it."""
    branches_cheaply: bool
    """A loop or a condition on a computed value costs little, so it pays to skip needless work."""
    shortest_band: int
    """The fewest queries that banded attention takes at once."""

    # The engine's defaults.

    default_dtype: str
    max_rows: int
    """The rows that an engine decodes at once."""
    served_rows: int
    """The same for a server, whose pool has a fixed size."""
    token_budget: int
    """The most tokens in a step: enough to hide the time that it takes to read the weights."""
    budget_divisors: tuple[int, ...]
    """A smaller step is padded to the budget divided by one of these. Each size is a program."""
    prefill_chunk: int
    """The prompt tokens in each pass of `decode_tokens`."""
    draft_rows: tuple[int, ...]
    """The numbers of rows for which a drafting program is compiled."""
    max_planned_tokens: int
    """The most tokens that the default plan verifies for one row in one step."""

    # Which card it is.

    compute_capability: tuple[int, int] | None = None
    """The generation of an NVIDIA card: (8, 0) for an A100, and (9, 0) for an H100."""
    is_present: bool = True
    """False if programs are only compiled for it, so that no kernel can be checked on it."""

    @property
    def why_no_gpu_kernels(self) -> str | None:
        """The kernels in `kernels.gpu` use instructions that only the H100's generation has."""
        if self.compute_capability != (9, 0):
            return "the GPU kernels need an H100 or an H200"
        if jax.__version_info__ < (0, 11, 2):
            return "the GPU kernels need jax 0.11.2 or later, and so Python 3.12"
        return None


CPU = Device(
    platform="cpu",
    is_host=True,
    scans_layers=False,
    scans_in_decoding=False,
    has_16_bit_floats=False,
    branches_cheaply=True,
    shortest_band=128,
    default_dtype="float32",
    max_rows=32,
    served_rows=8,
    token_budget=64,
    budget_divisors=(64, 16, 4, 2),
    prefill_chunk=64,
    draft_rows=(1, 2, 4),
    max_planned_tokens=12,
)
ACCELERATOR = Device(
    platform="gpu",
    is_host=False,
    scans_layers=True,
    scans_in_decoding=False,
    has_16_bit_floats=True,
    branches_cheaply=False,
    shortest_band=512,
    default_dtype="bfloat16",
    max_rows=256,
    served_rows=64,
    token_budget=512,
    budget_divisors=(128, 32, 8, 4, 2),
    prefill_chunk=256,
    draft_rows=(2, 16, 64),
    max_planned_tokens=16,
)


_target: ContextVar[Device | None] = ContextVar("target", default=None)


def current() -> Device:
    return _target.get() or _present(jax.default_backend())


@contextlib.contextmanager
def tracing_for(platform: str, compute_capability: tuple[int, int] | None = None) -> Iterator[None]:
    """Within this, programs are traced as for another device, which need not be present."""
    target = replace(_defaults(platform), compute_capability=compute_capability, is_present=False)
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def _present(platform: str) -> Device:
    if platform != "gpu":
        return _defaults(platform)
    version = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    major, dot, minor = version.partition(".")  # only NVIDIA's cards give "major.minor"
    capability = (int(major), int(minor)) if dot else None
    return replace(_defaults(platform), compute_capability=capability)


def _defaults(platform: str) -> Device:
    if platform == "cpu":
        return CPU
    return replace(ACCELERATOR, platform=platform, scans_in_decoding=platform == "tpu")
