"""The engines that decode a batch file, behind the interface of one."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tidar_jax.engine.engine import Engine
from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request
from tidar_jax.serving.router import Router


class BatchReplicas:
    """They take each step together, so between steps the caller's thread may touch any of them."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        for engine in engines:
            engine.interactive = False
        first = engines[0]
        self._router = Router(len(engines), first.sizes.max_rows, first.scheduler.memory.pages)
        self._threads = ThreadPoolExecutor(len(engines), "tidar-engine")
        self._unfinished: dict[Request, Engine] = {}

    def submit(self, request: Request) -> Request:
        engine = self.engines[self._router.assign(request)]
        try:
            self._unfinished[engine.submit(request)] = engine
        except Exception:
            self._router.release(request)
            raise
        return request

    def abort(self, request: Request) -> None:
        """The request may have finished already."""
        if engine := self._unfinished.pop(request, None):
            engine.abort(request)
            self._router.release(request)

    def step(self) -> list[tuple[Request, Chunk]]:
        busy = [engine for engine in self.engines if engine.busy]
        others = [self._threads.submit(engine.step) for engine in busy[1:]]
        chunks = busy[0].step() if busy else []
        for step in others:
            chunks += step.result()
        for request, chunk in chunks:
            if chunk.completion:
                del self._unfinished[request]
                self._router.release(request, chunk.completion.token_ids)
        return chunks
