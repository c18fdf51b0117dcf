"""The interface of a kind of drafter. The built-in kinds are in `tidar_jax/drafters`.

A drafter is a frozen dataclass of settings. Its weights are a separate tree, `weights["drafter"]`.
To add a kind, subclass `Drafter` in a file of your own, give it a `kind` name, and implement:

    weight_specs    which weights it has
    propose         how it drafts
    for_training    how a training config sets it up
    loss            how it learns

Every other method has a default. The planner, the tree builder, the verifier, the training loop and
the checkpoint files use only this interface.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import flax.linen as nn
import pydantic
from jaxtyping import Array, Float, Int

from tidar_jax.errors import UsageError
from tidar_jax.model.cache import Cache
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layout import Layout
from tidar_jax.model.parts.part import Hidden, WeightSpec
from tidar_jax.model.weights import Weights, declare

if TYPE_CHECKING:
    from tidar_jax.decoding.sources.source import DraftRequest, Source
    from tidar_jax.decoding.state import DecodeState
    from tidar_jax.model.params import Params
    from tidar_jax.training.objectives.chunks import Scored
    from tidar_jax.training.objectives.objective import LossTerms

KINDS: dict[str, type["Drafter"]] = {}
"""Every kind of drafter that has been defined, by its name."""
WeightSpecs = dict[str, Any]
"""A nested dictionary of `WeightSpec`s."""
States = Float[Array, "*batch width"]


class DrafterSettings(NamedTuple):
    """A training config's `drafter` section for one backbone, with a number for each `auto`."""

    draft_len: int
    layers: int
    adapter_rank: int
    head_width: int
    shortlist_size: int
    copy_match: int


class DraftCost(NamedTuple):
    """The work of drafting, for the planner's first estimate and for counting training FLOPs."""

    layer_share: float = 0.0
    """The weights of the layers that a mask runs through, as a share of the backbone's layers."""
    adapter_weights: int = 0
    """The number of weights that the drafter adds to those layers."""
    head_weights: int = 0
    """The number of weights that each draft reads, apart from the output matrix."""
    sequential: bool = False
    """Whether a draft depends on the one before it, so that they cannot be drawn all at once."""
    quantized: bool = False
    """Whether drafting reads 8-bit copies of a full-precision backbone's layers."""


class LayerAdapters(NamedTuple):
    """Low-rank corrections of the backbone's layers, which apply to masks only."""

    rank: int
    by_layer: dict[int, Weights]
    masks_skip_experts: bool = False
    """Whether masks leave out a mixture's routed experts. The adapter then stands in for those."""


@dataclass(frozen=True)
class Drafter:
    kind: ClassVar[str]
    """The name under which configs and files refer to this kind."""
    shift: ClassVar[int] = 1
    """A block's first slot predicts the anchor if this is 0, and the token after it if it is 1."""
    is_learned: ClassVar[bool] = True
    """False only for a model that drafts by prompt lookup alone."""
    trains_backbone: ClassVar[bool] = False
    """Whether the backbone is trained together with the drafter, and is not frozen."""
    samples_from_draft_logits: ClassVar[bool] = True
    """False if a chain's drafts are not samples of `Params.draft_logits`. Rejection sampling then
    treats each as certain, as it does prompt lookup's."""
    copy_window: ClassVar[int] = 0
    """It copies from this many of the latest tokens itself, in place of prompt lookup."""
    block_formats: ClassVar[tuple[str, ...]] = ()
    """The formats to which `decoding_weights` may quantise. Their kernels are checked first."""

    draft_len: int
    """The K that it was trained for, including the anchor. It is 1 before any training."""
    _: KW_ONLY
    entry_layer: int = 0
    """The backbone layer whose input the drafter starts from. If it equals the number of layers,
    that is the last layer's output. A step leaves this state in `DecodeState.draft_states`."""
    shortlist_size: int = 0
    """Drafts come from this many frequent tokens, or from the whole vocabulary if it is 0."""
    lookup_match: int = 0
    """Prompt lookup also drafts where this many of the last tokens occur earlier. 0 is never."""
    acceptance: float = field(default=0.5, compare=False)
    """How often its first draft was accepted in training. It only helps to choose a plan."""

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    # Weights

    def weight_specs(self, backbone: BackboneConfig) -> WeightSpecs:
        return {}

    def initial_weights(self, backbone_weights: Weights) -> Weights:
        """Host arrays for the weights that start from the backbone's. The rest use their specs."""
        return {}

    def decoding_weights(
        self, weights: Weights, backbone: BackboneConfig, cpu_kernels: bool
    ) -> Weights:
        """Given all of a model's host weights, returns them in the form to decode with."""
        return weights

    # The cache and the hidden states that it needs

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """The backbone layers whose outputs it reads. A pass returns them in `Output.tapped`."""
        return ()

    def cache_stores(self, dtype: Any) -> dict[str, Any]:
        """The stores that it adds to the model's cache, by name."""
        return {}

    def write_cache(
        self, params: "Params", tapped: Array, layout: Layout, cache: Cache, tokens: Array
    ) -> Cache:
        """Updates those stores from the tapped layers, after each pass of the backbone. `tokens`
        are the pass's input, as `[batch, tokens]`."""
        return cache

    def commit_cache(
        self,
        tapped: Any,
        layout: Layout,
        cache: Cache,
        path: Int[Array, "rows tokens"],
        count: Int[Array, " rows"],
    ) -> Cache:
        """Called after a step's verification with the arguments of `Cache.commit_path`, and before
        it. A store with an entry for each position needs nothing here."""
        return cache

    # Masks that run through the backbone's layers

    @property
    def masks_share_pass(self) -> bool:
        """Whether its masks can run in the pass that verifies, as in the quadratic layout."""
        return False

    def mask_states(
        self,
        weights: Weights,
        backbone: BackboneConfig,
        origin_state: Hidden,
        slot: Int[Array, "batch tokens"],
    ) -> Hidden:
        """The masks' inputs to the entry layer. A mask's origin is the token before its block."""
        raise NotImplementedError(f"the drafter kind {self.kind} has no masks")

    def layer_adapters(self, weights: Weights, layout: Layout) -> LayerAdapters:
        return LayerAdapters(0, {})

    # Proposal

    def propose(
        self, params: "Params", state: "DecodeState", request: "DraftRequest"
    ) -> "tuple[DecodeState, Source]":
        """Runs any pass that it needs, and returns the source of the requested rows' drafts."""
        raise NotImplementedError

    def draft_states(
        self, weights: Weights, backbone: BackboneConfig, state: States, previous: States
    ) -> States:
        """Turns a slot's state into the input of the output matrix. `previous` is the embedding of
        the token just before the slot's target."""
        return state

    @property
    def bias_rank(self) -> int:
        """If it is not 0, a draft's state has this many numbers after the output matrix's input.
        Their product with `bias_readout` is added to the draft's logits."""
        return 0

    def bias_readout(self, weights: Weights) -> Any:
        """A `[draft vocabulary, bias_rank]` matrix, given all of a model's weights."""
        raise NotImplementedError

    def block_len(self, draft_len: int) -> int:
        """The number of slots in a block, for steps that verify `draft_len` tokens."""
        return draft_len - self.shift if self.is_learned else 0

    @property
    def preferred_layout(self) -> Literal["tree", "linear"] | None:
        """The draft layout to use by default. None leaves the choice to the planner's estimates."""
        return "tree"

    @property
    def supports_diffusion(self) -> bool:
        """Whether it has been trained on partly revealed blocks, as diffusion mode requires."""
        return False

    @property
    def blocks_start_with_anchor(self) -> bool:
        """Whether it expects a block's first slot to hold the anchor token, and not a mask."""
        return False

    def cost(self, backbone: BackboneConfig, weights: Weights) -> DraftCost:
        """Returns the drafting cost. `weights` are from `decoding_weights`, or {} in training."""
        return DraftCost(head_weights=count_weights(self.weight_specs(backbone)))

    # Training

    @classmethod
    def for_training(cls, backbone: BackboneConfig, settings: DrafterSettings) -> "Drafter":
        """An untrained drafter, as a training config describes it."""
        raise UsageError(f"a drafter of the kind {cls.kind} cannot be trained")

    def training_settings(self, backbone: BackboneConfig) -> DrafterSettings | None:
        """The inverse of `for_training`, if `tidar teach` can continue from this drafter."""
        return None

    def with_confidence_head(self, is_trained: bool) -> "Drafter":
        """The same drafter, for a run that trains a head to predict acceptance or that does not."""
        if is_trained:
            raise UsageError(f"loss.confidence trains a head that the kind {self.kind} lacks")
        return self

    def loss(self, params: "Params", terms: "LossTerms") -> "Scored":
        """Runs the training pass on one batch, and returns its loss and its metrics."""
        raise NotImplementedError

    def trained_for(self, draft_len: int, revealed_blocks: bool) -> "Drafter":
        """The same drafter after training at this K, and perhaps on partly revealed blocks."""
        return dataclasses.replace(self, draft_len=draft_len)

    # Files

    def to_json(self) -> dict[str, Any]:
        """Its settings, which a file stores beside the weights."""
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Drafter":
        for key in stored.keys() - {setting.name for setting in dataclasses.fields(cls)}:
            raise UsageError(f"the drafter has the setting {key}; upgrade tidar-jax")
        return pydantic.TypeAdapter(cls).validate_python(stored)

    def fits_depth(self, backbone: BackboneConfig) -> bool:
        """Whether this backbone has all the layers that the drafter refers to."""
        last_tapped = max(self.tapped_layers, default=0)
        return self.entry_layer <= backbone.layers and last_tapped < backbone.layers

    def summary(self) -> dict[str, Any]:
        """Rows for the table in its model card."""
        return {}


class DeclaredWeights(nn.Module):
    """Creates the weights of nested specs. Each weight's random key depends on its path."""

    specs: Any

    @nn.compact
    def __call__(self) -> None:
        for name, spec in self.specs.items():
            if isinstance(spec, WeightSpec):
                declare(self, name, spec.init, spec.shape, spec.axes)
            else:
                DeclaredWeights(spec, name=name)()


def each_spec(specs: WeightSpecs) -> Iterator[WeightSpec]:
    for spec in specs.values():
        yield from [spec] if isinstance(spec, WeightSpec) else each_spec(spec)


def count_weights(specs: WeightSpecs) -> int:
    return sum(math.prod(spec.shape) for spec in each_spec(specs))


def axis_size(specs: WeightSpecs, axis: str) -> int:
    """The length of a logical axis in these weights, or 0 if none of them has that axis."""
    return next((s.shape[s.axes.index(axis)] for s in each_spec(specs) if axis in s.axes), 0)
