"""A mixture of experts: a router sends each token to a few gated MLPs, and sums their outputs.

An expert runs only on the tokens that chose it, and has no capacity limit, so no token is dropped.
A tie in the router goes to the expert with the lower number. A token's output therefore does not
depend on the other tokens of the pass, which is what keeps drafting exact.

`run` uses the grouped product in `kernels/grouped.py`. `run_kernel` calls `tidar_experts`, whose
code is in `kernels/cpu/parts/experts.h`.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from tidar_jax.kernels import sums
from tidar_jax.kernels.grouped import apply_experts
from tidar_jax.kernels.matmul import project
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.kernel_call import KERNEL_ACTIVATIONS, call_kernel, linear_weights
from tidar_jax.model.parts.part import (
    ACTIVATIONS,
    FeedForward,
    Hidden,
    LayerInputs,
    Routing,
    WeightSpec,
)

EXPERT_WEIGHTS = ("expert_gate", "expert_up", "expert_down")
SHARED_IN, SHARED_OUT = (
    ("shared_in", ("shared_gate", "shared_up")),
    ("shared_out", ("shared_down",)),
)
PARALLEL_ADAPTER = ("bypass_in", ("bypass",))
"""A drafter has one LoRA that runs in parallel with all the experts, and not one per expert."""


@dataclass(frozen=True)
class Experts(FeedForward):
    kind: ClassVar[str] = "experts"

    count: int
    per_token: int
    width: int
    """The hidden width of one expert."""
    normalize: bool = True
    """Whether the chosen experts' weights sum to 1. If not, they are the softmax over all."""
    shared_width: int = 0
    """The hidden width of an expert that every token uses as well, or 0 for none."""

    def weights(self, config: BackboneConfig) -> dict[str, WeightSpec]:
        shape, axes = (self.count, config.width), (None, "embed")
        specs = {"router": WeightSpec(shape, axes, "mlp.gate", "ffn_gate_inp", precision="full")}
        for name, spec in _gated_mlp(config, self.width, "expert_mlp").items():
            specs[f"expert_{name}"] = spec._replace(
                shape=(self.count, *spec.shape),
                axes=("expert", *spec.axes),
                hf_name=f"mlp.experts.{{}}.{name}_proj",
                gguf_name=f"ffn_{name}_exps",
                active_share=self.per_token / self.count,
            )
        if self.shared_width:
            for name, spec in _gated_mlp(config, self.shared_width, "shared_mlp").items():
                specs[f"shared_{name}"] = spec._replace(
                    hf_name=f"mlp.shared_expert.{name}_proj", gguf_name=f"ffn_{name}_shexp"
                )
        return specs

    def adapted(self, config: BackboneConfig) -> dict[str, dict[str, WeightSpec]]:
        group, [name] = PARALLEL_ADAPTER
        return {group: {name: WeightSpec((config.width, config.width), ("embed", "embed"))}}

    def run(self, x: Hidden, inputs: LayerInputs) -> tuple[Hidden, Routing]:
        activation = ACTIVATIONS[inputs.config.activation]
        [logits] = inputs.project(x, [inputs.weights["router"]], jnp.float32)
        softmax: Any = sums.softmax if inputs.batch_invariant else jax.nn.softmax
        probabilities = softmax(logits)
        top_logits, chosen = jax.lax.top_k(logits, self.per_token)
        if self.normalize:
            weights = softmax(top_logits)
        else:
            weights = jnp.take_along_axis(probabilities, chosen, axis=-1)

        segment, index = inputs.layout.segment_and_index()
        is_skipped = (segment < 0) | (inputs.masks_skip_experts & (index >= inputs.layout.real_len))
        gates, ups, downs = (inputs.weights[name] for name in EXPERT_WEIGHTS)
        routed = jnp.where(is_skipped[..., None], self.count, chosen)
        output = apply_experts(
            x,
            routed,
            weights,
            gates,
            ups,
            downs,
            activation,
            batch_invariant=inputs.batch_invariant,
        )
        if self.shared_width:
            gate, up = inputs.linear(x, *SHARED_IN)
            output += inputs.linear(activation(gate) * up, *SHARED_OUT)[0]
        group, names = PARALLEL_ADAPTER
        if group in inputs.adapters:
            [low_rank] = project(x, [inputs.adapters[group]])
            output += inputs.corrections(low_rank, names)[0]
        return output, Routing(probabilities, chosen)

    def run_kernel(self, x: Hidden, inputs: LayerInputs) -> Hidden:
        weights = [inputs.weights[name] for name in ("router", *EXPERT_WEIGHTS)]
        for group in (SHARED_IN, SHARED_OUT, PARALLEL_ADAPTER):
            weights += linear_weights(inputs, *group)
        [x] = call_kernel(
            "tidar_experts",
            x,
            inputs,
            weights,
            norm_prefix="mlp",
            count=self.count,
            per_token=self.per_token,
            expert_width=self.width,
            normalize=self.normalize,
            masks_skip_experts=inputs.masks_skip_experts,
            shared_width=self.shared_width,
            activation=KERNEL_ACTIVATIONS.index(inputs.config.activation),
        )
        return x


def _gated_mlp(config: BackboneConfig, hidden_width: int, axis: str) -> dict[str, WeightSpec]:
    into = WeightSpec((hidden_width, config.width), (axis, "embed"))
    down = WeightSpec(into.shape[::-1], into.axes[::-1], precision="higher")
    return {"gate": into, "up": into, "down": down}
