"""`train` checks the inputs, prepares the data, restores or creates weights and runs the stages."""

import contextlib
import json
import logging
import signal
from pathlib import Path

import jax

from tidar_jax import hosts
from tidar_jax.checkpoints.runs import run as checkpoints
from tidar_jax.data import revisions
from tidar_jax.data.cache import READING
from tidar_jax.data.readers import local_files, warn_of_skipped_files
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.planning.costs import stored_weights
from tidar_jax.errors import UsageError
from tidar_jax.model import sharding
from tidar_jax.stopping import Stopped, caught_signals
from tidar_jax.training import placement
from tidar_jax.training.config.custom_losses import check_custom_losses
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.loop import Trainer
from tidar_jax.training.optimizer import TrainState, fresh_state, state_shapes
from tidar_jax.training.recipes import drafter, joint
from tidar_jax.training.recipes.recipe import Recipe, build_module, module_at
from tidar_jax.training.run_folder import migration, origin
from tidar_jax.training.run_folder.dashboards import require_extras
from tidar_jax.training.run_folder.folder import RunFolder
from tidar_jax.training.run_folder.records import Records
from tidar_jax.training.run_folder.resuming import Progress, data_changed, training_settings

log = logging.getLogger(__name__)
RECIPES = {"joint": joint.prepare, "drafter": drafter.prepare}
BYTES_PER_WEIGHT = 16
"""The float32 bytes of a weight, its gradient and Adam's two moments."""


def train(
    config: TrainConfig,
    run_dir: Path,
    trunk: RunFolder | None = None,
    prepare_only: bool = False,
    deadline: float | None = None,
) -> None:
    """Trains to the end of the last stage, from the newest checkpoint in `run_dir`, if any.

    `trunk` is a finished run of this config's first stages, to branch from. A `deadline` is a value
    of `time.monotonic`. The run's only stage is then shortened to end by it, and the saved config
    records the steps that were taken.
    """
    with hosts.together():
        check_inputs(config)
        run = RunFolder(run_dir, config, trunk)
    mesh = placement.mesh_for(config)
    runtime.keep_compilations()
    with contextlib.ExitStack() as stack:
        stack.enter_context(run.claimed())
        with hosts.together():
            stack.enter_context(revisions.pinned(migration.revisions_of(run)))
        with hosts.together():
            recipe = RECIPES[config.recipe](config, run)
        digests = {part.name: part.digest for parts in recipe.data.values() for part in parts}
        if not hosts.same_on_all(
            json.dumps([training_settings(config, config.total_steps), digests])
        ):
            raise UsageError("the hosts have different configs or data")
        drafter = module_at(config, recipe.module, config.total_steps).drafter
        provenance = origin.describe(config.model.pretrained, recipe.fingerprint, drafter, digests)
        data_versions = {"reading": READING, "revisions": revisions.in_use()}
        if prepare_only:
            if hosts.is_primary() and not checkpoints.steps(run.checkpoints):
                run.record_origin(provenance | data_versions)
            return

        kind, sizes = (
            jax.devices()[0].device_kind,
            " x ".join(f"{a} {n}" for a, n in mesh.shape.items()),
        )
        log.info(
            "Training on %d of %s (%s); processes: %d",
            mesh.size,
            kind,
            sizes,
            jax.process_count(),
        )
        stack.enter_context(sharding.on_mesh(mesh, recipe.module))
        trained, frozen = placement.shapes_on(mesh, recipe.module)
        like = state_shapes(trained, mesh, config.optimizer)
        state, progress = _starting_point(recipe, run, like)
        if hosts.is_primary():  # only now, since a resume on other data is refused
            run.record_origin(provenance | data_versions)
        if config.reads_states and not recipe.held_out:
            frozen = placement.drop_layers_before_entry(frozen, recipe.module)
        frozen = placement.create(frozen, recipe.given, recipe.module, config.seed)
        recipe.given.clear()  # the host's copy of the weights
        state, frozen, stacks = placement.stacked(state, frozen, recipe.module)

        signals = stack.enter_context(caught_signals())
        stage_ends = [phase.end for phase in config.timeline()]
        keep = (config.keep_checkpoints, config.keep_every, stage_ends)
        writer = checkpoints.Writer(run.checkpoints, *keep)
        stack.callback(writer.close)
        records = Records(run_dir, progress.step, config, provenance)
        stack.callback(records.close)
        trainer = Trainer(
            config,
            recipe,
            mesh,
            state,
            frozen,
            stacks,
            progress,
            writer,
            records,
            run.upload,
            signals,
            deadline,
        )
        del state
        for phase in config.timeline():
            if progress.step < phase.end:
                trainer.run_stage(phase)
                if trainer.config != config:
                    run.save_config(trainer.config)
            if phase.end == config.total_steps:
                writer.wait()  # a signal during the last save must end a sweep too
            if hosts.on_any(bool(signals)):
                writer.wait()
                log.info("Saved step %d and stopped; the same command resumes", progress.step)
                raise Stopped(signals[0] if signals else signal.SIGTERM)


def check_inputs(config: TrainConfig) -> None:
    """Reports the mistakes that can be found at once, before any long work begins."""
    placement.mesh_for(config)
    require_extras(config)
    check_custom_losses(config)
    if not config.model.pretrained:
        backbone = build_module(config, config.model.new_backbone()).config
        needed = BYTES_PER_WEIGHT * stored_weights(backbone)
        runtime.check_fits(needed, "training this model", "make it smaller")
    check_data(config)


def check_data(config: TrainConfig) -> None:
    read = [*(config.data.valid or ()), *migration.training_sources(config)]
    for name in dict.fromkeys(source.source for source in read if source.is_local):
        local_files(name)
        warn_of_skipped_files(name)


def _starting_point(
    recipe: Recipe, run: RunFolder, like: TrainState
) -> tuple[TrainState, Progress]:
    config, folder = run.config, run.resumes_from
    if not hosts.same_on_all(str(checkpoints.steps(folder))):
        raise UsageError(f"the hosts do not share {folder}; set checkpoint_dir to a place they do")
    saved = checkpoints.restore(folder, like._asdict(), hosts.on_any)
    progress = (
        Progress(**saved.description["training"]["progress"])
        if saved
        else Progress(reading=READING)
    )
    _check_rows(recipe, run, progress)
    with hosts.together():
        if hosts.is_primary():
            checkpoints.clear_after(run.checkpoints, progress.step)
    if saved is None:
        weights = placement.create(like.weights, recipe.given, recipe.module, config.seed)
        return fresh_state(weights, like), progress

    log.info("Resuming after step %d of %d", progress.step, config.total_steps)
    state = TrainState(**saved.items)
    drafter = module_at(config, recipe.module, progress.step).drafter
    recipe.on_checkpoint(progress.with_acceptance(drafter), state.weights)
    return state, progress


def _check_rows(recipe: Recipe, run: RunFolder, progress: Progress) -> None:
    """Raises if the data has changed since the checkpoint. Records the readers' current version."""
    parts = {part.name: part for parts in recipe.data.values() for part in parts}
    changed = [p for p in parts.values() if progress.data.get(p.name, p.digest) != p.digest]
    with hosts.together():
        for part in changed if hosts.is_primary() else ():
            if progress.reading >= READING:
                before = progress.data[part.name]
                raise UsageError(data_changed(progress.step, part.name, before, part.digest))
            migration.check_rows(run, progress, part.name, part.digest, part.sources)
    progress.data |= {part.name: part.digest for part in changed}
    progress.reading, progress.revisions = READING, revisions.in_use()
