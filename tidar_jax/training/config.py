"""The training config. Unknown keys are refused, and so are settings that cannot work together."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic import NonNegativeFloat as Weight
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from tidar_jax.decoding.copying import LONGEST_MATCH
from tidar_jax.engine.options import MAX_DRAFT_LEN

MASK_TERMS = (
    "diffusion",
    "kl_forward",
    "kl_reverse",
    "greedy",
    "greedy_prefix",
    "distill",
    "top_k",
)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelSection(Section):
    """A pretrained model, or the shape of a new one."""

    pretrained: str | None = None
    vocab_size: int = Field(
        default=2048, ge=260
    )  # the 256 bytes and the end token always have an id
    width: Size = 192
    layers: Size = 4
    heads: Size = 6
    kv_heads: Size = 2
    mlp_width: Size = 512
    context_len: Size = 1024

    @model_validator(mode="after")
    def _check(self) -> "ModelSection":
        if self.pretrained:
            for key, field in type(self).model_fields.items():
                if key != "pretrained" and getattr(self, key) != field.default:
                    raise ValueError(f"{key} cannot be set for a pretrained model")
        if self.width % (2 * self.heads) or self.heads % self.kv_heads:
            raise ValueError("width must divide by 2 x heads, and heads by kv_heads")
        return self


class DrafterSection(Section):
    draft_len: int = Field(default=4, ge=2, le=MAX_DRAFT_LEN)
    layers: Size | None = None
    """Masks run through this many of the last layers, or through all."""
    adapter_rank: Count = 0
    head_width: Count = 0
    shortlist_size: Count = 0
    copy_match: int = Field(default=0, ge=0, le=LONGEST_MATCH)


class DataSection(Section):
    train: str | None = None
    """Documents for the joint recipe; prompts for the drafter recipe, which can do without."""
    seq_len: int = Field(default=256, ge=8)


class AnswersSection(Section):
    """What the frozen backbone writes for its drafter to learn from."""

    count: Size = 1000
    max_new_tokens: int = Field(default=128, ge=4)
    temperature: Weight = 0
    state_budget_gb: Weight = 8


class MeshSection(Section):
    fsdp: Size = 1
    tensor: Size = 1


class Loss(Section):
    """The weight of each term in `losses.py`, and their settings."""

    ar: Weight = 0
    diffusion: Weight = 0
    kl_forward: Weight = 0
    kl_reverse: Weight = 0
    greedy: Weight = 0
    greedy_prefix: Weight = 0
    distill: Weight = 0
    top_k: Weight = 0

    greedy_temperature: Weight = 0
    distill_temperature: Positive = 2
    top_k_tokens: Size = 8
    slot_decay: float = Field(default=1, gt=0, le=1)
    """Slot j of a block has the weight `slot_decay ** j`."""

    @property
    def mask_terms(self) -> dict[str, float]:
        return {name: weight for name in MASK_TERMS if (weight := getattr(self, name))}


class Stage(Section):
    """A stretch of training with its own loss and schedule, and a fresh optimizer state."""

    steps: Count
    loss: Loss
    batch_size: Size = 8
    blocks: Size | None = None
    """Blocks in a row, at random starts. By default, the paper's block every K tokens."""
    learning_rate: Positive = 3e-4
    warmup_steps: Count = 0
    final_rate_fraction: float = Field(0.1, ge=0, le=1)
    weight_decay: Weight = 0.01
    clip_norm: Positive = 1

    @model_validator(mode="after")
    def _check(self) -> "Stage":
        if 0 < self.steps <= self.warmup_steps:
            raise ValueError(f"warmup_steps {self.warmup_steps} must be below steps {self.steps}")
        if not (self.loss.ar or self.loss.mask_terms):
            raise ValueError("loss has no term with a weight")
        return self


class TrainConfig(Section):
    format_version: Literal[1] = 1
    recipe: Literal["joint", "drafter"] = "joint"
    seed: int = Field(default=0, ge=0, lt=2**31)
    dtype: Literal["float32", "bfloat16"] | None = None
    model: ModelSection = ModelSection()
    drafter: DrafterSection = DrafterSection()
    data: DataSection = DataSection()
    answers: AnswersSection = AnswersSection()
    mesh: MeshSection = MeshSection()
    stages: dict[str, Stage]
    log_every: Size = 10
    checkpoint_every: Size = 500
    keep_checkpoints: Size = 3

    @property
    def total_steps(self) -> int:
        return sum(stage.steps for stage in self.stages.values())

    def timeline(self) -> list[tuple[str, Stage, int]]:
        """Each stage that has steps, with its name and the number of steps before it."""
        stages, begin = [], 0
        for name, stage in self.stages.items():
            if stage.steps:
                stages.append((name, stage, begin))
                begin += stage.steps
        return stages

    @model_validator(mode="after")
    def _check(self) -> "TrainConfig":
        if not self.total_steps:
            raise ValueError("stages has no steps")
        if self.recipe == "drafter":
            self._check_drafter()
        else:
            self._check_joint()
        return self

    def _check_joint(self) -> None:
        if self.data.train is None:
            raise ValueError("data.train is not set: give --data.train FILE")
        if self.drafter.shortlist_size or self.drafter.copy_match:
            raise ValueError("drafter.shortlist_size and drafter.copy_match need recipe: drafter")
        for name, stage in self.stages.items():
            if not (stage.loss.ar or stage.loss.diffusion):
                raise ValueError(
                    f"stages.{name}.loss needs ar or diffusion: with agreement terms alone, "
                    "the model agrees with itself by collapsing"
                )

    def _check_drafter(self) -> None:
        if self.model.pretrained is None:
            raise ValueError("the drafter recipe needs model.pretrained")
        if self.answers.max_new_tokens >= self.data.seq_len:
            raise ValueError("answers.max_new_tokens leaves no room for a prompt in data.seq_len")
        for name, stage in self.stages.items():
            if stage.loss.ar:
                raise ValueError(f"stages.{name}.loss.ar trains nothing: the backbone is frozen")
