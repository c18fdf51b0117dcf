"""A DSpark drafter (arXiv 2607.05147): DFlash's transformer, with two small heads.

Unlike DFlash's, the anchor's slot drafts too: each slot predicts the token after its own. Both
heads read the slot's final state h, and an embedding e of the token just before the slot's target:

    logits       = output matrix · h + Markov readout · e      the previous-token (Markov) head
    acceptance   = sigmoid(confidence · [h, e] + bias)         the confidence head

It reads only hidden states, so it can be trained for any backbone. vLLM, SGLang and llama.cpp run
the same network; `checkpoints/drafters` reads and writes their files.
"""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding.sources.block import BlockSource, best_children, sample_drafts
from tidar_jax.decoding.sources.source import DraftRequest, Drawn, Recent
from tidar_jax.decoding.state import DecodeState
from tidar_jax.drafters.dflash import DFlash
from tidar_jax.errors import UsageError
from tidar_jax.kernels.matmul import Matrix, take_rows
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import StoredStates
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import DraftCost, Drafter, DrafterSettings, WeightSpecs
from tidar_jax.model.host_weights import fetch
from tidar_jax.model.params import Params
from tidar_jax.model.parts.part import WeightSpec
from tidar_jax.model.weights import Weights, look_up

if TYPE_CHECKING:
    from tidar_jax.training.objectives.chunks import Scored
    from tidar_jax.training.objectives.objective import LossTerms

TARGET_LAYERS = 5
"""A new drafter reads the outputs of at most this many of the backbone's layers."""
MLP_RATIO = 2
MARKOV_READOUT = "markov_readout"


@dataclass(frozen=True, kw_only=True)
class DSpark(DFlash):
    kind: ClassVar[str] = "dspark"
    shift: ClassVar[int] = 1

    mask_token: int
    """A mask is the backbone's embedding of this token, since other engines have no other kind."""
    markov_rank: int
    confidence: Literal["state", "state and token"] | None = "state and token"
    """What its confidence head reads, if it has one."""

    def weight_specs(self, backbone: BackboneConfig) -> WeightSpecs:
        specs, zeros = super().weight_specs(backbone), nn.initializers.zeros
        del specs["masks"]
        table, axes = (self.network.vocab_size, self.markov_rank), (None, None)
        specs["markov_embedding"] = WeightSpec(table, axes, init=nn.initializers.normal(0.5))
        specs[MARKOV_READOUT] = WeightSpec(table, axes, init=zeros)
        if self.confidence:
            inputs = self.network.width + self.markov_rank * (self.confidence != "state")
            specs["confidence"] = WeightSpec((inputs,), (None,), init=zeros)
            specs["confidence_bias"] = WeightSpec((1,), (None,), init=zeros)
        return specs

    def decoding_weights(
        self, weights: Weights, backbone: BackboneConfig, cpu_kernels: bool
    ) -> Weights:
        """With a shortlist, only its rows of the Markov readout are kept."""
        if self.shortlist_size:
            drafter, shortlist = dict(weights["drafter"]), weights["shortlist"]
            rows = {MARKOV_READOUT: fetch(drafter.pop(MARKOV_READOUT))[shortlist["token_ids"]]}
            weights = weights | {"drafter": drafter, "shortlist": shortlist | rows}
        return super().decoding_weights(weights, backbone, cpu_kernels)

    def mask_embedding(self, params: Params) -> Array:
        return look_up(params.weights["backbone"]["embedding"], jnp.array([self.mask_token]))

    @property
    def bias_rank(self) -> int:
        return self.markov_rank

    def bias_readout(self, weights: Weights) -> Matrix:
        if not self.shortlist_size:
            return weights["drafter"][MARKOV_READOUT]
        if MARKOV_READOUT in (shortlist := weights["shortlist"]):
            return shortlist[MARKOV_READOUT]
        return weights["drafter"][MARKOV_READOUT][shortlist["token_ids"]]

    def head_inputs(self, params: Params, states: Array, previous: Array) -> Array:
        """Each slot's final state, followed by the Markov embedding of its previous token."""
        embedded = take_rows(params.weights["drafter"]["markov_embedding"], previous)
        return jnp.concatenate([states, embedded.astype(states.dtype)], axis=-1)

    def confidence_logits(self, params: Params, head_inputs: Array) -> Array | None:
        if not self.confidence:
            return None
        weights = params.weights["drafter"]
        inputs = head_inputs[..., : len(weights["confidence"])].astype(jnp.float32)
        return (inputs * weights["confidence"]).sum(-1) + weights["confidence_bias"][0]

    def propose(
        self, params: Params, state: DecodeState, request: DraftRequest
    ) -> tuple[DecodeState, BlockSource]:
        state, block = self.run_next_block(params, state, request)
        return state, MarkovSource(params, request.rows, block)

    def cost(self, backbone: BackboneConfig, weights: Weights) -> DraftCost:
        head_weights = (self.shortlist_size or backbone.vocab_size) * self.markov_rank
        return super().cost(backbone, weights)._replace(head_weights=head_weights, sequential=True)

    @classmethod
    def for_training(cls, backbone: BackboneConfig, settings: DrafterSettings) -> "DSpark":
        if settings.adapter_rank or not settings.head_width:
            raise UsageError(
                "a dspark drafter needs drafter.adapter_rank 0, and the rank of its Markov head as "
                "drafter.head_width; the shipped config dspark has both"
            )
        network = BackboneConfig(
            vocab_size=backbone.vocab_size,
            width=backbone.width,
            layers=settings.layers,
            heads=backbone.heads,
            kv_heads=backbone.kv_heads,
            head_dim=backbone.head_dim,
            mlp_width=MLP_RATIO * backbone.width,
            context_len=backbone.context_len,
            rope_theta=1e6,
            norm_eps=1e-6,
            query_key_norm=True,
        )
        return cls(
            draft_len=1,
            entry_layer=backbone.layers,
            shortlist_size=min(settings.shortlist_size, backbone.vocab_size),
            lookup_match=settings.copy_match,
            network=network,
            target_layers=_target_layers(backbone.layers),
            # An end token is never an anchor and, unlike an unused token, has a trained embedding.
            mask_token=next(iter(backbone.end_tokens), backbone.vocab_size - 1),
            markov_rank=settings.head_width,
        )

    def training_settings(self, backbone: BackboneConfig) -> DrafterSettings | None:
        """None for a published drafter of a shape that no config describes."""
        settings = DrafterSettings(
            draft_len=max(self.draft_len, 2),
            layers=self.network.layers,
            adapter_rank=0,
            head_width=self.markov_rank,
            shortlist_size=self.shortlist_size,
            copy_match=self.lookup_match,
        )
        described = self.for_training(backbone, settings).trained_for(self.draft_len, False)
        return settings if described == self else None

    def with_confidence_head(self, is_trained: bool) -> "DSpark":
        return self if is_trained else dataclasses.replace(self, confidence=None)

    def loss(self, params: Params, terms: "LossTerms") -> "Scored":
        """All of a row's blocks run in one pass, and each attends to the text before its anchor."""
        blocks = terms.blocks
        assert blocks is not None
        (tapped, final), (rows, _, slots) = terms.tapped_states(), blocks.target.shape
        text = layouts.causal(jnp.zeros(rows, jnp.int32), final.shape[1])
        pairs = [jnp.stack(pair, 1) for pair in self.keys_values(params, tapped, text)]
        by_layer = jnp.stack(pairs, 1)
        stored = StoredStates(by_layer.reshape(*by_layer.shape[:-1], -1, self.network.head_dim))

        layout = layouts.blocks_alone(blocks.origin, slots)
        layout = layout.replace(masked=layout.slot > 0)
        previous = terms.previous_tokens()  # a block's first is its anchor, and the rest are masked
        output = self.as_model(params).forward(previous.reshape(rows, -1), layout, stored, final)
        inputs = self.head_inputs(params, output.hidden.reshape(*previous.shape, -1), previous)
        return terms.compare(final, inputs, self.confidence_logits(params, inputs))

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Drafter:
        return super(DFlash, cls).from_json(stored)

    def summary(self) -> dict[str, Any]:
        return {
            "Kind": "DSpark",
            "Its layers": self.network.layers,
            "The model's layers that it reads": ", ".join(map(str, self.target_layers)),
            "Rank of its Markov head": self.markov_rank,
        }


class MarkovSource(BlockSource):
    """Reads the output matrix once for the whole block, and only the Markov head at each depth."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.block_logits = self.params.draft_logits_without_bias(self.block)

    def draw(self, tips: Any, recent: Recent, depth: Array) -> Drawn:
        states, logits, confidence = self._heads(recent.last_token[:, None], depth)
        index = self.rows.next_indices(1) + depth
        drawn = sample_drafts(self.params, states, self.rows, index, logits)
        return drawn if confidence is None else drawn._replace(probability=confidence)

    def children(self, tips: Any, previous: Array, depth: Array) -> tuple[Array, Array]:
        """The confidence is the best child's probability. The other tokens share the rest, in
        proportion to their probabilities under the logits."""
        states, logits, confidence = self._heads(previous, depth)
        tokens, probability = best_children(self.params, states, self.rows, depth, logits)
        if confidence is None:
            return tokens, probability
        best, others = confidence[..., None], probability[..., 1:]
        rest = jnp.maximum(1 - probability[..., :1], others.sum(-1, keepdims=True) + 1e-9)
        return tokens, jnp.dstack([best, jnp.minimum((1 - best) * others / rest, best)])

    def _heads(self, previous: Array, depth: Array) -> tuple[Array, Array, Array | None]:
        params, drafter = self.params, self.params.drafter
        assert isinstance(drafter, DSpark)
        block = jnp.repeat(self.block[:, depth, None], previous.shape[1], axis=1)
        states = drafter.head_inputs(params, block, previous)
        logits = self.block_logits[:, depth, None] + params.draft_logit_bias(states)
        if (confidence := drafter.confidence_logits(params, states)) is None:
            return states, logits, None
        # A guided request's two rows must draft alike.
        return states, logits, jax.nn.sigmoid(confidence[self.rows.guidance.conditional])


def _target_layers(layers: int) -> tuple[int, ...]:
    """Evenly spaced, from the second layer to the second last. Engines disagree about the last
    layer's output: it is normalised in transformers, and llama.cpp does not offer it."""
    last = max(layers - 2, 0)
    first, steps = min(1, last), TARGET_LAYERS - 1
    return tuple(sorted({first + round(i * (last - first) / steps) for i in range(steps + 1)}))
