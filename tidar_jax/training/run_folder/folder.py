"""A run folder: who may write it, and what it starts with. Only the first host writes it."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from tidar_jax import buckets, files, hosts
from tidar_jax.checkpoints import published
from tidar_jax.checkpoints import run as checkpoints
from tidar_jax.checkpoints.stored import RUN_CONFIG
from tidar_jax.data.cache import READING
from tidar_jax.errors import UsageError, validated
from tidar_jax.text.tokenizer import Tokenizer, read_tokenizer
from tidar_jax.training.config.loading import dump_config, read_config
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder import origin
from tidar_jax.training.run_folder.resuming import refuse_changes

CONFIG, METRICS, EVALUATION = RUN_CONFIG, "metrics.jsonl", "eval.json"
ANSWERS, STATES, UPLOAD = "answers.jsonl", "states", "upload"
STATES_IN_ONE_FILE = "states.npy"
"""Where a run of the first release has its states."""
OWN_FILES = (
    *(CONFIG, METRICS, EVALUATION, ANSWERS, STATES, STATES_IN_ONE_FILE, UPLOAD),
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
        """Until it has a checkpoint of its own, the run goes on from `trunk`, if any."""
        self.path, self.config = path, config
        self.checkpoints = checkpoints.folder_of(path, config.checkpoint_dir)
        self.trunk = None if checkpoints.steps(self.checkpoints) else trunk
        self._source_of_answers = trunk
        self._lock = filelock.FileLock(path / "run.lock", blocking=False)
        self._is_claimed = False

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Checks that the config may use the folder. A new one is not made before `start`."""
        try:
            with hosts.together():
                if self.is_in_bucket:
                    self._take_lock()
                    buckets.pull(self.path)
                if hosts.is_primary() and self.path.exists():
                    self._claim()
                elif hosts.is_primary():
                    self._check()
            with buckets.kept_up(self.path):
                yield
        finally:
            self._lock.release(force=True)
            self._is_claimed = False

    @property
    def is_in_bucket(self) -> bool:
        return buckets.is_url(buckets.shown(self.path))

    @property
    def answers_home(self) -> Path:
        trunk = self._source_of_answers
        return trunk.path if trunk and not (self.path / ANSWERS).exists() else self.path

    @property
    def resumes_from(self) -> epath.Path:
        return (self.trunk or self).checkpoints

    def saved_tokenizer(self) -> Tokenizer | None:
        trained = checkpoints.steps(self.resumes_from)
        return read_tokenizer((self.trunk or self).path) if trained else None

    def start(self, tokenizer: Tokenizer | None, of_source: published.Published) -> None:
        hosts.meet()
        if hosts.is_primary():
            self._claim()
            self.save_config(self.config)
            self.record_origin({"reading": READING})
            if of_source:
                published.save_in_run(self.path, of_source)
            if tokenizer:
                tokenizer.save(self.path)
            if self.trunk and (self.trunk.path / METRICS).exists():
                shutil.copyfile(self.trunk.path / METRICS, self.path / METRICS)
            buckets.push(self.path)  # a bucket that we cannot write to must show before long work
        hosts.meet()

    def record_origin(self, facts: dict[str, Any]) -> None:
        """A run that other code resumes keeps a list of what it ran on before."""
        known: dict[str, Any] = {"format_version": origin.FORMAT_VERSION, "id": uuid.uuid4().hex}
        known |= origin.read(self.path)
        if "code" in facts and known.get("code", facts["code"]) != facts["code"]:
            facts = facts | {"earlier_code": [*known.get("earlier_code", []), known["code"]]}
        files.write_json(self.path / origin.ORIGIN, known | facts)

    def save_config(self, config: TrainConfig) -> None:
        with files.replacing(self.path / CONFIG) as partial:
            partial.write_text(dump_config(config))

    def _claim(self) -> None:
        """The system drops the lock with the process, so a kill leaves none behind."""
        if self._is_claimed:
            return
        self._refuse_foreign_files()
        self._take_lock()
        self._check()
        self._is_claimed = True

    def _take_lock(self) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"another job is writing {buckets.shown(self.path)}") from None

    def _refuse_foreign_files(self) -> None:
        saved = self.path / CONFIG
        if not (saved.exists() and files.read_text(saved).startswith("format_version:")):
            for clash in (found for pattern in OWN_FILES for found in self.path.glob(pattern)):
                name = buckets.shown(self.path)
                raise UsageError(f"{name} is not a run folder, but has {clash.name}; use another")

    def _check(self) -> None:
        if newest := checkpoints.newest_description(self.checkpoints):
            step, description = newest
            saved = validated(TrainConfig, description["training"]["config"], "the checkpoint: ")
            refuse_changes(
                saved, self.config, step, self.config.checkpoint_dir or buckets.shown(self.path)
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
                    read_config(self.path / CONFIG), self.config, 0, buckets.shown(self.path)
                )
