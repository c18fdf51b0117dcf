"""Locks, checks and initialises a run folder. Only the first host writes to it."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from etils import epath

from tidar_jax import buckets, files, hosts
from tidar_jax.checkpoints import published
from tidar_jax.checkpoints.runs import run as checkpoints
from tidar_jax.checkpoints.stored import RUN_CONFIG
from tidar_jax.data import revisions
from tidar_jax.data.cache import READING
from tidar_jax.errors import UsageError, validated
from tidar_jax.text.tokenizer import Tokenizer, read_tokenizer
from tidar_jax.training.config import old_defaults
from tidar_jax.training.config.loading import dump_config, read_config
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder import origin
from tidar_jax.training.run_folder.lock import Lock
from tidar_jax.training.run_folder.resuming import Progress, refuse_changes

CONFIG, METRICS, EVALUATION = RUN_CONFIG, "metrics.jsonl", "eval.json"
ANSWERS, STATES, UPLOAD = "answers.jsonl", "states", "upload"
OUTDATED_ANSWERS = "answers.outdated.jsonl"
STARTED_RUN_FILES = ("tokenizer.json", ANSWERS, METRICS)
"""A run that has one of these files has started. Each is written after `origin.json`."""
RUN_FILES = (
    *(CONFIG, METRICS, EVALUATION, ANSWERS, STATES, UPLOAD),
    *(origin.ORIGIN, published.IN_RUN),
    *("config.json", "tokenizer*.json", "checkpoints", "drafter.safetensors"),
)


class RunFolder:
    def __init__(
        self,
        path: Path,
        config: TrainConfig,
        trunk: "RunFolder | None" = None,
    ) -> None:
        """Until the run has saved a checkpoint, it resumes from `trunk`, if one is given."""
        self.path, self.config = path, config
        self.checkpoints = checkpoints.folder_of(path, config.checkpoint_dir)
        self.trunk = None if checkpoints.steps(self.checkpoints) else trunk
        self._source_of_answers = trunk
        self._lock = Lock(path / "run.lock", in_bucket_too=hosts.is_primary())
        self._locks, self._is_claimed = [self._lock], False

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Checks that the config may use the folder. Only `start` creates a new folder."""
        try:
            if self.is_in_bucket:
                self._bring_copy_up_to_date()
            with hosts.together():
                if hosts.is_primary() and self.path.exists():
                    self._claim()
                elif hosts.is_primary():
                    self._check()
            with buckets.kept_in_sync(self.path, self._confirm_locks):
                yield
        finally:
            while self._locks[1:]:
                self._locks.pop().release()
            is_ahead = bool(self._lock.holder) and buckets.has_unpushed(self.path)
            self._lock.release(keep_name=is_ahead)
            self._is_claimed = False

    def upload(self) -> None:
        """Brings a bucket up to date, and makes sure that no other job has taken the run over."""
        if hosts.is_primary():
            self._confirm_locks()
            buckets.push_or_warn(self.path)

    @property
    def is_in_bucket(self) -> bool:
        return buckets.is_url(buckets.display_path(self.path))

    @property
    def answers_home(self) -> Path:
        trunk = self._source_of_answers
        return trunk.path if trunk and not (self.path / ANSWERS).exists() else self.path

    @property
    def resumes_from(self) -> epath.Path:
        return (self.trunk or self).checkpoints

    def saved_progress(self) -> Progress | None:
        newest = checkpoints.newest_description(self.resumes_from)
        return Progress(**newest[1]["training"]["progress"]) if newest else None

    def saved_tokenizer(self) -> Tokenizer | None:
        trained = checkpoints.steps(self.resumes_from)
        return read_tokenizer((self.trunk or self).path) if trained else None

    def start(self, tokenizer: Tokenizer | None, source_files: published.Published) -> None:
        hosts.barrier()
        if hosts.is_primary():
            self._claim()
            is_new = not any((self.path / name).exists() for name in STARTED_RUN_FILES)
            self.save_config(self.config)
            versions = {"reading": READING, "config_defaults": old_defaults.VERSION}
            self.record_origin((versions if is_new else {}) | {"revisions": revisions.in_use()})
            if source_files:
                published.save_in_run(self.path, source_files)
            if tokenizer:
                tokenizer.save(self.path)
            if self.trunk and (self.trunk.path / METRICS).exists():
                shutil.copyfile(self.trunk.path / METRICS, self.path / METRICS)
            buckets.push(self.path)  # so that an unwritable bucket fails before any long work
        hosts.barrier()

    def record_origin(self, facts: dict[str, Any]) -> None:
        """Updates `origin.json`. If the code has changed, the earlier versions stay in a list."""
        known: dict[str, Any] = {"format_version": origin.FORMAT_VERSION, "id": uuid.uuid4().hex}
        known |= origin.read(self.path)
        if "code" in facts and known.get("code", facts["code"]) != facts["code"]:
            facts = facts | {"earlier_code": [*known.get("earlier_code", []), known["code"]]}
        files.write_json(self.path / origin.ORIGIN, known | facts)

    def save_config(self, config: TrainConfig) -> None:
        with files.replacing(self.path / CONFIG) as partial:
            partial.write_text(dump_config(config))

    def _claim(self) -> None:
        """Locks the folder, and checks that the config may use it."""
        if self._is_claimed:
            return
        self._refuse_foreign_files()
        self._lock.acquire()
        self._check()
        if checkpoint_dir := self.config.checkpoint_dir:  # two runs may set the same one
            self._locks.append(
                Lock(buckets.working_copy(checkpoint_dir, "locks") / "checkpoints.lock")
            )
            self._locks[-1].acquire()
        self._is_claimed = True

    def _confirm_locks(self) -> None:
        for lock in self._locks:
            lock.confirm()

    def _bring_copy_up_to_date(self) -> None:
        """Syncs the local working copy with the bucket.

        If the last job to write the bucket used this copy, it may have died before uploading some
        files, so the copy is pushed first. Otherwise the bucket is newer.
        """
        in_use_by = self.path / "in-use-by.lock"
        with hosts.together():
            self._lock.acquire()
            if in_use_by.exists() and in_use_by.read_text() == self._lock.holder:
                buckets.push(self.path)
        with hosts.together():
            buckets.pull(self.path)
            if self._lock.holder:
                in_use_by.write_text(self._lock.holder)

    def _refuse_foreign_files(self) -> None:
        saved = self.path / CONFIG
        if not (saved.exists() and files.read_text(saved).startswith("format_version:")):
            for clash in (found for pattern in RUN_FILES for found in self.path.glob(pattern)):
                name = buckets.display_path(self.path)
                raise UsageError(f"{name} is not a run folder, but has {clash.name}; use another")

    def _check(self) -> None:
        if newest := checkpoints.newest_description(self.checkpoints):
            step, description = newest
            saved = validated(TrainConfig, description["training"]["config"], "the checkpoint: ")
            refuse_changes(
                saved,
                self.config,
                step,
                self.config.checkpoint_dir or buckets.display_path(self.path),
            )
        elif (self.path / CONFIG).exists():
            if checkpoints.steps(before := checkpoints.saved_folder_of(self.path)):
                raise UsageError(
                    f"every checkpoint in {before} is damaged"
                    if before == self.checkpoints
                    else f"this run's checkpoints are in {before}, not in {self.checkpoints}"
                )
            if files.read_log(self.path / ANSWERS):
                refuse_changes(
                    read_config(self.path / CONFIG), self.config, 0, buckets.display_path(self.path)
                )


def working_folder(config: str | Path, run_dir: str | Path | None) -> Path:
    """The folder of a run or a sweep: by default the config's name under `runs/`."""
    path = Path(config).expanduser()
    is_named = not (path.is_file() or buckets.is_url(path))
    folder = (
        Path(run_dir).expanduser() if run_dir else Path("runs", config if is_named else path.stem)
    )
    if buckets.is_url(folder) and any(map(Path.exists, (folder / CONFIG, folder / "sweep.json"))):
        raise UsageError(
            f"an earlier release wrote this run to the local folder {folder.resolve()}; "
            "move that into the bucket, or give its path as --run-dir"
        )
    return buckets.working_copy(folder, f"process-{jax.process_index()}")


def has_old_defaults(run_dir: Path) -> bool:
    """Whether the run started under earlier defaults. A run in a bucket needs no local copy."""
    with buckets.storage_errors(run_dir):
        if not any((buckets.remote_path(run_dir) / name).exists() for name in STARTED_RUN_FILES):
            return False
    provenance = files.read_json(buckets.latest(run_dir / origin.ORIGIN), optional=True)
    return "config_defaults" not in provenance
