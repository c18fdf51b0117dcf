"""What the device can do. Code asks for a capability here, and never for the backend's name."""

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
    has_16_bit_floats: bool
    """Without them, XLA widens a whole array of 16-bit floats to use any part of it."""
    branches_cheaply: bool
    """A loop or a condition on a computed value costs little, so it pays to skip needless work."""

    # The engine's defaults.

    default_dtype: str


CPU = Device(
    platform="cpu",
    is_host=True,
    scans_layers=False,
    has_16_bit_floats=False,
    branches_cheaply=True,
    default_dtype="float32",
)
ACCELERATOR = Device(
    platform="gpu",
    is_host=False,
    scans_layers=True,
    has_16_bit_floats=True,
    branches_cheaply=False,
    default_dtype="bfloat16",
)


def current() -> Device:
    platform = jax.default_backend()
    return CPU if platform == "cpu" else replace(ACCELERATOR, platform=platform)
