"""The training loop: stages of steps, with logging, checkpoints and resuming."""

import contextlib
import logging
import math
import time
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
from jax.sharding import Mesh
from tqdm import tqdm

from tidar_jax.checkpoints.run import Checkpoints
from tidar_jax.data.batches import batches
from tidar_jax.engine import runtime
from tidar_jax.errors import UsageError
from tidar_jax.model import sharding
from tidar_jax.training import drafter, joint
from tidar_jax.training.config import Stage, TrainConfig
from tidar_jax.training.losses import Metrics
from tidar_jax.training.placement import initial_weights
from tidar_jax.training.recipe import Recipe
from tidar_jax.training.run_folder import RunFolder
from tidar_jax.training.step import make_step, schedule, start_stage

log = logging.getLogger(__name__)
RECIPES = {"joint": joint.prepare, "drafter": drafter.prepare}


def train(config: TrainConfig, run_dir: Path) -> None:
    """Trains to the end of the last stage, from the newest checkpoint in `run_dir`, if any."""
    mesh = sharding.make_mesh(config.mesh.fsdp, config.mesh.tensor)
    _check_batch_sizes(config, mesh)
    run = RunFolder(run_dir, config)
    runtime.keep_compilations()
    recipe = RECIPES[config.recipe](config, run, mesh)

    with (
        jax.set_mesh(mesh),
        nn.logical_axis_rules(sharding.rules_for(recipe.module.config, mesh)),
        Checkpoints(run_dir, config.keep_checkpoints) as checkpoints,
    ):
        trainer = Trainer(config, recipe, mesh, run, checkpoints)
        for name, stage, begin in config.timeline():
            if trainer.step < begin + stage.steps:
                trainer.run_stage(name, stage, begin)


class Trainer:
    """What passes from one stage to the next: the weights and the step count."""

    def __init__(
        self,
        config: TrainConfig,
        recipe: Recipe,
        mesh: Mesh,
        run: RunFolder,
        checkpoints: Checkpoints,
    ) -> None:
        self.config, self.recipe, self.mesh = config, recipe, mesh
        self.run, self.checkpoints = run, checkpoints
        self.step, self.can_draft = checkpoints.latest_step() or 0, False
        self.weights, self.frozen = initial_weights(recipe, mesh, config.seed)
        if self.step:
            log.info("Resuming after step %d of %d", self.step, config.total_steps)
            self.can_draft = checkpoints.description(self.step)["can_draft"]
            self.weights = checkpoints.read(self.step, "weights", self.weights)
            recipe.on_checkpoint(self.weights)
        run.rewind_metrics(self.step)

    def run_stage(self, name: str, stage: Stage, begin: int) -> None:
        config, recipe, done = self.config, self.recipe, self.step - begin
        self.can_draft |= bool(stage.loss.mask_terms)
        state = start_stage(stage, self.weights)
        if done:
            moments = self.checkpoints.read(self.step, "optimizer", state.optimizer)
            state = state._replace(optimizer=moments)
        train_step = make_step(recipe.module, recipe.objective, stage, config.seed, state)
        data = batches(recipe.rows, stage.batch_size, config.seed + begin, done, stage.steps)
        progress = tqdm(range(done, stage.steps), f"Stage {name}", stage.steps, initial=done)

        with contextlib.closing(data), progress:
            logged_step, logged_at = self.step, time.perf_counter()
            for index in progress:
                batch = jax.device_put(next(data), sharding.batch_sharding(self.mesh))
                state, metrics = train_step(state, self.frozen, batch, self.step)
                self.step += 1
                if self._due(config.log_every):
                    row = {"step": self.step, "stage": name, **_finite(metrics, self.step)}
                    now = time.perf_counter()
                    row["learning_rate"] = float(schedule(stage)(index))
                    row["seconds_per_step"] = (now - logged_at) / (self.step - logged_step)
                    logged_step, logged_at = self.step, now
                    self.run.log(row)
                    progress.set_postfix(loss=row["loss"], refresh=False)
                if self._due(config.checkpoint_every):
                    _finite(metrics, self.step)
                    recipe.on_checkpoint(state.weights)
                    self.checkpoints.write(self.step, recipe.module, *state, self.can_draft)
        self.weights = state.weights

    def _due(self, every: int) -> bool:
        return self.step % every == 0 or self.step == self.config.total_steps


def _finite(metrics: Metrics, step: int) -> dict[str, Any]:
    """The metrics as plain numbers. A step that diverged ends the run before it can be saved."""
    values = {name: value.tolist() for name, value in jax.device_get(metrics).items()}
    if not math.isfinite(values["loss"] + values["gradient_norm"]):
        raise UsageError(f"the loss is not finite at step {step}; try a lower learning_rate")
    return values


def _check_batch_sizes(config: TrainConfig, mesh: Mesh) -> None:
    shards = math.prod(mesh.shape[axis] for axis in sharding.BATCH_AXES)
    for name, stage in config.stages.items():
        if stage.batch_size % shards:
            raise UsageError(
                f"stages.{name}.batch_size {stage.batch_size} does not divide over {shards} devices"
            )
