"""LFM2's gated short convolution: `out(gate(x) * convolve(input_gate(x) * in(x)))`."""

from dataclasses import dataclass
from typing import Any, ClassVar

from jaxtyping import Array

from tidar_jax.kernels.recurrence import Recurrence
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.part import Hidden, LayerInputs, WeightSpec
from tidar_jax.model.parts.recurrent import RecurrentMixer, biases, projection, vector


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(RecurrentMixer):
    kind: ClassVar[str] = "short_convolution"

    taps: int = 3
    """The length of the convolution."""
    bias: bool = False
    """Whether the convolution and the projections have biases."""

    def recurrence(self, config: BackboneConfig) -> Recurrence:
        return Recurrence("convolution", config.width, self.taps)

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        width = config.width
        into = projection(width, width, "conv.in_proj", "shortconv.in_proj", "heads")
        specs = dict.fromkeys(("mixer_input_gate", "mixer_gate", "mixer_in"), into) | {
            "convolution": vector(self.taps * width, "conv.conv", "shortconv.conv", 1 / self.taps),
            "mixer_out": WeightSpec(
                into.shape, into.axes[::-1], "conv.out_proj", "shortconv.out_proj"
            ),
        }
        return specs | biases(specs, dict.fromkeys(specs if self.bias else (), width))

    def gated(self, outputs: Array, gate: Array, inputs: LayerInputs) -> Array:
        return outputs * gate

    def run_kernel(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        return self.call_kernel(x, pool, inputs)
