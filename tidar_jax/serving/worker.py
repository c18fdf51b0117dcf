"""Runs an engine on one thread, for requests that come and go on others."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tidar_jax.engine.engine import Engine
from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request
from tidar_jax.errors import UsageError
from tidar_jax.serving.metrics import Metrics, Occupancy

log = logging.getLogger(__name__)
IDLE_SECONDS = 0.1


@dataclass
class Listener:
    deliver: Callable[[Chunk | Exception], None]
    """Called on the engine's thread. A reply that fails ends with an exception."""
    arrived: float = field(default_factory=time.monotonic)
    started: bool = False


class Worker:
    def __init__(self, engine: Engine, metrics: Metrics, replica: int) -> None:
        self.engine, self.metrics, self._replica = engine, metrics, replica
        self.listeners: dict[Request, Listener] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def submit(self, request: Request, listener: Listener) -> None:
        """From any thread."""
        self._inbox.put(functools.partial(self._submit, request, listener))

    def cancel(self, request: Request) -> None:
        """From any thread."""
        self._inbox.put(functools.partial(self._cancel, request))

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._turn()

    def _turn(self) -> None:
        """One step of the engine or, with nothing to do, a short wait."""
        metrics = self.metrics
        try:
            self._read_inbox()
            for request, chunk in self.engine.step():
                self._deliver(request, chunk)
        except Exception as error:  # no one request's: they all fail, and the server lives
            log.exception("The engine failed")
            for listener in self.listeners.values():
                metrics.replies.labels("error").inc()
                listener.deliver(error)
            self.listeners = {}
            self.engine.reset()
        scheduler = self.engine.scheduler
        queued = len(scheduler.waiting) + sum(not r.prefilled for r in scheduler.running)
        occupancy = Occupancy(scheduler.rows_in_use, queued, scheduler.memory.usage)
        metrics.occupancy[self._replica] = occupancy
        for name in ("prefilled", "reused", "preempted"):
            getattr(metrics, name).inc(scheduler.counts.pop(name, 0))

    def _read_inbox(self) -> None:
        try:
            self._inbox.get(block=not self.engine.busy, timeout=IDLE_SECONDS)()
        except queue.Empty:
            return
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _submit(self, request: Request, listener: Listener) -> None:
        try:
            self.engine.submit(request)
        except Exception as error:
            self._fail(listener, error)
        else:
            self.listeners[request] = listener

    def _cancel(self, request: Request) -> None:
        if self.listeners.pop(request, None):
            self.metrics.replies.labels("cancelled").inc()
            self.engine.abort(request)

    def _deliver(self, request: Request, chunk: Chunk) -> None:
        listener, metrics = self.listeners[request], self.metrics
        if done := chunk.completion:
            del self.listeners[request]
            if done.error:
                return self._fail(listener, done.error)
        waited = time.monotonic() - listener.arrived
        if not listener.started:
            listener.started = True
            metrics.first_token.observe(waited)
        if done:
            metrics.replies.labels(done.finish_reason).inc()
            metrics.generated.inc(len(done.token_ids))
            metrics.steps.inc(done.steps)
            metrics.reply_time.observe(waited)
        listener.deliver(chunk)

    def _fail(self, listener: Listener, error: Exception) -> None:
        if not isinstance(error, UsageError):
            log.error("A request failed in the engine", exc_info=error)
        self.metrics.replies.labels("error").inc()
        listener.deliver(error)
