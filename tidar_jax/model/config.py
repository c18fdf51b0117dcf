"""The architecture of a backbone: an ordinary autoregressive model."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tidar_jax.model.rope import LongRope, Rope, RopeScaling

MAX_DRAFT_LEN = 32
"""A checkpoint with longer blocks drafts with this many tokens of each."""


@dataclass(frozen=True)
class QueryGrowth:
    """Llama 4's scaling of the queries by `1 + rate * log(1 + position // period)`."""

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
    """The divisor of each RoPE frequency, as GGUF files store it. It replaces `rope_scaling`."""
    unrotated: int = 0
    """The number of trailing dimensions of each head that get no rotary embedding."""
    activation: Literal["silu", "gelu"] = "silu"
    """The MLP's activation. GELU uses the tanh approximation."""
    output_norms: bool = False
    """Whether the attention and MLP outputs are normalised before the residual addition."""
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    """Multiplies the queries, in addition to the usual `head_dim ** -0.5`."""
    query_growth: QueryGrowth | None = None
    residual_scale: float = 1.0
    """Multiplies each part's output before it is added to the hidden states."""
    logit_scale: float = 1.0
    """Multiplies the final hidden states, and so the logits."""
    logit_cap: float | None = None
    """If set, a logit becomes `logit_cap * tanh(logit / logit_cap)`."""
    scaled_layers: bool = False
    """Whether each layer ends by multiplying the hidden states by a number that it has learnt."""
    layer_embedding_width: int = 0
    """The width of the embedding that each token has for each layer, or 0 for none."""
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
    def longrope_switch_len(self) -> int | None:
        """The length beyond which LongRoPE switches to its long-context factors, so that the text
        must be prefilled again. None without LongRoPE."""
        scaling = self.rope_scaling
        return scaling.original_context_len if isinstance(scaling, LongRope) else None
