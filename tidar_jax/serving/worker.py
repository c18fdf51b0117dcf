"""Runs the engine on one thread, for requests that come and go on others."""

import functools
import logging
import queue
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tidar_jax.engine.engine import Engine
from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request
from tidar_jax.errors import UsageError
from tidar_jax.serving.metrics import Metrics

log = logging.getLogger(__name__)
IDLE_SECONDS = 0.1


@dataclass
class Listener:
    deliver: Callable[[Chunk | Exception], None]
    """Called on the engine's thread. A reply that fails ends with an exception."""
    arrived: float = field(default_factory=time.monotonic)
    started: bool = False


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.metrics, self.ready = engine, Metrics(), False
        self.listeners: dict[Request, tuple[Hashable, Listener]] = {}
        self._requests: dict[Hashable, Request] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def submit(self, key: Hashable, request: Request, listener: Listener) -> None:
        """From any thread."""
        self._inbox.put(functools.partial(self._submit, key, request, listener))

    def cancel(self, key: Hashable) -> None:
        """From any thread."""
        self._inbox.put(functools.partial(self._cancel, key))

    def turn(self) -> None:
        """One step of the engine or, with nothing to do, a short wait."""
        metrics = self.metrics
        try:
            self._read_inbox()
            for request, chunk in self.engine.step():
                self._deliver(request, chunk)
        except Exception as error:  # no one request's: they all fail, and the server lives
            log.exception("The engine failed")
            for _, listener in self.listeners.values():
                metrics.replies.labels("error").inc()
                listener.deliver(error)
            self.listeners, self._requests = {}, {}
            self.engine.reset()
        scheduler = self.engine.scheduler
        metrics.rows.set(scheduler.rows_in_use)
        metrics.queued.set(len(scheduler.waiting) + sum(not r.prefilled for r in scheduler.running))
        metrics.pool.set(scheduler.memory.usage)
        for name in ("prefilled", "reused", "preempted"):
            getattr(metrics, name).inc(scheduler.counts.pop(name, 0))

    def _read_inbox(self) -> None:
        try:
            self._inbox.get(block=not self.engine.busy, timeout=IDLE_SECONDS)()
        except queue.Empty:
            return
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _submit(self, key: Hashable, request: Request, listener: Listener) -> None:
        try:
            self._requests[key] = self.engine.submit(request)
        except Exception as error:
            self._fail(listener, error)
        else:
            self.listeners[request] = (key, listener)

    def _cancel(self, key: Hashable) -> None:
        if request := self._requests.pop(key, None):
            self.metrics.replies.labels("cancelled").inc()
            del self.listeners[request]
            self.engine.abort(request)

    def _deliver(self, request: Request, chunk: Chunk) -> None:
        (key, listener), metrics = self.listeners[request], self.metrics
        if done := chunk.completion:
            del self.listeners[request], self._requests[key]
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
