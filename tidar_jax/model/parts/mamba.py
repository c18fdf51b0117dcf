"""Mamba-2 (arXiv 2405.21060), as in Granite 4. Its x, B and C are our values, keys and queries."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jaxtyping import Array

from tidar_jax.kernels.recurrence import Recurrence
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.part import Hidden, LayerInputs, WeightSpec
from tidar_jax.model.parts.recurrent import RecurrentMixer, biases, projection, vector
from tidar_jax.model.weights import rms_norm


@dataclass(frozen=True, kw_only=True)
class Mamba2(RecurrentMixer):
    kind: ClassVar[str] = "mamba2"

    heads: int
    key_heads: int
    """Mamba's groups. The output's norm has the same groups."""
    key_dim: int
    """Mamba's state size."""
    value_dim: int
    taps: int = 4
    """The length of the convolution."""
    convolution_bias: bool = True
    projection_bias: bool = False

    def recurrence(self, config: BackboneConfig) -> Recurrence:
        channels = self.heads * self.value_dim + 2 * self.key_heads * self.key_dim
        sizes = (self.heads, self.key_heads, self.key_dim, self.value_dim)
        return Recurrence("mamba", channels, self.taps, *sizes)

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        width, heads, values = config.width, self.heads, self.heads * self.value_dim
        channels = self.recurrence(config).channels
        specs = {
            "mixer_gate": projection(values, width, "in_proj", "ssm_in", "heads"),
            "mixer_in": projection(channels, width, "in_proj", "ssm_in", "heads"),
            "mixer_step": projection(heads, width, "in_proj", "ssm_in", None),
            "mixer_out": WeightSpec((width, values), ("embed", "heads"), "out_proj", "ssm_out"),
        }
        biased = {name: spec.shape[0] for name, spec in specs.items() if self.projection_bias}
        biased |= {"convolution": channels} if self.convolution_bias else {}
        specs |= {
            "convolution": vector(self.taps * channels, "conv1d", "ssm_conv1d", 1 / self.taps),
            "step_offset": vector(heads, "dt_bias", "ssm_dt", 0.0),
            "decay_rate": vector(heads, "A_log", "ssm_a", -1.0),
            "skip": vector(heads, "D", "ssm_d", 1.0),
            "gated_norm_scale": vector(values, "norm", "ssm_norm", 1.0),
        }
        specs |= biases(specs, biased)
        return {n: s._replace(hf_name=f"mamba.{s.hf_name}") for n, s in specs.items()}

    def gated(self, outputs: Array, gate: Array, inputs: LayerInputs) -> Array:
        by_group = (outputs * jax.nn.silu(gate)).reshape(*gate.shape[:-1], self.key_heads, -1)
        normed = rms_norm(by_group, inputs.config.norm_eps, None, inputs.batch_invariant)
        return normed.reshape(gate.shape) * inputs.weights["gated_norm_scale"]

    def run_kernel(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        return self.call_kernel(x, pool, inputs)
