"""Experts in parallel with a gated MLP, as in Gemma 4. Each branch has norms of its own.

    output = norm(mlp(norm(x))) + norm(experts(norm(x)))

The router also normalises `x` for itself, and each expert's weight has a learnt factor.
"""

from dataclasses import dataclass
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts import mlp
from tidar_jax.model.parts.experts import Experts
from tidar_jax.model.parts.part import Hidden, LayerInputs, Routing, WeightSpec, norm_spec


@dataclass(frozen=True)
class ExpertsBesideMlp(Experts):
    kind: ClassVar[str] = "experts_beside_mlp"

    mlp_width: int | None = None
    """The MLP's hidden width, if it differs from the model's."""

    def __post_init__(self) -> None:
        if self.shared_width:
            raise ValueError("experts beside an MLP have no shared expert")

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        width, ones = config.width, nn.initializers.ones
        specs = mlp.Mlp(self.mlp_width).weights(config) | super().weights(config)
        return specs | {
            "router": specs["router"]._replace(hf_name="router.proj"),
            "router_scale": norm_spec(width, "router.scale", "ffn_gate_inp.scale"),
            "expert_scale": WeightSpec(
                (self.count,), (None,), "router.per_expert_scale", "ffn_down_exps.scale", ones
            ),
            "dense_output_norm": norm_spec(
                width, "post_feedforward_layernorm_1", "post_ffw_norm_1"
            ),
            "experts_norm": norm_spec(width, "pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
            "experts_output_norm": norm_spec(
                width, "post_feedforward_layernorm_2", "post_ffw_norm_2"
            ),
        }

    def run(self, x: Hidden, inputs: LayerInputs) -> tuple[Hidden, Routing]:
        residual = x if inputs.residual is None else inputs.residual
        for_router = inputs.norm("router_scale", residual)
        [logits] = inputs.project(for_router, [inputs.weights["router"]], jnp.float32)
        routing, weights = self._route(logits * inputs.config.width**-0.5, inputs)
        weights *= inputs.weights["expert_scale"][routing.chosen]
        mixed = self._mix(inputs.norm("experts_norm", residual), routing.chosen, weights, inputs)
        dense, _ = mlp.Mlp(self.mlp_width).run(x, inputs)
        output = inputs.norm("dense_output_norm", dense) + inputs.norm("experts_output_norm", mixed)
        return self._with_adapter(output, x, inputs), routing

    def run_kernel(self, x: Hidden, inputs: LayerInputs) -> Hidden:
        width = mlp.Mlp(self.mlp_width).width_in(inputs.config)
        return self._call_kernel(x, inputs, (mlp.IN, mlp.OUT), width)
