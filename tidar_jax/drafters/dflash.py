"""A DFlash drafter (arXiv 2602.06036): a small transformer that borrows the backbone's embedding.

Its layers run only a block of the anchor and masks, and never the text. The text's keys and values
come from the backbone's hidden states, joined into one vector that all of its layers share:

    outputs of the tapped layers → join → norm → each layer's key and value → its cache store

`checkpoints/drafters/dflash.py` imports the published checkpoints.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import flax.linen as nn
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array

from tidar_jax.decoding.sources.block import BlockSource
from tidar_jax.decoding.sources.source import DraftRequest
from tidar_jax.decoding.state import DecodeState
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.drafters.masks import run_block
from tidar_jax.kernels.matmul import Matrix, project
from tidar_jax.model import layer as layers
from tidar_jax.model import rope
from tidar_jax.model.cache import Cache
from tidar_jax.model.cache.spec import ATTENTION, PageSpec
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import DraftCost, Drafter, WeightSpecs
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params
from tidar_jax.model.parts.part import WeightSpec
from tidar_jax.model.quantization import block_formats, quantize_weight
from tidar_jax.model.transformer import layer_positions
from tidar_jax.model.weights import Weights, rms_norm

STORE = "drafter"
"""The name of the cache store for its keys and values."""
PREFIX = "own_"
"""The names of its layers and its final norm begin with this, to differ from the backbone's."""
FORMAT = "Q8_0"


@dataclass(frozen=True, kw_only=True)
class DFlash(Drafter):
    kind: ClassVar[str] = "dflash"
    shift: ClassVar[int] = 0
    block_formats: ClassVar[tuple[str, ...]] = (FORMAT,)

    network: BackboneConfig
    """The architecture of its transformer."""
    target_layers: tuple[int, ...]
    """The backbone's layers whose outputs it reads."""

    def weight_specs(self, backbone: BackboneConfig) -> WeightSpecs:
        width = self.network.width
        norm = WeightSpec((width,), (None,), init=nn.initializers.ones)
        return {
            "masks": WeightSpec((1, width), (None, "embed"), init=nn.initializers.zeros),
            "join": WeightSpec((width, len(self.target_layers) * width), ("embed", None)),
            "join_norm": norm,
            f"{PREFIX}final_norm": norm,
        } | {
            f"{PREFIX}layer_{index}": layers.weight_specs(self.network, index)
            for index in range(self.network.layers)
        }

    def decoding_weights(
        self, weights: Weights, backbone: BackboneConfig, cpu_kernels: bool
    ) -> Weights:
        """Beside a quantised backbone, its matrices are quantised too."""
        if not block_formats(weights["backbone"]):
            return weights
        flat = flatten_dict(weights["drafter"])
        flat = {
            path: w if path == ("masks",) else quantize_weight(w, FORMAT)
            for path, w in flat.items()
        }
        return weights | {"drafter": unflatten_dict(flat)}

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self.target_layers

    def cache_stores(self, dtype: Any) -> dict[str, PageSpec]:
        return {STORE: layers.attention_pages(self.network, dtype)}

    def write_cache(
        self, params: Params, tapped: Array, layout: Layout, cache: Cache, tokens: Array
    ) -> Cache:
        dtype = params.module.cache_dtype
        for index, (keys, values) in enumerate(self.keys_values(params, tapped, layout, cache)):
            cache = cache.write(STORE, index, layout, keys.astype(dtype), values.astype(dtype))
        return cache

    def keys_values(
        self, params: Params, tapped: Array, layout: Layout, cache: Cache | None = None
    ) -> Iterator[tuple[Array, Array]]:
        """Yields each of its layers' keys and values for the text, as `[batch, tokens, width]`."""
        network, weights = self.network, params.weights["drafter"]
        rotation = layer_positions(network, layout, cache)[0].rotation
        [joined] = project(jnp.concatenate(list(tapped), axis=-1), [weights["join"]])
        joined = rms_norm(joined, network.norm_eps, weights["join_norm"])
        by_layer = [weights[f"{PREFIX}layer_{index}"] for index in range(network.layers)]
        # One call for all: XLA would run several calls at the same time, on the same cores.
        projected = project(
            joined, [layer[name] for layer in by_layer for name in ("key", "value")]
        )
        for index, layer in enumerate(by_layer):
            keys = projected[2 * index] + layer.get("key_bias", 0)
            values = projected[2 * index + 1] + layer.get("value_bias", 0)
            heads = keys.reshape(*keys.shape[:2], -1, network.head_dim)
            heads = rope.rotate(rms_norm(heads, network.norm_eps, layer["key_norm"]), rotation)
            yield heads.reshape(keys.shape), values

    def propose(
        self, params: Params, state: DecodeState, request: DraftRequest
    ) -> tuple[DecodeState, BlockSource]:
        state, block = self.run_next_block(params, state, request)
        return state, BlockSource(params, request.rows, block[:, 1:], sequential=False)

    def run_next_block(
        self, params: Params, state: DecodeState, request: DraftRequest
    ) -> tuple[DecodeState, Array]:
        """All that it knows of the text is in its cache store."""
        chosen, rows, recent, plan = request
        cache = state.cache_of(chosen, rows.length).as_attention(STORE)
        # Only late masks read their origin's state.
        unused = jnp.zeros((len(rows.length), self.network.width), params.module.dtype)
        network = self.as_model(params)
        block, cache = run_block(network, cache, unused, plan.masks(self), recent.last_token)
        return state.replace(pool=state.pool | {STORE: cache.pool[ATTENTION]}), block

    def mask_embedding(self, params: Params) -> Matrix:
        return params.weights["drafter"]["masks"]

    def as_model(self, params: Params) -> Params:
        """Its transformer, as an ordinary model with a mask token."""
        drafter = params.weights["drafter"]
        network = {n.removeprefix(PREFIX): drafter[n] for n in drafter if n.startswith(PREFIX)}
        network["embedding"] = params.weights["backbone"]["embedding"]
        masks = JointMasks(self.draft_len)
        module = params.module.clone(config=self.network, drafter=masks, keeps_states=False)
        if self.network.head_dim != params.config.head_dim:  # the kernel was checked for that width
            module = module.clone(attention_kernel=None)
        return params.replace(
            module=module,
            weights={"backbone": network, "drafter": {"masks": self.mask_embedding(params)}},
        )

    @property
    def blocks_start_with_anchor(self) -> bool:
        return True

    def cost(self, backbone: BackboneConfig, weights: Weights) -> DraftCost:
        ours, theirs = (
            sum(layers.active_weights(config, index) for index in range(config.layers))
            for config in (self.network, backbone)
        )
        return DraftCost(layer_share=ours / theirs)

    def to_json(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self)
        nested = {name: settings.pop(name) for name in ("network", "target_layers")}
        return settings | {"reveals_anchor": True, "dflash": nested}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Drafter:
        flat = {key: stored[key] for key in stored.keys() - {"reveals_anchor", "dflash"}}
        return super().from_json(flat | stored["dflash"])
