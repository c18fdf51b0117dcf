"""The training config. Unknown keys are refused, and so are settings that cannot work together."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field, field_validator, model_validator
from pydantic import NonNegativeFloat as Weight
from pydantic import NonNegativeInt as Count
from pydantic import PositiveFloat as Positive
from pydantic import PositiveInt as Size

from tidar_jax.checkpoints.stored import RUN_VERSION
from tidar_jax.data.sources import Mixture
from tidar_jax.decoding.settings import LayoutName
from tidar_jax.errors import Section
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Experts, LayerSpec
from tidar_jax.model.quantization import Quantization
from tidar_jax.model.sharding import MeshSection
from tidar_jax.training.config.drafter import DrafterSection
from tidar_jax.training.config.shipped import stage_defaults, with_drafter_defaults
from tidar_jax.training.config.stages import (
    JOINT_LOSS,
    MAX_DIMENSION,
    Dimension,
    Loss,
    Stage,
    StageData,
)

EXPERT_KEYS = ("experts", "experts_per_token", "shared_expert_width")


class ModelSection(Section):
    """A pretrained model, or the shape of a new one."""

    pretrained: str | None = None
    """Anything that `load` takes. The other keys here are for a new model."""
    tokenizer: str | None = None
    """A model whose tokenizer to use. Without one, a BPE tokenizer is trained on the data."""
    vocab_size: int = Field(default=2048, ge=260, le=MAX_DIMENSION)
    """The vocabulary size. It is at least 260, to hold the bytes and the end token."""
    width: Dimension = 192
    """The width of the hidden state."""
    layers: int = Field(default=4, ge=1, le=1024)
    """Decoder layers."""
    heads: Size = 6
    """Query heads. Each is `width / heads` wide, which must be even."""
    kv_heads: Size = 2
    """Key and value heads. They must divide `heads`."""
    mlp_width: Dimension = 512
    """The inner width of the gated MLP, or of each expert."""
    experts: int = Field(default=0, ge=0, le=1024)
    """The experts in each layer; 0 gives a dense model."""
    experts_per_token: Size = 2
    """How many of the experts the router chooses for each token."""
    shared_expert_width: int = Field(default=0, ge=0, le=MAX_DIMENSION)
    """The inner width of an expert that every token also uses; 0 means none."""
    context_len: Dimension = 1024
    """The longest prompt with its reply."""
    tied_embeddings: bool = True
    """If false, the output head does not share the embedding's weights."""

    @model_validator(mode="after")
    def _check(self) -> "ModelSection":
        if self.pretrained:
            for key, field in type(self).model_fields.items():
                if key != "pretrained" and getattr(self, key) != field.default:
                    raise ValueError(f"{key} cannot be set for a pretrained model")
        if self.width % (2 * self.heads) or self.heads % self.kv_heads:
            raise ValueError("width must divide by 2 x heads, and heads by kv_heads")
        if not self.experts:
            for key in ("experts_per_token", "shared_expert_width"):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} needs experts to be set")
        elif self.experts_per_token > self.experts:
            raise ValueError(f"experts_per_token cannot be more than the {self.experts} experts")
        return self

    def new_backbone(self, end_tokens: tuple[int, ...] = (0,)) -> BackboneConfig:
        """The architecture of a model that is trained from scratch."""
        shape = self.model_dump(exclude={"pretrained", "tokenizer", *EXPERT_KEYS})
        if self.experts:
            # If one expert's weight were normalised, it would be 1 and the router could not learn.
            experts = Experts(
                self.experts,
                self.experts_per_token,
                self.mlp_width,
                normalize=self.experts_per_token > 1,
                shared_width=self.shared_expert_width,
            )
            shape["layer_specs"] = (LayerSpec(feed_forward=experts),) * self.layers
        return BackboneConfig(**shape, head_dim=self.width // self.heads, end_tokens=end_tokens)


class DataSection(Section):
    """The training and evaluation data."""

    train: Mixture | None = None
    """Documents for the joint recipe; prompts for the drafter recipe, where it is optional."""
    seq_len: int = Field(default=256, ge=8)
    """Tokens in a row. A drafter's row holds one prompt and its answer."""
    max_tokens: Size | None = None
    """Reading stops after this many tokens, which the sources share by weight."""
    valid: Mixture | None = None
    """Text to evaluate on."""
    held_out: Count = 0
    """Documents of each source to keep out of training. Without `valid`, evaluation uses them."""


class EvalSection(Section):
    """Evaluation on held-out text."""

    every: Size | None = None
    """Steps between evaluations. Each stage also ends with one."""
    documents: Size = 256
    """The maximum number of documents to read."""
    prompts: Count = 64
    """How many of them to decode from."""
    prompt_len: Size = 16
    """A text's first tokens are its prompt. A chat, or a row's `prompt`, is used whole."""
    max_new_tokens: int = Field(default=64, ge=2)
    """The longest reply."""
    temperature: Weight = 0
    """The sampling temperature; 0 is greedy. Each prompt has the same seed in every evaluation."""
    layout: LayoutName | None = None
    """`quadratic`, `linear` or `tree`; by default the one that `decode` and the server choose."""
    batch_size: Size = 16
    """Rows in a batch."""


class AnswersSection(Section):
    """The distillation data: the frozen backbone's answers to prompts, which its drafter trains on.

    A key that the config `drafter` sets has its default from there.
    """

    count: Dimension = 1000
    """Prompts to answer."""
    max_new_tokens: int = Field(default=128, ge=4)
    """The longest answer."""
    temperature: Weight = 0
    """The sampling temperature for the answers; 0 is greedy."""
    sampled_share: float = Field(default=1, ge=0, le=1)
    """The share of the answers that `temperature` applies to. The others are greedy."""
    quantize: Quantization | None = None
    """`int8` or `int4`: a quantised model generates the answers and states, faster on a CPU."""
    given: Mixture | None = None
    """Answers that you already have, such as a server's logs. None are then generated."""
    store_states: bool = True
    """If false, each step runs the frozen backbone, and answers are generated on the mesh."""
    state_budget_gb: Weight = 8
    """Disk space for the backbone's states. Those that do not fit are recomputed at each use."""


class OptimizerSection(Section):
    """The optimizer. The learning rate and the weight decay are set for each stage."""

    name: Literal["adamw", "nadamw", "lion", "sgd"] = "adamw"
    """`adamw`, `nadamw`, `lion`, or `sgd` with momentum. The last two keep one moment, not two."""
    beta1: float = Field(default=0.9, ge=0, lt=1)
    """The decay of the first moment, or SGD's momentum."""
    beta2: float | None = Field(default=None, ge=0, lt=1)
    """Adam's second beta, by default 0.95, or Lion's, by default 0.99."""
    epsilon: Positive = 1e-8
    """Adam's epsilon."""

    @model_validator(mode="after")
    def _check(self) -> "OptimizerSection":
        for key in {"lion": ["epsilon"], "sgd": ["beta2", "epsilon"]}.get(self.name, []):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{self.name} has no {key}")
        return self


class Phase(NamedTuple):
    """A stage with its starting step and its inherited settings resolved."""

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
    """The top-level settings of a training run."""

    format_version: Literal[1] = RUN_VERSION
    """The version of this file's format."""
    recipe: Literal["joint", "drafter"] = "joint"
    """`joint` trains every weight; `drafter` freezes the model, and trains only a drafter."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Seeds the initial weights, the order of the data and the positions of the blocks."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The compute type: by default `float32` on a CPU, else `bfloat16`. Weights stay float32."""
    model: ModelSection = ModelSection()
    drafter: DrafterSection = DrafterSection()
    data: DataSection = DataSection()
    answers: AnswersSection = AnswersSection()
    mesh: MeshSection = MeshSection()
    optimizer: OptimizerSection = OptimizerSection()
    stages: dict[str, Stage]
    eval: EvalSection = EvalSection()

    remat: bool = False
    """Compute each layer's activations again in the backward pass, to save memory."""
    loss_chunk: Size = 1024
    """Each device holds the logits of about this many tokens at a time."""
    max_skipped_steps: Size = 10
    """The job ends after this many consecutive steps whose loss or gradient is not finite."""
    log_every: Size = 10
    """Steps between the rows of `metrics.jsonl`."""
    tensorboard: bool = False
    """Also log to `tensorboard/`. It needs the extra of that name."""
    wandb: str | None = Field(default=None, min_length=1)
    """Also log to this project of Weights & Biases. It needs the extra of that name."""
    profile_steps: Count = 0
    """Trace this many steps of each stage into `profile/`, for XProf or Perfetto."""
    checkpoint_dir: str | None = None
    """A folder or `gs://` bucket for the checkpoints, in place of the run's `checkpoints/`."""
    checkpoint_every: Size = 500
    """Steps between checkpoints. Each stage also ends with one."""
    keep_checkpoints: Size = 3
    """How many of the newest checkpoints to keep. Each stage's last one is also kept."""
    keep_every: Size | None = None
    """Checkpoints at multiples of this step are never deleted."""

    @property
    def total_steps(self) -> int:
        return sum(stage.steps for stage in self.stages.values())

    @property
    def reads_states(self) -> bool:
        """Whether the training rows include the backbone's stored states."""
        return self.recipe == "drafter" and self.answers.store_states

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

    @model_validator(mode="before")
    @classmethod
    def _with_recipe_defaults(cls, values: Any) -> Any:
        is_drafter = isinstance(values, dict) and values.get("recipe") == "drafter"
        return with_drafter_defaults(values) if is_drafter else values

    @field_validator("stages", mode="before")
    @classmethod
    def _with_default_loss(cls, stages: Any, info: Any) -> Any:
        if not isinstance(stages, dict):
            return stages
        kind, is_drafter = (
            info.data.get("drafter", DrafterSection()).kind,
            info.data.get("recipe") == "drafter",
        )
        default = {"loss": stage_defaults(kind)["loss"] if is_drafter else JOINT_LOSS}
        return {
            name: default | keys if isinstance(keys, dict) else keys
            for name, keys in stages.items()
        }

    @field_validator("checkpoint_dir")
    @classmethod
    def _absolute(cls, path: str | None) -> str | None:
        if path is None or path.startswith("gs://"):
            return path
        if "://" in path:
            raise ValueError("must be a local path, or begin with gs://")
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
        if self.drafter.start or self.answers.given:
            raise ValueError("drafter.start and answers.given need recipe: drafter")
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
        if self.answers.given and self.data.train:
            raise ValueError("answers.given takes the place of data.train; set that to null")
        if self.model.pretrained is None:
            raise ValueError("the drafter recipe needs model.pretrained")
        if self.answers.max_new_tokens >= self.data.seq_len:
            raise ValueError("answers.max_new_tokens leaves no room for a prompt in data.seq_len")
        for name, stage in self.stages.items():
            if stage.loss.ar:
                raise ValueError(f"stages.{name}.loss.ar trains nothing: the backbone is frozen")
            if stage.loss.balance not in (0, Loss().balance):
                raise ValueError(f"stages.{name}.loss.balance has no effect: routers are frozen")
            if stage.reveal or stage.data != StageData():
                raise ValueError(f"stages.{name}.reveal and stages.{name}.data need recipe: joint")
