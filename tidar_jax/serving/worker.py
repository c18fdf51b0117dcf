"""Runs the engine on one thread, for requests that come and go on others."""

import functools
import logging
import queue
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tidar_jax.engine.model import Model
from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.requests import Request
from tidar_jax.engine.scheduler import Scheduler
from tidar_jax.serving.metrics import Metrics

log = logging.getLogger(__name__)
IDLE_SECONDS = 0.1


@dataclass
class Listener:
    deliver: Callable[[Chunk | Exception], None]
    """Called on the engine's thread."""
    arrived: float = field(default_factory=time.monotonic)
    started: bool = False


class Worker:
    def __init__(self, model: Model, max_rows: int) -> None:
        self.scheduler = Scheduler(model, live=True, max_rows=max_rows)
        self.metrics, self.ready = Metrics(), False
        self.listeners: dict[Hashable, Listener] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def submit(self, key: Hashable, request: Request, listener: Listener) -> None:
        """From any thread."""
        self._inbox.put(functools.partial(self._submit, key, request, listener))

    def cancel(self, key: Hashable) -> None:
        """From any thread."""
        self._inbox.put(functools.partial(self._cancel, key))

    def turn(self) -> None:
        """One turn of the scheduler or, with nothing to do, a short wait."""
        scheduler, metrics = self.scheduler, self.metrics
        try:
            self._read_inbox()
            for key, chunk in scheduler.advance():
                self._deliver(key, chunk)
        except Exception as error:  # such as no memory: these requests fail, and the server lives
            log.exception("The engine failed")
            scheduler.clear()
            for listener in self.listeners.values():
                metrics.replies.labels("error").inc()
                listener.deliver(error)
            self.listeners = {}
        metrics.rows.set(scheduler.rows_in_use)
        metrics.queued.set(scheduler.queued)
        metrics.prefilled.inc(scheduler.tokens.pop("prefilled", 0))
        metrics.reused.inc(scheduler.tokens.pop("reused", 0))

    def _read_inbox(self) -> None:
        try:
            self._inbox.get(block=not self.scheduler.busy, timeout=IDLE_SECONDS)()
        except queue.Empty:
            return
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _submit(self, key: Hashable, request: Request, listener: Listener) -> None:
        self.listeners[key] = listener
        self.scheduler.submit(key, request)

    def _cancel(self, key: Hashable) -> None:
        if self.listeners.pop(key, None):
            self.metrics.replies.labels("cancelled").inc()
            self.scheduler.cancel(key)

    def _deliver(self, key: Hashable, chunk: Chunk) -> None:
        listener, metrics = self.listeners[key], self.metrics
        waited = time.monotonic() - listener.arrived
        if not listener.started:
            listener.started = True
            metrics.first_token.observe(waited)
        if done := chunk.completion:
            del self.listeners[key]
            metrics.replies.labels(done.finish_reason).inc()
            metrics.generated.inc(len(done.token_ids))
            metrics.steps.inc(done.steps)
            metrics.reply_time.observe(waited)
        listener.deliver(chunk)
