"""The replies of one HTTP request: reserving their queue places, preparing them, and passing their
chunks from the engines' threads to the event loop."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request
from tidar_jax.errors import UsageError
from tidar_jax.serving.replicas import Replicas
from tidar_jax.serving.worker import Listener

PREPARING_THREADS = 32
QUIET_SECONDS = 1


class Queue:
    """Counts each reply from its arrival until the engine ends it, whether or not it is read."""

    def __init__(self, size: int) -> None:
        self.size, self.taken = size, 0
        # Separate pools, so that requests that compile a grammar never delay plain requests.
        self.plain_threads = ThreadPoolExecutor(PREPARING_THREADS, "prepare")
        self.grammar_threads = ThreadPoolExecutor(PREPARING_THREADS, "prepare-grammar")

    def take(self, places: int) -> None:
        if places > self.size:
            raise UsageError(f"n: {places} replies are more than the {self.size} allowed")
        if self.taken + places > self.size:
            full = f"the queue is full, at {self.size} replies"
            raise HTTPException(429, full, {"Retry-After": "1"})
        self.taken += places


class Exchange:
    """Reserves a queue place for each reply, and cancels the rest if the client disconnects."""

    def __init__(self, replicas: Replicas, queue: Queue, size: int, receive: Receive) -> None:
        queue.take(size)
        self._replicas, self._queue, self._size = replicas, queue, size
        self._unfinished = set(range(size))
        self._submitted: dict[int, Request] = {}
        self._client_left = False
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()
        # This is a separate task, since a response that never starts would never clean up.
        self._watcher = asyncio.create_task(self._watch(receive))

    async def start(self, unprepared: Iterator[Request], *, has_grammar: bool) -> list[Request]:
        """Prepares the requests on another thread, and submits them."""
        threads = self._queue.grammar_threads if has_grammar else self._queue.plain_threads
        try:
            requests = await self._loop.run_in_executor(threads, self._prepare, unprepared)
            if self._client_left:
                raise ClientDisconnect
        except BaseException:
            self._close()
            raise
        for index, request in enumerate(requests):
            self._replicas.submit(request, Listener(functools.partial(self._post, index)))
            self._submitted[index] = request
        return requests

    async def arrivals(self) -> AsyncIterator[tuple[int, Chunk | Exception] | None]:
        """Yields each chunk or failure with its request's index, and None when neither has come
        for a second. A failure ends the other replies too. Raises if the client disconnects."""
        left = self._size
        try:
            while left:
                try:
                    async with asyncio.timeout(QUIET_SECONDS):
                        index, event = await self._events.get()
                except TimeoutError:
                    yield None
                    continue
                if isinstance(event, ClientDisconnect):
                    raise event
                left = 0 if isinstance(event, Exception) else left - bool(event.completion)
                if not left:
                    self._close()
                yield index, event
        finally:
            self._close()

    def _prepare(self, unprepared: Iterator[Request]) -> list[Request]:
        requests = []
        while not self._client_left and (request := next(unprepared, None)):
            self._replicas.check_fits(request)
            requests.append(request)
        return requests

    def _post(self, index: int, event: Chunk | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._receive, index, event)

    def _receive(self, index: int, event: Chunk | Exception) -> None:
        if index in self._unfinished:
            self._events.put_nowait((index, event))
            if isinstance(event, Exception) or event.completion:
                self._unfinished.remove(index)
                self._queue.taken -= 1
                self._replicas.ended(self._submitted[index], event)

    async def _watch(self, receive: Receive) -> None:
        """ASGI reports a disconnect when the client hangs up, and once the response is sent."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        if self._submitted:  # a request that is being prepared keeps its places until that ends
            self._events.put_nowait((0, ClientDisconnect()))
            self._close()

    def _close(self) -> None:
        self._watcher.cancel()
        for index in self._unfinished & self._submitted.keys():
            self._replicas.cancel(self._submitted[index])
        self._queue.taken -= len(self._unfinished)
        self._unfinished.clear()
