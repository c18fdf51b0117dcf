"""A mixture of experts: a router sends each token to a few gated MLPs, and sums their outputs.

An expert runs only on the tokens that chose it, and has no capacity limit, so no token is dropped.
A tie in the router goes to the expert with the lower number. A token's output therefore does not
depend on the other tokens of the pass, which is what keeps drafting exact.

`run` uses the grouped product in `kernels/grouped.py`. `run_kernel` calls `tidar_experts`, whose
code is in `kernels/cpu/parts/experts.h`.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.kernels import sums
from tidar_jax.kernels.gating import ClampedSwiglu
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
KERNEL_WEIGHTS = (
    *("router", "router_bias", "selection_bias", "expert_scale"),
    *EXPERT_WEIGHTS,
    *(f"{name}_bias" for name in EXPERT_WEIGHTS),
    *("shared_router", "router_scale", "experts_norm", "dense_output_norm", "experts_output_norm"),
)
"""In the order in which `experts.h` reads them."""
SIGMOID_EPS = 1e-6
"""Added to the sum by which sigmoid scores are normalised."""


@dataclass(frozen=True)
class Experts(FeedForward):
    kind: ClassVar[str] = "experts"

    count: int
    per_token: int
    width: int
    """The hidden width of one expert."""
    normalize: bool = True
    """Whether the chosen experts' weights sum to 1. If not, they are their scores."""
    shared_width: int = 0
    """The hidden width of an expert that every token uses as well, or 0 for none."""
    shared_gated: bool = False
    """Whether the shared expert's output is multiplied by a sigmoid gate."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """How the router's logits become scores. A softmax is over all the experts."""
    selection_bias: bool = False
    """Whether a bias is added to the scores to choose the experts, but not to weight them."""
    routed_scale: float = 1.0
    """Multiplies the chosen experts' weights."""
    biased: bool = False
    """Whether the router and the routed experts' projections have biases."""
    clamp: float | None = None
    """If set, the routed experts use `ClampedSwiglu` with this limit and with `sharpness`."""
    sharpness: float = 1.702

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
        for name in ("router", *EXPERT_WEIGHTS) if self.biased else ():
            spec = specs[name]
            specs[f"{name}_bias"] = spec._replace(
                shape=spec.shape[:-1],
                axes=spec.axes[:-1],
                init=nn.initializers.zeros,
                precision="full",
            )
        if self.selection_bias:
            names = ("mlp.expert_bias", "exp_probs_b")
            specs["selection_bias"] = WeightSpec(
                (self.count,), (None,), *names, nn.initializers.zeros
            )
        if self.shared_width and self.shared_gated:
            names = ("mlp.shared_expert_gate", "ffn_gate_inp_shexp")
            specs["shared_router"] = WeightSpec((1, config.width), axes, *names, precision="full")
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
        routers = [inputs.weights[n] for n in ("router", "shared_router") if n in inputs.weights]
        logits, *shared_logit = inputs.project(x, routers, jnp.float32)
        routing, weights = self._route(logits, inputs)
        output = self._mix(x, routing.chosen, weights, inputs)
        if self.shared_width:
            gate, up = inputs.linear(x, *SHARED_IN)
            [shared] = inputs.linear(ACTIVATIONS[inputs.config.activation](gate) * up, *SHARED_OUT)
            if shared_logit:
                shared *= jax.nn.sigmoid(shared_logit[0]).astype(x.dtype)
            output += shared
        return self._with_adapter(output, x, inputs), routing

    def run_kernel(self, x: Hidden, inputs: LayerInputs) -> Hidden:
        return self._call_kernel(x, inputs, (SHARED_IN, SHARED_OUT), self.shared_width)

    def _route(self, logits: Array, inputs: LayerInputs) -> tuple[Routing, Array]:
        """Also returns the chosen experts' weights."""
        if self.biased:
            logits += inputs.weights["router_bias"]
        softmax: Any = sums.softmax if inputs.batch_invariant else jax.nn.softmax
        probabilities = softmax(logits)
        scores = jax.nn.sigmoid(logits) if self.scoring == "sigmoid" else probabilities
        ranked = scores + inputs.weights["selection_bias"] if self.selection_bias else logits
        top, chosen = jax.lax.top_k(ranked, self.per_token)
        if self.normalize and self.scoring == "softmax":
            weights = softmax(
                jnp.take_along_axis(logits, chosen, -1) if self.selection_bias else top
            )
        else:
            weights = jnp.take_along_axis(scores, chosen, axis=-1)
            if self.normalize:
                weights /= _sum_in_order(weights, -1)[..., None] + SIGMOID_EPS
        if self.routed_scale != 1:
            weights *= self.routed_scale
        return Routing(probabilities, chosen), weights

    def _mix(self, x: Hidden, chosen: Array, weights: Array, inputs: LayerInputs) -> Hidden:
        """The weighted sum of the chosen experts' outputs."""
        segment, index = inputs.layout.segment_and_index()
        is_skipped = (segment < 0) | (inputs.masks_skip_experts & (index >= inputs.layout.real_len))
        gates, ups, downs = (inputs.weights[name] for name in EXPERT_WEIGHTS)
        gate_bias, up_bias, down_bias = (inputs.weights.get(f"{n}_bias") for n in EXPERT_WEIGHTS)
        activation: Any = ACTIVATIONS[inputs.config.activation]
        output = apply_experts(
            x,
            jnp.where(is_skipped[..., None], self.count, chosen),
            weights,
            gates,
            ups,
            downs,
            activation if self.clamp is None else ClampedSwiglu(self.clamp, self.sharpness),
            batch_invariant=inputs.batch_invariant,
            biases=(gate_bias, up_bias) if self.biased else None,  # type: ignore[arg-type]
        )
        if down_bias is None:
            return output
        if inputs.batch_invariant:
            # A weight of 16 bits makes the product exact, whether or not XLA fuses it with the sum.
            weights = jax.lax.reduce_precision(weights, 8, 15)
        bias = _sum_in_order(down_bias[chosen] * weights[..., None], -2)
        return output + jnp.where(is_skipped[..., None], 0, bias).astype(x.dtype)

    def _with_adapter(self, output: Hidden, x: Hidden, inputs: LayerInputs) -> Hidden:
        group, names = PARALLEL_ADAPTER
        if group not in inputs.adapters:
            return output
        [low_rank] = project(x, [inputs.adapters[group]])
        return output + inputs.corrections(low_rank, names)[0]

    def _call_kernel(
        self, x: Hidden, inputs: LayerInputs, shared_groups: Any, shared_width: int
    ) -> Hidden:
        """`shared_groups` are the projections of the MLP that every token uses."""
        weights = [inputs.weights.get(name) for name in KERNEL_WEIGHTS]
        for group in (*shared_groups, PARALLEL_ADAPTER):
            weights += linear_weights(inputs, *group)
        [x] = call_kernel(
            "tidar_experts",
            x,
            inputs,
            weights,
            norm_prefix="mlp",
            factors={
                "routed_scale": self.routed_scale,
                "clamp": self.clamp or 0.0,
                "sharpness": self.sharpness,
            },
            count=self.count,
            per_token=self.per_token,
            expert_width=self.width,
            normalize=self.normalize,
            sigmoid=self.scoring == "sigmoid",
            masks_skip_experts=inputs.masks_skip_experts,
            shared_width=shared_width,
            activation=KERNEL_ACTIVATIONS.index(inputs.config.activation),
        )
        return x


def _sum_in_order(terms: Array, axis: int) -> Array:
    """`sum` would leave the order to XLA, which chooses it by the size of the pass."""
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=axis))


def _gated_mlp(config: BackboneConfig, hidden_width: int, axis: str) -> dict[str, WeightSpec]:
    into = WeightSpec((hidden_width, config.width), (axis, "embed"))
    down = WeightSpec(into.shape[::-1], into.axes[::-1], precision="higher")
    return {"gate": into, "up": into, "down": down}
