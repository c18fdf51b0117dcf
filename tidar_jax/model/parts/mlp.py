"""The gated MLP: `down(activation(gate(x)) * up(x))`."""

from dataclasses import dataclass
from typing import ClassVar

from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.kernel_call import KERNEL_ACTIVATIONS, call_kernel, linear_weights
from tidar_jax.model.parts.part import (
    ACTIVATIONS,
    FeedForward,
    Hidden,
    LayerInputs,
    WeightSpec,
    with_biases,
)

IN, OUT = ("mlp_in", ("gate", "up")), ("mlp_out", ("down",))


@dataclass(frozen=True)
class Mlp(FeedForward):
    kind: ClassVar[str] = "mlp"
    groups: ClassVar = dict([IN, OUT])

    width: int | None = None
    """This layer's hidden width, if it differs from the model's."""

    def width_in(self, config: BackboneConfig) -> int:
        return self.width or config.mlp_width

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        shape, axes = (self.width_in(config), config.width), ("mlp", "embed")
        gate = WeightSpec(shape, axes, "mlp.gate_proj", "ffn_gate")
        up = WeightSpec(shape, axes, "mlp.up_proj", "ffn_up")
        down = WeightSpec(shape[::-1], axes[::-1], "mlp.down_proj", "ffn_down", precision="higher")
        return with_biases(config, gate=gate, up=up) | with_biases(config, down=down)

    def run(self, x: Hidden, inputs: LayerInputs) -> tuple[Hidden, None]:
        gate, up = inputs.linear(x, *IN)
        [output] = inputs.linear(ACTIVATIONS[inputs.config.activation](gate) * up, *OUT)
        return output, None

    def run_kernel(self, x: Hidden, inputs: LayerInputs) -> Hidden:
        [x] = call_kernel(
            "tidar_mlp",
            x,
            inputs,
            [None, *linear_weights(inputs, *IN), *linear_weights(inputs, *OUT)],  # no embeddings
            norm_prefix="mlp",
            mlp_width=self.width_in(inputs.config),
            activation=KERNEL_ACTIVATIONS.index(inputs.config.activation),
        )
        return x
