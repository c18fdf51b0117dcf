"""Gives a running server each drafter that `tidar teach` stores for its model."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

from tidar_jax.checkpoints.drafters import taught
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading.model import Model, Origin
from tidar_jax.engine.loading.new_drafter import with_drafter
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import check_options
from tidar_jax.errors import first_line
from tidar_jax.serving.replicas import Replicas
from tidar_jax.serving.worker import IDLE_SECONDS, Worker

log = logging.getLogger(__name__)
POLL_SECONDS = 2.0


class _ServerStoppedError(Exception):
    pass


@contextlib.contextmanager
def watching(
    replicas: Replicas, options: dict[str, Any], stopping: Callable[[], bool]
) -> Iterator[None]:
    """Watches on another thread while the block runs. `options` are the server's defaults, and
    `stopping` says whether it is waiting for its last replies."""
    if not (origin := replicas.model.origin):
        yield
        return
    updates = _Updates(replicas, origin, options, stopping)
    thread = threading.Thread(target=updates.watch, name="tidar-drafter")
    thread.start()
    try:
        yield
    finally:
        updates.stop.set()
        thread.join()


class _Updates:
    def __init__(
        self,
        replicas: Replicas,
        origin: Origin,
        options: dict[str, Any],
        stopping: Callable[[], bool],
    ) -> None:
        self._replicas, self._origin, self._options = replicas, origin, options
        self.stop, self._stopping = threading.Event(), stopping

    def watch(self) -> None:
        seen = self._origin.taught_files
        while not self.stop.wait(POLL_SECONDS):
            try:
                now = taught.file_versions(self._origin.taught_folder)
                changed, seen = {path for path in now if now[path] != seen.get(path)}, now
                if changed:
                    self._take_up(changed)
            except _ServerStoppedError:
                return
            except Exception as error:  # nothing about a new drafter may stop the server
                log.warning("A newly stored drafter is not used: %s", first_line(error))
                self._replicas.metrics.drafter_updates.labels("refused").inc()

    def _take_up(self, changed: set[Path]) -> None:
        stored = self._origin.reread()
        if (path := taught.preferred_file(stored)) not in changed:
            return  # it was taught for another copy of the model
        assert path
        stored = taught.with_drafter_at(stored, path)
        log.info("Loading the new drafter %s", path)
        for worker in self._replicas.workers:
            self._update(worker, stored)
        log.info("New requests draft with %s", path)
        self._replicas.metrics.drafter_updates.labels("used").inc()

    def _update(self, worker: Worker, stored: StoredModel) -> None:
        model = with_drafter(worker.engine.model, stored)
        check_options(model, DecodeOptions(**self._options))
        build = functools.partial(self._warm_engine, worker.engine, model)
        if worker.can_run_second_engine():
            done = worker.switch_to(build())
        else:
            log.info("The engine takes up the drafter when it next has no request")
            done = worker.rebuild_when_idle(build)
        while not futures.wait([done], IDLE_SECONDS).done:
            self._check_running()
        done.result()

    def _warm_engine(self, old: Engine, model: Model) -> Engine:
        self._check_running()
        engine = old.with_model(model)
        for _ in engine.warm_up(**self._options):
            self._check_running()
        return engine

    def _check_running(self) -> None:
        if self.stop.is_set() or self._stopping():
            raise _ServerStoppedError
