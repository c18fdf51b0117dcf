"""Gated DeltaNet (arXiv 2412.06464), as in Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
from jaxtyping import Array

from tidar_jax.kernels.recurrence import Recurrence
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.part import Hidden, LayerInputs, WeightSpec
from tidar_jax.model.parts.recurrent import RecurrentMixer, projection, vector


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(RecurrentMixer):
    kind: ClassVar[str] = "gated_deltanet"

    heads: int
    """The heads of values. Each has a state, and several may share one head of keys and queries."""
    key_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4
    """The length of the convolution."""
    tiled_heads: bool = False
    """Whether the heads use the key heads 0 1 0 1, as in Qwen3.5's GGUF files, and not 0 0 1 1.
    Reordering them would cut the blocks of a quantised output matrix."""

    def recurrence(self, config: BackboneConfig) -> Recurrence:
        channels = 2 * self.key_heads * self.key_dim + self.heads * self.value_dim
        sizes = (self.heads, self.key_heads, self.key_dim, self.value_dim)
        return Recurrence("delta", channels, self.taps, *sizes, self.tiled_heads)

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        width, heads, values = config.width, self.heads, self.heads * self.value_dim
        channels = self.recurrence(config).channels
        specs = {
            "mixer_in": projection(channels, width, "in_proj_qkv", "attn_qkv", "heads"),
            "mixer_gate": projection(values, width, "in_proj_z", "attn_gate", "heads"),
            "mixer_beta": projection(heads, width, "in_proj_b", "ssm_beta", None),
            "mixer_step": projection(heads, width, "in_proj_a", "ssm_alpha", None),
            "convolution": vector(self.taps * channels, "conv1d", "ssm_conv1d", 1 / self.taps),
            "step_offset": vector(heads, "dt_bias", "ssm_dt", 0.0),
            "decay_rate": vector(heads, "A_log", "ssm_a", -1.0),
            "gated_norm_scale": vector(self.value_dim, "norm", "ssm_norm", 1.0),
            "mixer_out": WeightSpec((width, values), ("embed", "heads"), "out_proj", "ssm_out"),
        }
        return {n: s._replace(hf_name=f"linear_attn.{s.hf_name}") for n, s in specs.items()}

    def gated(self, outputs: Array, gate: Array, inputs: LayerInputs) -> Array:
        by_head = outputs.reshape(*outputs.shape[:-1], self.heads, self.value_dim)
        return inputs.norm("gated_norm_scale", by_head).reshape(gate.shape) * jax.nn.silu(gate)

    def run_kernel(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        return self.call_kernel(x, pool, inputs)
