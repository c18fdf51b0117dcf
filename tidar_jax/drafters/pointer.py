"""A pointer drafter: a small MLP that predicts a frequent token, or points to one in the text.

    outputs of six layers → join → + final state + slot embedding ─┐
    the token just before the target ──────────────────────────────┴→ MLP → logits over a shortlist
                                                                          └→ a query for copying

As Hydra's heads do (arXiv 2402.05109), it reads the previous token and runs none of the backbone's
layers, so it suits any backbone. `copying.py` has its other half, which points into the text.
"""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.decoding.sources.source import DraftRequest, Source
from tidar_jax.decoding.state import DecodeState, take
from tidar_jax.drafters import copying
from tidar_jax.errors import UsageError
from tidar_jax.kernels.matmul import project
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import Cache
from tidar_jax.model.cache.groups import FullAttention
from tidar_jax.model.cache.spec import PageSpec
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import DraftCost, Drafter, DrafterSettings, States, WeightSpecs
from tidar_jax.model.layout import Layout
from tidar_jax.model.params import Params
from tidar_jax.model.parts.part import WeightSpec
from tidar_jax.model.quantization import quantize_named
from tidar_jax.model.weights import Weights, fan_in_normal, look_up, rms_norm

if TYPE_CHECKING:
    from tidar_jax.training.objectives.chunks import Scored
    from tidar_jax.training.objectives.objective import LossTerms

STORE = "drafter"
"""The cache store with each token's joined state, followed by its key."""
DEPTHS = (0.12, 0.37, 0.56, 0.72, 0.84, 0.94)
"""A new drafter reads the layers at these fractions of the backbone's depth."""
JOIN_WIDTH, KEY_WIDTH = 256, 64
SLOT_GAIN, JOIN_GAIN = 3.0, 0.3
"""These scale two weights, so that one learning rate suits all of them."""
FORMAT = "Q8_0"


@dataclass(frozen=True, kw_only=True)
class Pointer(Drafter):
    kind: ClassVar[str] = "pointer"
    block_formats: ClassVar[tuple[str, ...]] = (FORMAT,)
    samples_from_draft_logits: ClassVar[bool] = False
    copy_window: ClassVar[int] = copying.WINDOW - PAGE_SIZE

    target_layers: tuple[int, ...]
    """The backbone's layers whose outputs it reads."""
    slots: int
    """Each slot of a block has its own embedding. Later slots reuse the last one."""
    head_width: int
    join_width: int
    key_width: int

    def weight_specs(self, backbone: BackboneConfig) -> WeightSpecs:
        width, head, zeros = backbone.width, self.head_width, nn.initializers.zeros
        tapped, whole = len(self.target_layers) * width, (None, None)
        return {
            "masks": WeightSpec((self.slots, width), (None, "embed"), init=zeros),
            "join_in": WeightSpec((self.join_width, tapped), whole, init=fan_in_normal),
            "join_out": WeightSpec((width, self.join_width), whole, init=zeros),
            "key": WeightSpec((self.key_width, tapped), whole, init=fan_in_normal),
            "head_in": WeightSpec((head, 2 * width), ("draft_head", None), init=fan_in_normal),
            "head_out": WeightSpec((width, head), (None, "draft_head"), init=zeros),
            "query": WeightSpec((self.key_width + copying.GATES, head), whole, init=zeros),
        }

    def decoding_weights(
        self, weights: Weights, backbone: BackboneConfig, cpu_kernels: bool
    ) -> Weights:
        """On the CPU kernels, drafting costs the time to read its weights, so they get 8 bits."""
        if not cpu_kernels:
            return weights
        drafter = weights["drafter"]
        changed = {"drafter": quantize_named(drafter, FORMAT, *drafter.keys() - {"masks"})}
        if "shortlist" in weights:
            changed["shortlist"] = quantize_named(weights["shortlist"], FORMAT, "readout")
        return weights | changed

    # The network

    def read(self, params: Params, tapped: Array, *names: str, count: Any = None) -> list[Array]:
        """Projects the tapped layers' outputs, `[..., layers, width]`, by these matrices."""
        invariant = params.module.batch_invariant and count is not None
        normed = rms_norm(tapped, params.config.norm_eps, None, invariant)
        matrices = [params.weights["drafter"][name] for name in names]
        return project(jax.lax.collapse(normed, -2), matrices, None, count, invariant)

    def block(
        self, params: Params, final: States, joined: Array, slots: int
    ) -> Float[Array, "*batch slots width"]:
        """The state of each slot, from the final and the joined state of the block's origin."""
        weights, eps = params.weights["drafter"], params.config.norm_eps
        [from_layers] = project(joined, [weights["join_out"]])
        embedded = weights["masks"][jnp.minimum(jnp.arange(slots), self.slots - 1)]
        origin = rms_norm(final, eps) + JOIN_GAIN * from_layers
        return _final_norm(params, origin[..., None, :] + SLOT_GAIN * embedded.astype(final.dtype))

    def head(self, params: Params, state: States, previous: Array) -> tuple[States, Array]:
        """Returns the input of the output matrix, and the query for copying."""
        weights, eps = params.weights["drafter"], params.config.norm_eps
        embedded = look_up(params.weights["backbone"]["embedding"], previous).astype(state.dtype)
        both = [rms_norm(state, eps), rms_norm(embedded, eps)]
        [inner] = project(jnp.concatenate(both, axis=-1), [weights["head_in"]])
        correction, query = project(jax.nn.silu(inner), [weights["head_out"], weights["query"]])
        return state + correction, query

    # Decoding

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self.target_layers

    def cache_stores(self, dtype: Any) -> dict[str, PageSpec]:
        width = self.join_width + self.key_width
        return {STORE: PageSpec((FullAttention(),), width, dtype, arrays=1)}

    def write_cache(
        self, params: Params, tapped: Array, layout: Layout, cache: Cache, tokens: Array
    ) -> Cache:
        listed = layout.real_part().token_list
        count = (listed.segment >= 0).sum() if listed else None
        both = self.read(params, jnp.moveaxis(tapped, 0, 2), "join_in", "key", count=count)
        return cache.write(STORE, 0, layout, jnp.dstack(both).astype(params.module.cache_dtype))

    def propose(
        self, params: Params, state: DecodeState, request: DraftRequest
    ) -> tuple[DecodeState, Source]:
        # A guided request's two rows must agree, so both draft from the conditional row.
        conditional, module = request.rows.guidance.conditional, params.module
        chosen, length = request.chosen[conditional], request.rows.length[conditional]
        window, *stored = copying.latest(state, STORE, chosen, length, self.key_width)
        keys, last = (array.view(module.cache_dtype) for array in stored)
        last = jnp.where(window.length[:, None] > 1, last, 0)  # an idle row's may be anything
        final = _final_norm(params, take(state.draft_states, chosen, 1)[:, 0])
        block = self.block(params, final, last.astype(module.dtype), request.plan.masks(self))
        head = functools.partial(self.head, params)
        return state, copying.CopySource(params, request.rows, head, block, window, keys)

    def cost(self, backbone: BackboneConfig, weights: Weights) -> DraftCost:
        return DraftCost(head_weights=3 * backbone.width * self.head_width, sequential=True)

    # Training

    @classmethod
    def for_training(cls, backbone: BackboneConfig, settings: DrafterSettings) -> "Pointer":
        if settings.adapter_rank or not settings.head_width:
            raise UsageError(
                "a pointer drafter needs drafter.adapter_rank 0, and a drafter.head_width; "
                "the shipped config pointer has both"
            )
        layers = {max(round(depth * backbone.layers) - 1, 0) for depth in DEPTHS}
        key_width = min(KEY_WIDTH, backbone.width)
        stored = min(JOIN_WIDTH, 2 * backbone.width) + key_width
        stored += -stored % math.lcm(32, backbone.kv_heads)  # a mesh splits pages as it does heads
        return cls(
            draft_len=1,
            entry_layer=backbone.layers,
            shortlist_size=min(settings.shortlist_size, backbone.vocab_size),
            lookup_match=settings.copy_match,
            target_layers=tuple(sorted(layers)),
            slots=settings.draft_len - 1,
            head_width=settings.head_width,
            join_width=stored - key_width,
            key_width=key_width,
        )

    def training_settings(self, backbone: BackboneConfig) -> DrafterSettings:
        return DrafterSettings(
            draft_len=self.slots + 1,
            layers=1,
            adapter_rank=0,
            head_width=self.head_width,
            shortlist_size=self.shortlist_size,
            copy_match=self.lookup_match,
        )

    def loss(self, params: Params, terms: "LossTerms") -> "Scored":
        blocks, (tapped, final) = terms.blocks, terms.tapped_states()
        assert blocks is not None
        row, tapped = jnp.arange(len(final))[:, None], jnp.moveaxis(tapped, 0, 2)
        [joined] = self.read(params, tapped[row, blocks.origin], "join_in")
        [keys] = self.read(params, tapped, "key")
        block = self.block(params, final[row, blocks.origin], joined, blocks.target.shape[2])
        states, queries = self.head(params, block, terms.previous_tokens())
        return copying.loss(params, terms, final, states, queries, keys)

    def summary(self) -> dict[str, Any]:
        return {
            "Kind": "pointer",
            "The model's layers that it reads": ", ".join(map(str, self.target_layers)),
            "Width of its MLP": self.head_width,
        }


def _final_norm(params: Params, states: States) -> States:
    scale = params.weights["backbone"]["final_norm"] * params.config.logit_scale
    return rms_norm(states, params.config.norm_eps, scale)
