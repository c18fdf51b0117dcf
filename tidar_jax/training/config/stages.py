"""The keys of one stage of training: its data, its loss and its schedule."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, field_validator, model_validator
from pydantic import NonNegativeFloat as Weight
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from tidar_jax.data.sources import Mixture
from tidar_jax.errors import Section
from tidar_jax.model.config import MAX_DRAFT_LEN

MAX_DIMENSION = 1 << 22
Dimension = Annotated[int, Field(ge=1, le=MAX_DIMENSION)]
MASK_TERMS = (
    "diffusion",
    "kl_forward",
    "kl_reverse",
    "greedy",
    "greedy_prefix",
    "distill",
    "top_k",
    "l1_distance",
)
OTHER_METRICS = (
    *("step", "stage", "loss", "agreement", "gradient_norm", "learning_rate", "tokens"),
    *("skipped_steps", "finite", "flops", "stop"),
)
"""A custom term is logged under its name, which therefore cannot be one of these."""
JOINT_LOSS = {"ar": 1, "diffusion": 1, "kl_forward": 0.1, "greedy": 0.3}  # see docs/results.md


class StageData(Section):
    """Overrides the run's `data` for one stage. Joint recipe only."""

    train: Mixture | None = None
    """Overrides `data.train`."""
    seq_len: int | None = Field(default=None, ge=8)
    """Overrides `data.seq_len`."""
    max_tokens: Size | None = None
    """Overrides `data.max_tokens`."""


class Loss(Section):
    """The weight of each term. P is the AR side's distribution, with its gradient stopped, and Q
    a mask's, for the same target token."""

    ar: Weight = 0
    """Cross-entropy of the real tokens against the data."""
    diffusion: Weight = 0
    """Cross-entropy of the masks against the data."""
    kl_forward: Weight = 0
    """KL(P‖Q)."""
    kl_reverse: Weight = 0
    """KL(Q‖P)."""
    greedy: Weight = 0
    """Cross-entropy of Q against argmax P."""
    greedy_prefix: Weight = 0
    """The same, up to and including each block's first mismatch."""
    distill: Weight = 0
    """T² · KL(P‖Q), both at temperature T."""
    top_k: Weight = 0
    """The negative log of Q's mass on P's k likeliest tokens."""
    l1_distance: Weight = 0
    """The L1 distance between P and Q. Rejection sampling rejects with half this probability."""
    confidence: Weight = 0
    """Binary cross-entropy of DSpark's confidence head against the probability of acceptance. If no
    stage has this term, the drafter has no such head."""
    balance: Weight = 0.001
    """The routers' load-balancing loss. It applies only to a mixture of experts in the joint
    recipe. The default is that of Mixtral, Qwen3-MoE and Granite in transformers."""
    custom: dict[str, Weight] = Field(default={})
    """The weights of [your own terms](research.md#a-loss-term-of-your-own), by name."""

    greedy_temperature: Weight = 0
    """Above 0, both greedy terms take P at this temperature in place of its argmax."""
    distill_temperature: Positive = 2
    """The T of `distill`."""
    top_k_tokens: Size = 8
    """The k of `top_k`."""
    slot_decay: float = Field(default=1, gt=0, le=1)
    """Slot j of a block has the weight `slot_decay ** j`."""

    _functions: dict[str, Callable[..., Any]] = PrivateAttr(default_factory=dict)

    @property
    def functions(self) -> dict[str, Callable[..., Any]]:
        """The functions of the custom terms. No file stores them."""
        return self._functions

    @property
    def mask_terms(self) -> dict[str, float]:
        weights = {name: getattr(self, name) for name in MASK_TERMS} | self.custom
        return {name: weight for name, weight in weights.items() if weight}

    @field_validator("custom")
    @classmethod
    def _check_names(cls, custom: dict[str, float]) -> dict[str, float]:
        for name in custom:
            if name in (*cls.model_fields, *OTHER_METRICS) or not name.isidentifier():
                raise ValueError(f"{name!r} is in use, or is not made of letters, digits and _")
        return custom


class Stage(Section):
    """A phase of training. It has a loss, a schedule and a fresh optimizer state.

    In the drafter recipe, the first stage's defaults are those in the config `drafter`.
    """

    steps: Count
    """Optimizer steps; 0 skips the stage."""
    loss: Loss
    data: StageData = StageData()
    batch_size: Dimension = 8
    """Rows in an optimizer step, over all devices and microbatches."""
    microbatches: Size = 1
    """A step accumulates its gradient over this many parts of the batch."""
    draft_len: int | None = Field(default=None, ge=2, le=MAX_DRAFT_LEN)
    """Overrides `drafter.draft_len`. The model keeps the K of its last stage."""
    reveal: float = Field(default=0, ge=0, le=1)
    """The share of blocks that show a random part of their tokens, for diffusion mode."""
    blocks: Size | None = None
    """Mask blocks per row, at random starts. By default one every K tokens, as in the paper."""
    learning_rate: Positive = 3e-4
    """The peak learning rate."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """After the warm-up: `cosine`, `linear`, `constant`, or `wsd` (warm-up, stable, decay), which
    is constant and then linear."""
    decay_fraction: float = Field(0.2, gt=0, le=1)
    """With `wsd`, the share of the steps after the warm-up over which the rate falls."""
    warmup_steps: Count = 0
    """The learning rate rises linearly over this many steps."""
    final_rate_fraction: float = Field(0.1, ge=0, le=1)
    """The final learning rate, as a fraction of the peak."""
    weight_decay: Weight = 0.01
    """Decoupled weight decay. It applies to matrices, including routers and experts, and not to
    embeddings, norms or biases."""
    clip_norm: Positive = 1
    """A step's gradient is clipped to this global norm."""

    @model_validator(mode="after")
    def _check(self) -> "Stage":
        if 0 < self.steps <= self.warmup_steps:
            raise ValueError(f"lower warmup_steps {self.warmup_steps} to under steps {self.steps}")
        if not (self.loss.ar or self.loss.mask_terms):
            raise ValueError("loss has no term with a weight")
        return self
