"""Runs an engine on one thread, for requests that come and go on others."""

import functools
import gc
import logging
import math
import queue
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import jax

from tidar_jax import device
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading import runtime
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
        self._finishing: dict[Request, Engine] = {}
        """The unfinished requests of the engines that `engine` has replaced."""
        self._rebuild: tuple[Callable[[], Engine], Future] | None = None
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def submit(self, request: Request, listener: Listener) -> None:
        """From any thread."""
        self._inbox.put(functools.partial(self._submit, request, listener))

    def cancel(self, request: Request) -> None:
        """From any thread."""
        self._inbox.put(functools.partial(self._cancel, request))

    def can_run_second_engine(self) -> bool:
        """Whether another engine of this size may warm up on another thread, and then run too."""
        params = self.engine.model.params
        if params.mesh is not None:  # collectives that two threads launch can deadlock
            return False
        shapes = jax.tree.leaves(params.pool_shapes(self.engine.scheduler.memory.pages))
        pool_bytes = sum(math.prod(shape.shape) * shape.dtype.itemsize for shape in shapes)
        return device.current().is_host or pool_bytes <= runtime.cache_budget(params.local_devices)

    def switch_to(self, engine: Engine) -> Future:
        """Sends new requests to this engine, while the others finish. From any thread."""
        self._inbox.put(functools.partial(self._switch, engine, done := Future[None]()))
        return done

    def rebuild_when_idle(self, build: Callable[[], Engine]) -> Future:
        """Frees the pool, and then builds the next engine while requests wait. From any thread."""
        self._rebuild = (build, done := Future[None]())
        return done

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._turn()
        for engine in self._engines():
            engine.flush()

    def _turn(self) -> None:
        """One step of the engine or, with nothing to do, a short wait."""
        metrics = self.metrics
        try:
            self._read_inbox()
            for engine in self._engines():
                for request, chunk in engine.step():
                    self._deliver(request, chunk)
        except Exception as error:  # no one request's: they all fail, and the server lives
            log.exception("The engine failed")
            for listener in self.listeners.values():
                metrics.replies.labels("error").inc()
                listener.deliver(error)
            self.listeners, self._finishing = {}, {}
            self.engine.reset()
        schedulers = [engine.scheduler for engine in self._engines()]
        metrics.occupancy[self._replica] = Occupancy(
            sum(one.rows_in_use for one in schedulers),
            sum(len(one.waiting) + sum(not r.prefilled for r in one.running) for one in schedulers),
            max(one.memory.usage for one in schedulers),
        )
        for name in ("prefilled", "reused", "preempted"):
            getattr(metrics, name).inc(sum(one.counts.pop(name, 0) for one in schedulers))
        if self._rebuild and not self.listeners:
            rebuild, self._rebuild = self._rebuild, None
            self._replace_engine(*rebuild)

    def _engines(self) -> list[Engine]:
        return [*dict.fromkeys(self._finishing.values()), self.engine]

    def _read_inbox(self) -> None:
        try:
            self._inbox.get(block=not self.listeners, timeout=IDLE_SECONDS)()
        except queue.Empty:
            return
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _switch(self, engine: Engine, done: Future) -> None:
        old, self.engine = self.engine, engine
        self._finishing = dict.fromkeys(self.listeners, old) | self._finishing
        self._free_if_unused(old)
        done.set_result(None)

    def _replace_engine(self, build: Callable[[], Engine], done: Future) -> None:
        _free_pool(self.engine)
        try:
            self.engine = build()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the new pool
            gc.collect()
            self.engine.reset()
            done.set_exception(error)
        else:
            done.set_result(None)

    def _forget(self, request: Request) -> None:
        del self.listeners[request]
        if old := self._finishing.pop(request, None):
            self._free_if_unused(old)

    def _free_if_unused(self, old: Engine) -> None:
        if old not in self._finishing.values():
            _free_pool(old)

    def _submit(self, request: Request, listener: Listener) -> None:
        try:
            self.engine.submit(request)
        except Exception as error:
            self._fail(listener, error)
        else:
            self.listeners[request] = listener

    def _cancel(self, request: Request) -> None:
        if request in self.listeners:
            self.metrics.replies.labels("cancelled").inc()
            self._finishing.get(request, self.engine).abort(request)
            self._forget(request)

    def _deliver(self, request: Request, chunk: Chunk) -> None:
        listener, metrics = self.listeners[request], self.metrics
        if done := chunk.completion:
            self._forget(request)
            if done.error:
                return self._fail(listener, done.error)
        waited = time.monotonic() - listener.arrived
        if not listener.started:
            listener.started = True
            metrics.first_token.observe(waited)
        if done:
            metrics.count_reply(done)
            metrics.reply_time.observe(waited)
        listener.deliver(chunk)

    def _fail(self, listener: Listener, error: Exception) -> None:
        if not isinstance(error, UsageError):
            log.error("A request failed in the engine", exc_info=error)
        self.metrics.replies.labels("error").inc()
        listener.deliver(error)


def _free_pool(engine: Engine) -> None:
    """Frees its KV cache now, and not when the garbage collector next runs."""
    for array in jax.tree.leaves(engine.runner.state.pool):
        array.delete()
