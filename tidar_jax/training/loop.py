"""The training loop: a stage's steps, with logging, evaluation, checkpoints and stopping."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from tidar_jax import hosts
from tidar_jax.checkpoints.runs.run import Writer
from tidar_jax.data.batches import batches, stream
from tidar_jax.engine.loading.runtime import check_fits
from tidar_jax.errors import UsageError
from tidar_jax.model import stacking
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.progress import progress as progress_bar
from tidar_jax.training import placement
from tidar_jax.training.config.schema import Phase, TrainConfig
from tidar_jax.training.config.stages import Stage
from tidar_jax.training.evaluation import scoring
from tidar_jax.training.flops import peak_flops
from tidar_jax.training.objectives.losses import Metrics
from tidar_jax.training.optimizer import TrainState, fresh_state, learning_rate
from tidar_jax.training.recipes.recipe import Recipe, module_at
from tidar_jax.training.run_folder.meter import Meter, Profile
from tidar_jax.training.run_folder.records import Records
from tidar_jax.training.run_folder.resuming import Progress
from tidar_jax.training.step import compile_step, memory_needed

log = logging.getLogger(__name__)
STEPS_IN_RUNNING_MEAN = 20


@dataclasses.dataclass
class Trainer:
    config: TrainConfig
    recipe: Recipe
    mesh: Mesh
    state: TrainState
    frozen: Weights
    stacks: list[range]
    progress: Progress
    checkpoints: Writer
    records: Records
    upload: Callable[[], None]
    signals: list[int]
    deadline: float | None = None
    stop_agreed: bool = False
    """Whether all hosts have learned of a stop signal. They learn of it at the same step."""

    def run_stage(self, phase: Phase) -> None:
        """Trains until the stage's last step or a stop signal, and then saves a checkpoint."""
        config, progress, stage = self.config, self.progress, phase.stage
        done = progress.step - phase.begin
        progress.data |= {part.name: part.digest for part in self.recipe.data[phase.name]}
        if progress.step and not done:
            self.state = fresh_state(self.state.weights, self.state)
        module = module_at(config, self.recipe.module, phase.end)
        shapes = placement.batch_shapes(self.mesh, module, phase, config.reads_states)
        train_step = compile_step(config, stage, module, self.state, self.frozen, shapes)
        advice = "lower its batch_size, raise its microbatches, or set remat"
        check_fits(memory_needed(train_step), f"a step of stage {phase.name}", advice)

        meter = Meter(lambda: peak_flops(self.mesh, module.dtype))
        profile = Profile(self.records.folder / "profile", config.profile_steps, stage.steps - done)
        quiet = not hosts.is_primary()
        bar = progress_bar(None, f"Stage {phase.name}", stage.steps, initial=done, disable=quiet)
        pending: list[Metrics] = []
        save_due, began = False, time.monotonic()
        with contextlib.closing(self._batches(phase, done)) as data, profile, bar:
            for index in range(done, stage.steps):
                profile.before_step(index - done, self.state)
                with meter.waiting():
                    rows = next(data)
                batch = placement.place_batch(rows, bool(self.signals), shapes)
                step, rate = phase.begin + index + 1, learning_rate(stage, index)
                if self.deadline:
                    stage = _fitted_to_deadline(phase.stage, index, began, self.deadline)
                    rate, bar.total = learning_rate(stage, index), stage.steps
                self.state, metrics = train_step(
                    self.state, self.frozen, batch, np.int32(step), rate
                )
                bar.update()

                # The host reads a step's results a step late, so that the device never idles.
                if pending:
                    self._record_step(pending.pop(), meter)
                if last := index + 1 == stage.steps:
                    self.config = config.model_copy(
                        update={"stages": config.stages | {phase.name: stage}}
                    )
                eval_due = self.recipe.held_out and (last or _due(step, config.eval.every))
                log_due = last or eval_due or _due(step, config.log_every)
                save_due |= _due(step, config.checkpoint_every)
                if not (log_due or save_due or self.stop_agreed):
                    pending.append(metrics)
                    continue

                values = self._record_step(metrics, meter)
                if log_due:
                    self.checkpoints.check()
                    row = {
                        "step": step,
                        "stage": phase.name,
                        **values,
                        "learning_rate": rate.item(),
                    }
                    row |= {"tokens": progress.tokens, "skipped_steps": progress.skipped_steps}
                    row |= meter.read()
                    self.records.log(row | (self._evaluate(module) if eval_due else {}))
                    bar.set_postfix(loss=values["loss"], refresh=False)
                    meter.restart()
                # Weights whose last step was not finite must not displace good checkpoints.
                if last or self.stop_agreed or (save_due and not progress.skipped_in_a_row):
                    self._save(module)
                    save_due = False
                if last or self.stop_agreed:
                    break

    def _batches(self, phase: Phase, done: int) -> Any:
        """Returns a stage's batches, continuing where earlier stages with the same data stopped."""
        first, size = 0, phase.stage.batch_size
        for earlier in self.config.timeline():
            if earlier.end <= phase.begin and earlier.data == phase.data:
                first += earlier.stage.steps * earlier.stage.batch_size
        starts = range(first, first + phase.stage.steps * size, size)[done:]
        parts = [(part.rows, part.weight) for part in self.recipe.data[phase.name]]
        return batches(
            stream(parts, self.config.seed), starts, placement.local_rows(self.mesh, size)
        )

    def _record_step(self, metrics: Metrics, meter: Meter) -> dict[str, Any]:
        """Waits for a step and counts it. Returns those of its metrics that are logged."""
        values = {name: value.tolist() for name, value in jax.device_get(metrics).items()}
        progress, tokens = self.progress, values.pop("tokens")
        progress.step, progress.tokens = progress.step + 1, progress.tokens + tokens
        meter.count(tokens, values.pop("flops"))
        self.stop_agreed |= values.pop("stop")
        if values.pop("finite"):
            progress.skipped_in_a_row = 0
            drafts = values.get("agreement", [])[1 - self.recipe.module.drafter.shift :]
            if drafts and not self.recipe.held_out:
                progress.acceptance += (drafts[0] - progress.acceptance) / STEPS_IN_RUNNING_MEAN
            return values
        progress.skipped_steps += 1
        progress.skipped_in_a_row += 1
        if progress.skipped_in_a_row >= self.config.max_skipped_steps:
            raise UsageError(
                f"the loss or its gradient was not finite in {progress.skipped_in_a_row} steps in "
                f"a row, up to step {progress.step}; try a lower learning_rate"
            )
        log.warning("Step %d is not finite, and was skipped", progress.step)
        return values

    def _evaluate(self, module: Transformer) -> dict[str, Any]:
        assert self.recipe.held_out is not None
        params, config = Params(module, self.frozen | self.state.weights), self.config
        result = scoring.evaluate(
            params, self.recipe.held_out, config.eval, module.drafter.draft_len, config.loss_chunk
        )
        self.progress.acceptance = result.get("first_draft_acceptance", self.progress.acceptance)
        self.records.keep_evaluation({"step": self.progress.step} | result)
        return {f"eval_{name}": result[name] for name in scoring.SCORES if name in result}

    def _save(self, module: Transformer) -> None:
        module = module.clone(drafter=self.progress.with_acceptance(module.drafter))
        progress = dataclasses.asdict(self.progress)
        training = {"config": self.config.model_dump(mode="json"), "progress": progress}
        self.upload()  # so that a bucket never has a checkpoint without its metrics
        self.checkpoints.write(
            self.progress.step, module, self.state._asdict(), training, self.stacks
        )
        drafter = stacking.unstack(self.state.weights["drafter"], self.stacks, stacking.split)
        self.recipe.on_checkpoint(module.drafter, {"drafter": drafter})
        self.upload()


def _fitted_to_deadline(stage: Stage, index: int, began: float, deadline: float) -> Stage:
    """Shortens the stage to the steps that fit before the deadline, at the speed so far."""
    if not index:
        return stage
    now = time.monotonic()
    left = index * (deadline - now) / (now - began)
    steps = min(index + max(int(left), 1), stage.steps)
    return stage.model_copy(
        update={"steps": steps, "warmup_steps": min(stage.warmup_steps, steps - 1)}
    )


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
