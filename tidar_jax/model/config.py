"""What a model is: the backbone's architecture and, if it can draft, the drafter's."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tidar_jax.model.rope import LongRope, Rope, RopeScaling

MAX_DRAFT_LEN = 32
"""A checkpoint with longer blocks drafts with this many tokens of each."""


@dataclass(frozen=True)
class QueryGrowth:
    """Llama 4's: queries are scaled by `1 + rate * log(1 + position // period)`."""

    rate: float
    period: int


@dataclass(frozen=True)
class BackboneConfig:
    """A decoder. The defaults are Llama's, and every family is some setting of these fields."""

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    context_len: int
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    tied_embeddings: bool = True
    biases: tuple[str, ...] = ()
    """The projections that have a bias, by the names that their parts give them."""
    query_key_norm: bool = False
    end_tokens: tuple[int, ...] = ()
    rope_divisors: tuple[float, ...] = ()
    """In place of `rope_scaling`, as a GGUF file has it: what each frequency is divided by."""
    unrotated: int = 0
    """This many of a head's last numbers get no rotary embedding."""
    activation: Literal["silu", "gelu"] = "silu"
    """GELU is its tanh form."""
    output_norms: bool = False
    """Attention's result and the MLP's are normalised before they are added."""
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    """Beside the usual `head_dim ** -0.5`."""
    query_growth: QueryGrowth | None = None
    residual_scale: float = 1.0
    """Multiplies each part's output before it is added to the hidden states."""
    logit_scale: float = 1.0
    """Multiplies the final hidden states, and so the logits."""
    layer_specs: tuple[Any, ...] = ()
    """A `layer.LayerSpec` for each layer, or none if all are Llama's. See `layer.specs_of`."""
    family: str | None = field(default=None, compare=False)
    """The `model_type` that an export tries first. No arithmetic depends on it."""

    @property
    def rope(self) -> Rope:
        return Rope(self.rope_theta, self.rope_scaling)

    @property
    def rotary_width(self) -> int:
        return self.head_dim - self.unrotated

    @property
    def short_text_len(self) -> int | None:
        """With LongRoPE: a text that grows past this is read again, with other rotations."""
        scaling = self.rope_scaling
        return scaling.original_context_len if isinstance(scaling, LongRope) else None


@dataclass(frozen=True)
class DFlashConfig:
    """A drafter with layers of its own, which attend to the backbone's hidden states."""

    network: BackboneConfig
    target_layers: tuple[int, ...]
    """The backbone's layers whose outputs it reads."""


@dataclass(frozen=True)
class DrafterConfig:
    """How masks enter the backbone, and how their final states become drafts."""

    draft_len: int
    """The K that it was trained for, the anchor included; 1 if it is untrained."""
    shift: int
    """The mask at position p predicts token p + shift."""
    mask_embeddings: int = 1
    """One for each slot of a block; later slots reuse the last. With none, it only copies."""
    entry_layer: int = 0
    adapter_rank: int = 0
    head_width: int = 0
    shortlist_size: int = 0
    """Drafts come from this many frequent tokens, or from all if 0."""
    copy_match: int = 0
    """A draft is copied where this many of the last tokens occur earlier; 0 is never."""
    revealed_blocks: bool = False
    """Whether it has trained on partly revealed blocks."""
    acceptance: float = field(default=0.5, compare=False)
    """How often its first draft stands. It only helps to choose a plan."""
    joint: bool = False
    """The backbone was trained together with its masks, and was not frozen."""
    reveals_anchor: bool = False
    """A block that runs once its anchor is known has that token in place of its first mask.
    The adapters are for such blocks alone."""
    unadapted: tuple[str, ...] = ()
    """The groups of projections that have no adapters."""
    dflash: DFlashConfig | None = None

    @property
    def shallow(self) -> bool:
        """Whether a pass of masks alone costs much less than one of the backbone."""
        return bool(self.entry_layer or self.dflash)

    def block_len(self, draft_len: int) -> int:
        """Masks in a block. Without a shift, the first predicts the anchor and drafts nothing."""
        return draft_len - self.shift if self.mask_embeddings else 0


PROMPT_LOOKUP_ONLY = DrafterConfig(draft_len=1, shift=1, mask_embeddings=0, copy_match=1)
"""What a model with no trained drafter has: prompt lookup."""
