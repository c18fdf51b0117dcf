"""One HTTP request's replies, on their way from the engine's thread to the event loop."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.requests import Request
from tidar_jax.serving.worker import Listener, Worker


class Exchange:
    """Submits the requests, and cancels what is left of them when the client goes."""

    def __init__(
        self,
        worker: Worker,
        requests: list[Request],
        receive: Receive,
        open_exchanges: set["Exchange"],
    ) -> None:
        self.worker, self.size, self.open_exchanges = worker, len(requests), open_exchanges
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()
        open_exchanges.add(self)
        for index, request in enumerate(requests):
            worker.submit((self, index), request, Listener(functools.partial(self._post, index)))
        # A task of its own, since a response that is never started would never clean up.
        self._watcher = asyncio.create_task(self._watch(receive))

    async def chunks(self) -> AsyncIterator[tuple[int, Chunk]]:
        """Each with its request's index. Raises if the engine fails or the client hangs up."""
        left = self.size
        while left:
            index, event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            left -= bool(event.completion)
            yield index, event

    def _post(self, index: int, event: Chunk | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    async def _watch(self, receive: Receive) -> None:
        """ASGI reports a disconnect when the client hangs up, and once the response is sent."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self.open_exchanges.remove(self)
        self._events.put_nowait((0, ClientDisconnect()))
        for index in range(self.size):
            self.worker.cancel((self, index))
