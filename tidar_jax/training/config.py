"""The training config. Unknown keys are refused, and so are settings that cannot work together."""

from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, field_validator, model_validator
from pydantic import NonNegativeFloat as Weight
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from tidar_jax.data.sources import Mixture
from tidar_jax.decoding.copying import LONGEST_MATCH
from tidar_jax.engine.options import MAX_DRAFT_LEN
from tidar_jax.errors import Section
from tidar_jax.model.sharding import MeshSection

MASK_TERMS = (
    "diffusion",
    "kl_forward",
    "kl_reverse",
    "greedy",
    "greedy_prefix",
    "distill",
    "top_k",
)


class ModelSection(Section):
    """A pretrained model, or the shape of a new one."""

    pretrained: str | None = None
    tokenizer: str | None = None
    """A new model borrows this model's tokenizer. Without one, a BPE is trained on the data."""
    vocab_size: int = Field(default=2048, ge=260)
    """At least the 256 bytes and the end token."""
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
    train: Mixture | None = None
    """Documents for the joint recipe; prompts for the drafter recipe, which can do without."""
    seq_len: int = Field(default=256, ge=8)
    max_tokens: Size | None = None
    """Reading stops after this many tokens, which the sources share by weight."""
    valid: Mixture | None = None
    held_out: Count = 0
    """Documents of each training source that are kept for evaluation, for want of `valid`."""


class StageData(Section):
    """What differs from the run's `data` in one stage."""

    train: Mixture | None = None
    seq_len: int | None = Field(default=None, ge=8)
    max_tokens: Size | None = None


class EvalSection(Section):
    every: Size | None = Field(default=None, description="also at the end of each stage")
    documents: Size = Field(default=256, description="the most documents to read")
    prompts: Count = Field(default=64, description="how many of them to decode from")
    prompt_len: Size = Field(default=16, description="a text's first tokens are its prompt")
    max_new_tokens: int = Field(default=64, ge=2, description="the longest reply")
    batch_size: Size = Field(default=16, description="rows at once")


class AnswersSection(Section):
    """What the frozen backbone writes for its drafter to learn from."""

    count: Size = 1000
    max_new_tokens: int = Field(default=128, ge=4)
    temperature: Weight = 0
    sampled_share: float = Field(default=1, ge=0, le=1)
    """The answers that `temperature` applies to. The others are greedy."""
    state_budget_gb: Weight = 8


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
    data: StageData = StageData()
    batch_size: Size = 8
    """Rows in an optimizer step, over all devices and microbatches."""
    microbatches: Size = 1
    draft_len: int | None = Field(default=None, ge=2, le=MAX_DRAFT_LEN)
    reveal: float = Field(default=0, ge=0, le=1)
    """The share of blocks in which a random part of the masks show their tokens."""
    blocks: Size | None = None
    """Blocks in a row, at random starts. By default, the paper's block every K tokens."""
    learning_rate: Positive = 3e-4
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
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


class Phase(NamedTuple):
    """A stage in its place in the run, with what it inherits filled in."""

    name: str
    stage: Stage
    begin: int
    """The number of steps before it."""
    data: DataSection
    draft_len: int

    @property
    def end(self) -> int:
        return self.begin + self.stage.steps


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
    eval: EvalSection = EvalSection()

    remat: bool = False
    loss_chunk: Size = 1024
    """Each device holds the logits of about this many tokens at a time."""
    max_skipped_steps: Size = 10
    """This many steps in a row that are not finite end the job."""
    log_every: Size = 10
    tensorboard: bool = False
    profile_steps: Count = 0
    checkpoint_dir: str | None = None
    checkpoint_every: Size = 500
    keep_checkpoints: Size = 3
    keep_every: Size | None = None
    """Checkpoints at multiples of this step are never deleted."""

    @property
    def total_steps(self) -> int:
        return sum(stage.steps for stage in self.stages.values())

    @property
    def evaluates(self) -> bool:
        return bool(self.data.valid or (self.data.held_out and self.timeline()[0].data.train))

    def timeline(self) -> list[Phase]:
        """The stages that have steps."""
        phases, begin = [], 0
        for name, stage in self.stages.items():
            if stage.steps:
                data = self.data.model_copy(update={k: v for k, v in stage.data if v is not None})
                draft_len = stage.draft_len or self.drafter.draft_len
                phases.append(Phase(name, stage, begin, data, draft_len))
                begin += stage.steps
        return phases

    @field_validator("checkpoint_dir")
    @classmethod
    def _absolute(cls, path: str | None) -> str | None:
        if path is None or path.startswith(("gs://", "s3://")):
            return path
        if "://" in path:
            raise ValueError("must be a local path, or begin with gs:// or s3://")
        return str(Path(path).expanduser().resolve())

    @model_validator(mode="after")
    def _check(self) -> "TrainConfig":
        if not self.total_steps:
            raise ValueError("stages has no steps")
        if self.eval.every and not self.evaluates:
            raise ValueError("eval.every needs data.valid, or data.held_out with data.train")
        if self.recipe == "drafter":
            self._check_drafter()
        else:
            self._check_joint()
        return self

    def _check_joint(self) -> None:
        if any(phase.data.train is None for phase in self.timeline()):
            raise ValueError("data.train is not set: give --data.train FILE")
        if self.drafter.shortlist_size or self.drafter.copy_match:
            raise ValueError("drafter.shortlist_size and drafter.copy_match need recipe: drafter")
        for name, stage in self.stages.items():
            if stage.reveal and self.drafter.head_width:
                raise ValueError(
                    f"stages.{name}.reveal needs drafter.head_width 0: "
                    "in diffusion mode, the token before a mask may not be known"
                )
            if not (stage.loss.ar or stage.loss.diffusion):
                raise ValueError(
                    f"stages.{name}.loss needs ar or diffusion: with agreement terms alone, "
                    "the model agrees with itself by collapsing"
                )

    def _check_drafter(self) -> None:
        if self.data.max_tokens:
            raise ValueError("data.max_tokens needs recipe: joint; here answers.count is the limit")
        if self.model.pretrained is None:
            raise ValueError("the drafter recipe needs model.pretrained")
        if self.answers.max_new_tokens >= self.data.seq_len:
            raise ValueError("answers.max_new_tokens leaves no room for a prompt in data.seq_len")
        for name, stage in self.stages.items():
            if stage.loss.ar:
                raise ValueError(f"stages.{name}.loss.ar trains nothing: the backbone is frozen")
            if stage.reveal or stage.data != StageData():
                raise ValueError(f"stages.{name}.reveal and stages.{name}.data need recipe: joint")
