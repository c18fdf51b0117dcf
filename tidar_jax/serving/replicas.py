"""A server's engines behind one interface. Each has its own devices, pool and thread."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any

from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request
from tidar_jax.serving.metrics import Metrics
from tidar_jax.serving.router import Router
from tidar_jax.serving.worker import IDLE_SECONDS, Listener, Worker


class Replicas:
    """The engines must have the same sizes, so that any of them can take any request.

    Call `submit`, `ended` and `cancel` from one thread.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.metrics, self.ready = Metrics(len(engines)), False
        self.workers = [Worker(engine, self.metrics, at) for at, engine in enumerate(engines)]
        pages = engines[0].scheduler.memory.pages
        self._router = Router(len(engines), engines[0].sizes.max_rows, pages)

    @property
    def model(self) -> Model:
        return self.workers[0].engine.model

    def check_fits(self, request: Request) -> None:
        """Refuses a request that a pool could never hold. From any thread."""
        self.workers[0].engine.max_reply_len(request)

    def submit(self, request: Request, listener: Listener) -> None:
        index = self._router.assign(request)
        self.metrics.replica_requests.labels(index).inc()
        self.workers[index].submit(request, listener)

    def ended(self, request: Request, last: Chunk | Exception) -> None:
        """Notes the last event that a request's listener got."""
        completion = None if isinstance(last, Exception) else last.completion
        self._router.release(request, completion.token_ids if completion else ())

    def cancel(self, request: Request) -> None:
        self.workers[self._router.replica_of(request)].cancel(request)
        self._router.release(request)

    def warm_up(self, **options: Any) -> Iterator[None]:
        """One engine after another, so that the later ones can use the compilation cache."""
        return itertools.chain(*(worker.engine.warm_up(**options) for worker in self.workers))

    def run(self, keep_running: Callable[[], bool]) -> None:
        """Steps each engine on its own thread. An error that one cannot recover from stops all."""
        stop = threading.Event()
        with futures.ThreadPoolExecutor(len(self.workers), "tidar-engine") as threads:
            try:
                loops = [threads.submit(worker.run, stop) for worker in self.workers]
                while keep_running():
                    for loop in futures.wait(loops, IDLE_SECONDS, futures.FIRST_COMPLETED).done:
                        loop.result()
            finally:
                stop.set()
