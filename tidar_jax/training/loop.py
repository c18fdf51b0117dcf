"""The training loop: stages of steps, with logging, checkpoints and resuming."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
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
from tidar_jax.training.step import TrainState, make_step, schedule, start_stage

log = logging.getLogger(__name__)
RECIPES = {"joint": joint.prepare, "drafter": drafter.prepare}


def train(config: TrainConfig, run_dir: Path) -> None:
    """Trains to the end of the last stage, from the newest checkpoint in `run_dir` if it has one."""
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
        done = checkpoints.latest_step() or 0
        run.rewind_metrics(done)
        with tqdm(desc="Training", total=config.total_steps, initial=done, smoothing=0) as progress:
            can_draft = done > 0 and checkpoints.description(done)["can_draft"]
            for step, stage, state, row in _steps(config, recipe, mesh, checkpoints):
                can_draft |= bool(stage.loss.mask_terms)
                progress.update()
                if row is None:
                    continue
                if _due(config, step, config.log_every):
                    run.log(row)
                    progress.set_postfix(stage=row["stage"], loss=row["loss"], refresh=False)
                if _due(config, step, config.checkpoint_every):
                    recipe.on_checkpoint(state.weights)
                    checkpoints.write(step, recipe.module, *state, can_draft)


def _steps(
    config: TrainConfig, recipe: Recipe, mesh: Mesh, checkpoints: Checkpoints
) -> Iterator[tuple[int, Stage, TrainState, dict[str, Any] | None]]:
    """Yields after each step that is left, with its metrics if it is logged or saved."""
    step = checkpoints.latest_step() or 0
    weights, frozen = initial_weights(recipe, mesh, config.seed)
    if step:
        log.info("Resuming after step %d of %d", step, config.total_steps)
        weights = checkpoints.read(step, "weights", weights)

    end = 0
    for number, (name, stage) in enumerate(config.stages.items()):
        begin, end = end, end + stage.steps
        if step >= end:
            continue
        state = start_stage(stage, weights)
        if step > begin:
            state = state._replace(optimizer=checkpoints.read(step, "optimizer", state.optimizer))
        train_step = make_step(recipe.module, recipe.objective, stage, config.seed, state)
        data = batches(recipe.rows, stage.batch_size, config.seed + number, step - begin)
        with contextlib.closing(data):
            timed_step, timed_at = step, time.perf_counter()
            while step < end:
                batch = jax.device_put(next(data), sharding.batch_sharding(mesh))
                state, metrics = train_step(state, frozen, batch, step)
                step, row = step + 1, None
                if _due(config, step, config.log_every) or _due(config, step, config.checkpoint_every):
                    row = {"step": step, "stage": name, **_finite(metrics, step)}
                    row["learning_rate"] = float(schedule(stage)(step - begin - 1))
                    now = time.perf_counter()
                    row["seconds_per_step"] = (now - timed_at) / (step - timed_step)
                    timed_step, timed_at = step, now
                yield step, stage, state, row
        weights = state.weights


def _due(config: TrainConfig, step: int, every: int) -> bool:
    return step % every == 0 or step == config.total_steps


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
