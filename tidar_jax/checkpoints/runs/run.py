"""A run's Orbax checkpoints: the trained weights, the optimizer state and a description."""

import functools
import itertools
import json
import logging
import re
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from tidar_jax import buckets, files
from tidar_jax.checkpoints import published, sampling_defaults
from tidar_jax.checkpoints.drafters import drafter_file
from tidar_jax.checkpoints.stored import (
    RUN_CONFIG,
    RUN_VERSION,
    StoredDrafter,
    StoredModel,
    config_from_json,
    config_to_json,
)
from tidar_jax.drafters import descriptions
from tidar_jax.errors import UsageError, first_line
from tidar_jax.model import stacking
from tidar_jax.model.params import weight_shapes
from tidar_jax.model.transformer import Transformer
from tidar_jax.text.tokenizer import read_tokenizer

log = logging.getLogger(__name__)
CHECKPOINT_VERSION = 2
"""Version 2 describes a layer by its parts. Version 1, which is still read, has only attention
settings. The version differs because older releases would ignore the parts and run the wrong
model."""
ENVIRONMENT_ERRORS = re.compile(
    "RESOURCE_EXHAUSTED|MemoryError|PERMISSION_DENIED|PermissionError|UNAUTHENTICATED|"
    "UNAVAILABLE|DEADLINE_EXCEEDED"
)
"""XLA, TensorStore and Python errors that blame the machine or network, not the checkpoint."""
CHECKPOINT_ENTRY_PATTERN = re.compile(
    r"(weights|optimizer|description)(\.orbax.*)?|_CHECKPOINT_METADATA"
)
Items = dict[str, Any]
"""The trees of a checkpoint, by name: "weights" and "optimizer"."""


class Checkpoint(NamedTuple):
    step: int
    description: dict[str, Any]
    items: Items


class Writer:
    """Saves in the background and atomically. A save that fails leaves the earlier ones."""

    def __init__(
        self, folder: epath.Path, keep: int, keep_every: int | None, stage_ends: Sequence[int]
    ) -> None:
        """Keeps the newest `keep` checkpoints, multiples of `keep_every` and each stage's last."""
        policies = ocp.checkpoint_managers
        kept = [policies.LatestN(keep), policies.CustomSteps(stage_ends)]
        kept += [policies.EveryNSteps(keep_every)] if keep_every else []
        # Not cleanup_tmp_directories: in a bucket it deletes every folder but the checkpoints.
        options = ocp.CheckpointManagerOptions(
            preservation_policy=policies.AnyPreservationPolicy(kept)
        )
        self._manager = ocp.CheckpointManager(folder, options=options)
        self._writing = functools.partial(files.writing, f"a checkpoint in {folder}")

    def write(
        self,
        step: int,
        module: Transformer,
        items: Items,
        training: dict[str, Any],
        stacks: list[range],
    ) -> None:
        """Starts a save. Stacked layers are unstacked first, so each layer is stored separately."""
        finite, checksums = jax.device_get(_finite_and_checksums(items))
        if not finite:
            raise UsageError(f"the weights are not finite at step {step}, and were not saved")
        description = {
            "format_version": CHECKPOINT_VERSION,
            "backbone": config_to_json(module.config),
            "drafter": descriptions.describe(module.drafter),
            "checksums": {name: int(checksum) for name, checksum in checksums.items()},
            "training": training,
        }
        items = stacking.unstack(items, stacks, stacking.split_to_host)
        trees = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
        everything = ocp.args.Composite(description=ocp.args.JsonSave(description), **trees)
        with self._writing():
            self._manager.save(step, args=everything, force=True)

    def wait(self) -> None:
        with self._writing():
            self._manager.wait_until_finished()

    def check(self) -> None:
        """Raises any error from the last background save, if that save has finished."""
        if not self._manager.is_saving_in_progress():
            self.wait()

    def close(self) -> None:
        with self._writing():
            self._manager.close()


def folder_of(run_dir: Path, checkpoint_dir: str | None) -> epath.Path:
    return epath.Path(checkpoint_dir or buckets.remote_path(run_dir) / "checkpoints")


def saved_folder_of(run_dir: Path) -> epath.Path:
    """Returns the checkpoint folder according to the run's saved `config.yaml`."""
    config = files.read_yaml(run_dir / RUN_CONFIG)
    files.check_version(config.get("format_version", RUN_VERSION), RUN_VERSION, run_dir)
    return folder_of(run_dir, config.get("checkpoint_dir"))


def steps(folder: epath.Path) -> list[int]:
    """Returns the steps of the completely saved checkpoints, newest first."""
    try:
        saved = ocp.step.standard_name_format().find_all(folder) if folder.exists() else ()
        return sorted((checkpoint.step for checkpoint in saved), reverse=True)
    except Exception as error:  # each storage back end raises different errors
        raise UsageError(f"cannot list the checkpoints in {folder}: {first_line(error)}") from None


def newest_description(folder: epath.Path) -> tuple[int, dict[str, Any]] | None:
    for step in steps(folder):
        try:
            description = _description(folder, step)
        except (OSError, ValueError):
            continue  # `restore` reports the damage
        if description.get("format_version") != 1:
            files.check_version(description.get("format_version"), CHECKPOINT_VERSION, folder)
        return step, description
    return None


def times_of(folder: epath.Path, step: int) -> tuple[float, float]:
    """Returns when a checkpoint was saved and when its files were written, later for a copy."""
    written = float((folder / str(step) / "description" / "metadata").stat().mtime)
    saved = ocp.step.standard_name_format().find_step(folder, step).commit_timestamp_nsecs
    return saved / 1e9 if saved else written, written


def restore(
    folder: epath.Path,
    like: Items,
    failed: Callable[[bool], bool] = bool,
    only: int | None = None,
) -> Checkpoint | None:
    """Restores the newest intact checkpoint, or step `only`, with `like`'s types and shardings.

    With several hosts, `failed` takes this host's failure flag and returns whether any host failed.
    """
    for step in (candidates := steps(folder) if only is None else [only]):
        problem, is_environment_error = None, False
        try:
            description = _description(folder, step)
            items = {
                name: ocp.StandardCheckpointHandler().restore(
                    folder / str(step) / name, args=ocp.args.StandardRestore(tree)
                )
                for name, tree in like.items()
            }
        except Exception as error:  # Orbax raises a bare Exception for a file that it cannot read
            problem = first_line(error)
            is_environment_error = bool(
                ENVIRONMENT_ERRORS.search("".join(traceback.format_exception(error)))
            )
        if failed(is_environment_error):
            cause = problem or "see the other hosts' logs"
            raise UsageError(
                f"checkpoint {step} in {folder} may be intact, but did not load: {cause}"
            )
        if failed(problem is not None):
            problem = problem or "another host cannot read it"
        elif any(_checksum(items[name]) != description["checksums"][name] for name in items):
            problem = "its checksum does not match"
        else:
            return Checkpoint(step, description, items)
        log.warning("WARNING: checkpoint %d in %s is damaged: %s", step, folder, problem)
    if candidates:
        which = "every checkpoint" if only is None else f"checkpoint {only}"
        raise UsageError(f"{which} in {folder} is damaged")
    return None


def clear_after(folder: epath.Path, step: int) -> None:
    """Deletes unfinished saves and renames checkpoints after `step`, which are damaged, so that
    those steps can be saved again."""
    finished = set(map(str, steps(folder)))
    for path in list(folder.iterdir()) if folder.exists() else ():
        if path.name in finished:
            if int(path.name) > step:
                path.rename(folder / f"damaged-{path.name}-at-{int(time.time())}s")
        elif re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", path.name):
            if path.name.isdigit() and not _is_unfinished_save(path):
                raise UsageError(
                    f"{path} is not a checkpoint; give checkpoint_dir a folder of its own"
                )
            path.rmtree()


def _is_unfinished_save(path: epath.Path) -> bool:
    """Whether a folder is an unfinished save. In a bucket, Orbax assumes this of any numbered
    folder without a commit file, so the contents are checked."""
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else [path.name]
    return not names or any(map(CHECKPOINT_ENTRY_PATTERN.fullmatch, names))


def read_module(run_dir: Path) -> Transformer:
    folder = saved_folder_of(run_dir)
    if (newest := newest_description(folder)) is None:
        raise UsageError(f"the run in {run_dir} has no checkpoint yet")
    backbone = config_from_json(newest[1]["backbone"])
    return Transformer(backbone, descriptions.from_description(newest[1]["drafter"]))


def read(run_dir: Path, name: str | None = None) -> StoredModel:
    """Reads a joint run's checkpoint for this step or stage, or else the newest intact one."""
    module = read_module(run_dir)
    if not module.drafter.trains_backbone:
        raise UsageError(f"the run in {run_dir} has no drafter.safetensors; resume it")
    checkpoint = _weights_on_host(run_dir, nn.unbox(weight_shapes(module)), name)
    weights = checkpoint.items["weights"]
    drafter_config = descriptions.from_description(checkpoint.description["drafter"])
    drafter = (
        StoredDrafter(drafter_config, weights["drafter"]) if drafter_config.draft_len > 1 else None
    )
    tokenizer, source_configs = read_tokenizer(run_dir), published.from_run(run_dir)
    sampling = sampling_defaults.from_generation(source_configs.get(published.GENERATION, {}))
    return StoredModel(
        module.config, weights["backbone"], tokenizer, drafter, sampling, published=source_configs
    )


def read_drafter(run_dir: Path, name: str) -> drafter_file.DrafterFile:
    """Reads a drafter run's drafter from the checkpoint for this step or stage."""
    newest = drafter_file.read(run_dir)
    checkpoint = _weights_on_host(run_dir, {"drafter": newest.drafter.weights}, name)
    drafter = descriptions.from_description(checkpoint.description["drafter"])
    weights = checkpoint.items["weights"]["drafter"]
    return newest._replace(drafter=StoredDrafter(drafter, weights, newest.drafter.shortlist))


def _weights_on_host(run_dir: Path, shapes: Any, name: str | None) -> Checkpoint:
    folder = saved_folder_of(run_dir)
    step = None if name is None else _step_named(folder, name)
    on_host = jax.tree.map(lambda leaf: np.empty(leaf.shape, np.float32), shapes)
    checkpoint = restore(folder, {"weights": on_host}, only=step)
    assert checkpoint is not None
    return checkpoint


def _step_named(folder: epath.Path, name: str) -> int:
    saved, newest = steps(folder), newest_description(folder)
    stages = newest[1]["training"]["config"]["stages"] if newest else {}
    lengths = {stage: keys["steps"] for stage, keys in stages.items() if keys["steps"]}
    ends = zip(lengths, itertools.accumulate(lengths.values()), strict=True)
    named = {stage: end for stage, end in ends if end in saved}
    named |= {str(step): step for step in reversed(saved)}
    if name not in named:
        raise UsageError(f"{folder} has no checkpoint {name}; it has {', '.join(named) or 'none'}")
    return named[name]


def _description(folder: epath.Path, step: int) -> dict[str, Any]:
    return json.loads((folder / str(step) / "description" / "metadata").read_text())


@jax.jit
def _finite_and_checksums(items: Items) -> tuple[jax.Array, dict[str, jax.Array]]:
    finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(items)]).all()
    return finite, {name: _sum_of_bits(jnp, tree) for name, tree in items.items()}


def _checksum(tree: Any) -> int:
    if isinstance(jax.tree.leaves(tree)[0], np.ndarray):
        return int(_sum_of_bits(np, tree))
    return int(_finite_and_checksums({"tree": tree})[1]["tree"])


def _sum_of_bits(xp: Any, tree: Any) -> Any:
    """Computes a checksum, since Orbax has none. A wrapping sum does not depend on the order of its
    terms, so it is the same on any mesh."""
    sums = [leaf.view(np.uint32).sum(dtype=np.uint32) for leaf in jax.tree.leaves(tree)]
    return xp.stack(sums).sum(dtype=np.uint32)
