"""What the joint and the adapter drafters share: masks that run through the backbone's layers.

    state at the entry layer + mask embedding → remaining layers, with adapters → head → draft

The previous-token head corrects a mask's final state with the token just before its target.
"""

from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.decoding.sources.block import BlockSource
from tidar_jax.decoding.sources.source import DraftRequest
from tidar_jax.decoding.state import DecodeState, put, take
from tidar_jax.kernels.matmul import project
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import (
    DraftCost,
    Drafter,
    LayerAdapters,
    States,
    WeightSpecs,
    count_weights,
)
from tidar_jax.model.host_weights import mean_mask
from tidar_jax.model.layer import adapted_weights
from tidar_jax.model.params import Params
from tidar_jax.model.parts.part import Hidden, WeightSpec
from tidar_jax.model.weights import Weights, fan_in_normal, look_up, rms_norm

LATE_MASK_GAIN = 3.0
"""Hidden states grow with depth, so a late mask's embedding is scaled by their size times this."""
zeros = nn.initializers.zeros


@dataclass(frozen=True, kw_only=True)
class MaskDrafter(Drafter):
    mask_embeddings: int = 1
    """Each slot of a block has its own embedding. Later slots reuse the last one."""
    adapter_rank: int = 0
    unadapted: tuple[str, ...] = ()
    """The groups of projections that have no adapters."""
    head_width: int = 0
    """The width of the previous-token head, or 0 for no head."""

    def weight_specs(self, backbone: BackboneConfig) -> WeightSpecs:
        width, size = backbone.width, self.head_width
        specs = {"masks": WeightSpec((self.mask_embeddings, width), (None, "embed"), init=zeros)}
        if size:
            axes = ("draft_head", None)
            specs["head_in"] = WeightSpec((size, 2 * width), axes, init=fan_in_normal)
            specs["head_out"] = WeightSpec((width, size), axes[::-1], init=zeros)
        return specs | self._adapter_specs(backbone)

    def _adapter_specs(self, backbone: BackboneConfig) -> WeightSpecs:
        """A group of projections has one LoRA A matrix, and a B matrix for each member."""
        rank, layers = self.adapter_rank, WeightSpecs()
        for index in range(self.entry_layer, backbone.layers) if rank else ():
            layers[f"adapters_{index}"] = factors = {}
            for group, members in adapted_weights(backbone, index).items():
                if group in self.unadapted:
                    continue
                first = next(iter(members.values()))
                shape = (rank, first.shape[1])
                factors[group] = WeightSpec(shape, (None, first.axes[1]), init=fan_in_normal)
                for name, spec in members.items():
                    shape = (spec.shape[0], rank)
                    factors[name] = WeightSpec(shape, (spec.axes[0], None), init=zeros)
        return layers

    def initial_weights(self, backbone_weights: Weights) -> Weights:
        if self.entry_layer:
            return {}
        return {"masks": mean_mask(backbone_weights, self.mask_embeddings)}

    @property
    def masks_share_pass(self) -> bool:
        return True

    def mask_states(
        self,
        weights: Weights,
        backbone: BackboneConfig,
        origin_state: Hidden,
        slot: Int[Array, "batch tokens"],
    ) -> Hidden:
        """Masks that skip the early layers start from their origin's state."""
        embedding = look_up(weights["masks"], jnp.minimum(slot, self.mask_embeddings - 1))
        if self.entry_layer:
            embedding = origin_state + LATE_MASK_GAIN * _rms(origin_state) * embedding
        else:
            embedding *= backbone.embedding_scale
        return embedding.astype(origin_state.dtype)

    def layer_adapters(self, weights: Weights, layout: layouts.Layout) -> LayerAdapters:
        names = [name for name in weights if name.startswith("adapters_") and self.adapter_rank]
        by_layer = {int(name.removeprefix("adapters_")): weights[name] for name in names}
        return LayerAdapters(self.adapter_rank, by_layer)

    def propose(
        self, params: Params, state: DecodeState, request: DraftRequest
    ) -> tuple[DecodeState, BlockSource]:
        """If the last step ran the masks, it kept their final states. Otherwise it kept the state
        of their origin, and the masks run now."""
        chosen, rows, recent, plan = request
        block = take(state.draft_states, chosen, masks := plan.masks(self))
        if not plan.masks_in_pass(self):
            cache = state.cache_of(chosen, rows.length)
            anchor = recent.last_token if self.blocks_start_with_anchor else None
            block, cache = run_block(self.block_model(params), cache, block[:, 0], masks, anchor)
            state = state.replace(pool=cache.pool)
            if not self.entry_layer:  # a pass through all the layers counts as a step
                steps = put(state.rows.steps, chosen, rows.steps + rows.active)
                state = state.replace(rows=state.rows.replace(steps=steps))
        drafts = block[:, 1 - self.shift :]  # without a slot that predicts the anchor
        return state, BlockSource(params, rows, drafts, sequential=bool(self.head_width))

    def block_model(self, params: Params) -> Params:
        """The model that runs a pass of masks alone."""
        return params

    def draft_states(
        self, weights: Weights, backbone: BackboneConfig, state: States, previous: States
    ) -> States:
        if not self.head_width:
            return state
        eps = backbone.norm_eps
        both = jnp.concatenate([rms_norm(state, eps), rms_norm(previous, eps)], axis=-1)
        [inner] = project(both, [weights["head_in"]])
        [correction] = project(jax.nn.silu(inner), [weights["head_out"]])
        return state + correction

    @property
    def preferred_layout(self) -> Literal["tree", "linear"] | None:
        """A pass of late masks is cheap, and a tree can then take whatever size and shape pays."""
        return "tree" if self.entry_layer else None

    def cost(self, backbone: BackboneConfig, weights: Weights) -> DraftCost:
        return DraftCost(
            layer_share=1 - self.entry_layer / backbone.layers,
            adapter_weights=count_weights(self._adapter_specs(backbone)),
            head_weights=3 * backbone.width * self.head_width,
            sequential=bool(self.head_width),
        )

    def fits_depth(self, backbone: BackboneConfig) -> bool:
        return self.entry_layer < backbone.layers

    def summary(self) -> dict[str, Any]:
        return {
            "Its masks join at": f"layer {self.entry_layer}",
            "Rank of its adapters": self.adapter_rank,
            "Width of its previous-token head": self.head_width,
        }


def run_block(
    params: Params, cache: Cache, origin_state: Array, slots: int, anchor: Array | None = None
) -> tuple[Float[Array, "batch slots width"], Cache]:
    """Runs one block after each row's cached tokens. An `anchor` replaces the first mask.

    The returned cache has the same contents. Use it all the same: a kernel has taken over the old
    one's memory, so keeping the old one would copy it.
    """
    layout = layouts.blocks_alone(cache.length[:, None] - 1, slots)
    masked = layout.slot >= (anchor is not None)
    layout = layout.replace(origin=jnp.zeros_like(layout.origin), masked=masked)
    tokens = jnp.zeros_like(layout.position)
    if anchor is not None:
        tokens = jnp.where(masked, 0, anchor[:, None])
    output = params.forward(tokens, layout, cache, origin_state[:, None])
    assert output.cache is not None
    return output.hidden, output.cache


def _rms(x: Hidden) -> Float[Array, "batch tokens 1"]:
    return jnp.sqrt(jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True))
