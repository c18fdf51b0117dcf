"""One decoder layer: a token mixer and a feed-forward block, each with its norms.

    x += mixer(norm(x))
    x += feed_forward(norm(x))

Some models then add the token's embedding for this layer, and multiply `x` by a number.

The parts are in `model/parts`. This file knows none of their weights or arithmetic.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import pydantic

from tidar_jax.errors import UsageError
from tidar_jax.model.cache.groups import RecurrentState
from tidar_jax.model.cache.recurrent import StateSpec
from tidar_jax.model.cache.spec import ATTENTION, RECURRENT, PageSpec
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.attention import Attention
from tidar_jax.model.parts.convolution import ShortConvolution
from tidar_jax.model.parts.deltanet import GatedDeltaNet
from tidar_jax.model.parts.experts import Experts
from tidar_jax.model.parts.experts_beside_mlp import ExpertsBesideMlp
from tidar_jax.model.parts.layer_embedding import LayerEmbedding, layer_embedding_specs
from tidar_jax.model.parts.mamba import Mamba2
from tidar_jax.model.parts.mlp import Mlp
from tidar_jax.model.parts.part import (
    KINDS,
    FeedForward,
    Hidden,
    LayerInputs,
    Mixer,
    Part,
    Routing,
    WeightSpec,
    norm_spec,
)

__all__ = [
    "Attention",
    "Experts",
    "ExpertsBesideMlp",
    "GatedDeltaNet",
    "LayerSpec",
    "Mamba2",
    "Mlp",
    "ShortConvolution",
    "layer_embedding_specs",
]


@dataclass(frozen=True)
class LayerSpec:
    """The parts of one layer. The defaults are Llama's."""

    mixer: Mixer = dataclasses.field(default_factory=Attention)
    feed_forward: FeedForward = dataclasses.field(default_factory=Mlp)

    @property
    def parts(self) -> tuple[Part, Part]:
        return self.mixer, self.feed_forward

    def to_json(self) -> dict[str, Any]:
        parts = {"mixer": self.mixer, "feed_forward": self.feed_forward}
        return {key: {"kind": p.kind} | dataclasses.asdict(p) for key, p in parts.items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "LayerSpec":
        """Parses a stored spec. Version 1 has only attention settings, and implies an MLP."""
        if "mixer" not in stored:
            stored = {"mixer": {"kind": Attention.kind} | stored}
        return cls(**{key: _part_from_json(dict(fields)) for key, fields in stored.items()})


def _part_from_json(fields: dict[str, Any]) -> Any:
    if (kind := fields.pop("kind")) not in KINDS:
        raise UsageError(f"the model has a part of the kind {kind!r}, which is not supported")
    return pydantic.TypeAdapter(KINDS[kind]).validate_python(fields)


def layer_specs(specs: list[LayerSpec]) -> tuple[LayerSpec, ...]:
    """Returns the canonical `BackboneConfig.layer_specs`: empty if every layer is the default, so
    that equal models compare equal."""
    return () if set(specs) <= {LayerSpec()} else tuple(specs)


def specs_of(config: BackboneConfig) -> tuple[LayerSpec, ...]:
    """A spec for each of the model's layers."""
    return config.layer_specs or (LayerSpec(),) * config.layers


def attention_layers(config: BackboneConfig) -> dict[int, Attention]:
    mixers = enumerate(spec.mixer for spec in specs_of(config))
    return {index: mixer for index, mixer in mixers if isinstance(mixer, Attention)}


def shared_kv_layers(config: BackboneConfig) -> dict[int, Attention]:
    """The layers whose keys and values later layers read."""
    layers, shared = attention_layers(config), {}
    for index, layer in layers.items():
        if layer.kv_layer is None:
            continue
        source = layers.get(layer.kv_layer)
        if not source or layer.kv_layer >= index or source.kv_layer is not None:
            raise UsageError(
                f"layer {index} reads the keys of layer {layer.kv_layer}, which has none for it"
            )
        if (source.window, source.kv_shape(config)) != (layer.window, layer.kv_shape(config)):
            raise UsageError(
                f"layer {index} reads layer {layer.kv_layer}'s keys, but its window or heads differ"
            )
        shared[layer.kv_layer] = source
    return shared


def attention_pages(config: BackboneConfig, dtype: Any) -> PageSpec:
    """The cache store for the keys and values of a network whose heads have one size."""
    return attention_stores(config, dtype)[ATTENTION]


def attention_stores(config: BackboneConfig, dtype: Any) -> dict[str, PageSpec]:
    """The cache stores for a network's keys and values: one for each shape of heads."""
    attention, stores = attention_layers(config), dict[tuple[str, int], list[Any]]()
    for index, spec in enumerate(specs_of(config)):
        kind, layer = spec.mixer.cache_group(config), attention.get(index, Attention())
        if not isinstance(kind, RecurrentState) and layer.kv_layer is None:
            store = (layer.store(config), layer.cached_width(config, dtype))
            stores.setdefault(store, [None] * config.layers)[index] = kind
    if not stores:
        raise UsageError("a model without any attention layer is not supported")
    return {
        name: PageSpec(tuple(kinds), width, dtype)
        for (name, width), kinds in sorted(stores.items())
    }


def recurrent_layers(config: BackboneConfig) -> dict[int, RecurrentState]:
    """The state of each recurrent layer, by the layer's number."""
    kinds = enumerate(spec.mixer.cache_group(config) for spec in specs_of(config))
    return {index: kind for index, kind in kinds if isinstance(kind, RecurrentState)}


def layers_after_recurrent(config: BackboneConfig) -> int:
    """How many layers follow the last recurrent one. Masks can run only through these."""
    return config.layers - 1 - max(recurrent_layers(config), default=-1)


def recurrent_stores(config: BackboneConfig) -> dict[str, StateSpec]:
    """The cache store for a network's recurrent states, if it has any."""
    layers = recurrent_layers(config)
    if len(kinds := set(layers.values())) > 1:
        raise UsageError("a model whose recurrent layers differ in size is not supported")
    return {RECURRENT: StateSpec(kinds.pop(), tuple(layers))} if kinds else {}


def weight_specs(config: BackboneConfig, index: int) -> dict[str, WeightSpec]:
    """All the weights of one layer, by name."""
    spec, width = specs_of(config)[index], config.width
    specs = {"attention_norm": norm_spec(width, "input_layernorm", "attn_norm")}
    specs |= spec.mixer.weights(config)
    if config.output_norms:
        names = ("post_attention_layernorm", "post_attention_norm")
        specs["attention_output_norm"] = norm_spec(width, *names)
    before = "pre_feedforward_layernorm" if config.output_norms else "post_attention_layernorm"
    specs["mlp_norm"] = norm_spec(width, before, "ffn_norm")
    specs |= spec.feed_forward.weights(config)
    if config.output_norms:
        specs["mlp_output_norm"] = norm_spec(width, "post_feedforward_layernorm", "post_ffw_norm")
    if config.layer_embedding_width:
        specs |= LayerEmbedding().weights(config)
    if config.scaled_layers:
        specs["layer_scale"] = norm_spec(1, "layer_scalar", "layer_output_scale")
    return specs


def adapted_weights(config: BackboneConfig, index: int) -> dict[str, dict[str, WeightSpec]]:
    """By group, the linear maps of one layer that a drafter may correct with adapters."""
    spec = specs_of(config)[index]
    return spec.mixer.adapted(config) | spec.feed_forward.adapted(config)


def active_weights(config: BackboneConfig, index: int, tokens: Any = 1) -> Any:
    """The number of one layer's matrix weights that a pass of this many tokens reads.

    For a mixture of experts it is the expected number, if each token chose its experts at random.
    """
    return sum(
        math.prod(spec.shape) * (1 - (1 - spec.active_share) ** tokens)
        for spec in weight_specs(config, index).values()
        if len(spec.shape) > 1
    )


def routed_weights(config: BackboneConfig, index: int) -> int:
    """The part of a layer's `active_weights` for one token that a router chooses."""
    specs = weight_specs(config, index).values()
    return round(sum(math.prod(s.shape) * s.active_share for s in specs if s.active_share < 1))


def has_experts(config: BackboneConfig) -> bool:
    return any(routed_weights(config, index) for index in range(config.layers))


def why_no_kernel(config: BackboneConfig) -> str | None:
    """Why the CPU kernels cannot run some part of this model, or None if they can run all."""
    parts = dict.fromkeys(part for spec in specs_of(config) for part in spec.parts)
    return next(filter(None, (part.why_no_kernel(config) for part in parts)), None)


def run_layer(
    spec: LayerSpec, x: Hidden, pool: Any, inputs: LayerInputs, cpu_kernels: bool
) -> tuple[Hidden, Any, Routing | None]:
    """Returns the new states, the updated cache pool and, if a router ran in JAX, its routing."""
    config, routing = inputs.config, None

    def add(x: Hidden, output: Hidden, output_norm: str) -> Hidden:
        output = inputs.norm(output_norm, output) if output_norm in inputs.weights else output
        return x + (output if config.residual_scale == 1 else output * config.residual_scale)

    if cpu_kernels and not spec.mixer.why_no_kernel(config):
        x, pool = spec.mixer.run_kernel(x, pool, inputs)
    else:
        output, pool = spec.mixer.run(inputs.norm("attention_norm", x), pool, inputs)
        x = add(x, output, "attention_output_norm")

    scale, blocks = inputs.weights.get("layer_scale"), [("mlp", spec.feed_forward)]
    if config.layer_embedding_width:
        blocks.append(("layer_embedding", LayerEmbedding()))
    for name, part in blocks:
        final_scale = scale if name == blocks[-1][0] else None
        if cpu_kernels and not part.why_no_kernel(config):
            x = part.run_kernel(x, inputs._replace(final_scale=final_scale))
            continue
        normed = inputs.norm(f"{name}_norm", x) if f"{name}_norm" in inputs.weights else x
        output, routed = part.run(normed, inputs._replace(residual=x))
        x, routing = add(x, output, f"{name}_output_norm"), routing or routed
        if final_scale is not None:
            x = (x * final_scale).astype(x.dtype)
    return nn.with_logical_constraint(x, ("batch", None, None)), pool, routing
