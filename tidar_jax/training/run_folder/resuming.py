"""What may change when a run resumes, and the record that a checkpoint keeps to check it."""

import json
import logging
from dataclasses import dataclass, field, replace
from typing import Any

from flax import traverse_util

from tidar_jax.errors import UsageError
from tidar_jax.model.drafter import Drafter
from tidar_jax.training.config.schema import TrainConfig

log = logging.getLogger(__name__)
MAY_CHANGE_ON_RESUME = (
    "answers.state_budget_gb",
    "answers.store_states",
    "checkpoint_dir",
    "checkpoint_every",
    "data.valid",
    "drafter.copy_match",
    "eval",
    "keep_checkpoints",
    "keep_every",
    "log_every",
    "loss_chunk",
    "max_skipped_steps",
    "mesh",
    "profile_steps",
    "remat",
    "tensorboard",
    "wandb",
)
"""These change how a run is computed, recorded or decoded, and not what it learns."""
MAY_CHANGE_WITHIN_A_STAGE = (
    *("steps", "learning_rate", "schedule", "warmup_steps", "final_rate_fraction"),
    *("decay_fraction", "weight_decay", "clip_norm"),
)
MAX_CHANGES_SHOWN, FIRST_READING = 6, 1


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    data: dict[str, str] = field(default_factory=dict)
    """The digest of each source that the run has trained on."""
    acceptance: float = Drafter.acceptance
    """The first draft's acceptance rate in the last evaluation, or else a mean from training."""
    reading: int = FIRST_READING
    """The version of the data readers that produced the run's rows."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The revision of each hub and TFDS data set that the run reads."""

    def with_acceptance(self, drafter: Drafter) -> Drafter:
        return replace(drafter, acceptance=round(self.acceptance, 3))


def data_changed(step: int, name: str, before: str, now: str) -> str:
    return (
        f"the data has changed since step {step}: {name} gave rows with the digest {before[:12]}, "
        f"and now {now[:12]}; put it back, or give another --run-dir"
    )


def training_settings(config: TrainConfig, step: int) -> dict[str, Any]:
    """The config's values that determine the weights at `step`, by dotted key."""
    values = config.model_dump(mode="json")
    if not config.drafter.kind:  # so that runs from before this key have the same digest
        del values["drafter"]["kind"]
    begun = [phase.name for phase in config.timeline() if phase.begin < step]
    values["stages"] = {name: values["stages"][name] for name in begun}
    for stage in values["stages"].values():
        del stage["microbatches"]  # a smaller mesh needs more of them, for the same sums
        if stage["schedule"] != "wsd":
            del stage["decay_fraction"]
        for later_term in ("l1_distance", "confidence"):
            if not stage["loss"][later_term]:
                del stage["loss"][later_term]
    flat = traverse_util.flatten_dict(values | {"the order of the stages": begun}, sep=".")
    free = tuple(f"{key}." for key in MAY_CHANGE_ON_RESUME)
    return {key: value for key, value in flat.items() if not f"{key}.".startswith(free)}


def refuse_changes(saved: TrainConfig, config: TrainConfig, step: int, where: Any) -> None:
    """Raises if the config differs for the steps already trained. A stage in progress may change
    its schedule, for example after it has diverged, and that gives a warning."""
    # Compare the same stages of both configs, even if one of those stages has become longer.
    begun = sum(phase.begin < step for phase in saved.timeline())
    end = sum(phase.stage.steps for phase in config.timeline()[:begun])
    old, new = training_settings(saved, step), training_settings(config, end)
    changes = {
        key: f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    before, now = (
        {p.name for p in c.timeline() if p.begin < step < p.end} for c in (saved, config)
    )
    tunable = [f"stages.{name}.{key}" for name in before & now for key in MAY_CHANGE_WITHIN_A_STAGE]
    if refused := [change for key, change in changes.items() if key not in tunable]:
        more = (
            [f"{len(refused) - MAX_CHANGES_SHOWN} more"] if len(refused) > MAX_CHANGES_SHOWN else []
        )
        shown = "; ".join(refused[:MAX_CHANGES_SHOWN] + more)
        raise UsageError(
            f"{where} holds a run with another config ({shown}); "
            "resume with its saved config.yaml as --config, give another --run-dir, "
            "or continue in a new stage, as with --stages.more.steps 100"
        )
    if changes:
        log.warning("From step %d on, training changes: %s", step + 1, "; ".join(changes.values()))


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
