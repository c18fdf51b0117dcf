"""The engine that `decode` and `stream` share for a model, so that one call's pages serve the next.

Callers may be several threads, or generators that take turns. Whoever has nothing to read takes a
step for all, and leaves each chunk in its caller's inbox.
"""

import dataclasses
import functools
import threading
import weakref
from collections import deque
from collections.abc import Generator, Sequence

from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request

PATIENCE_SECONDS = 0.005
Inbox = deque[tuple[int, Chunk] | BaseException]


class SharedEngine:
    def __init__(self, model: Model) -> None:
        self._model = dataclasses.replace(model)  # the original must be free to go, and we with it
        self._orders: deque[tuple[Inbox, Sequence[Request]]] = deque()
        """Requests to add for a caller or, with none, word that it has gone."""
        self._callers: dict[Request, tuple[Inbox, int]] = {}
        self._turn = threading.Lock()

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(self._model)

    def run(
        self, requests: Sequence[Request], interactive: bool = False
    ) -> Generator[tuple[int, Chunk], None, None]:
        """Each chunk with its request's index. Closing the iterator aborts those that are left."""
        inbox, left = Inbox(), len(requests)
        self._orders.append((inbox, requests))
        try:
            while left:
                if inbox:
                    if isinstance(event := inbox.popleft(), BaseException):
                        raise RuntimeError("another caller's step failed") from event
                    left -= bool(event[1].completion)
                    yield event
                elif self._turn.acquire(timeout=PATIENCE_SECONDS):
                    try:
                        self._step(inbox, interactive)
                    finally:
                        self._turn.release()
        finally:
            if left:
                self._orders.append((inbox, []))

    def _submit(self, inbox: Inbox, requests: Sequence[Request]) -> None:
        for index, request in enumerate(requests):
            self._callers[self.engine.submit(request)] = (inbox, index)
        for request in [
            request for request, (own, _) in self._callers.items() if own is inbox and not requests
        ]:
            self.engine.abort(request)
            del self._callers[request]

    def _step(self, own: Inbox, interactive: bool) -> None:
        try:
            while self._orders:
                self._submit(*self._orders[0])
                self._orders.popleft()
            self.engine.interactive = interactive
            for request, chunk in [] if own else self.engine.step():
                inbox, index = (
                    self._callers.pop(request) if chunk.completion else self._callers[request]
                )
                inbox.append((index, chunk))
        except (
            BaseException
        ) as error:  # Ctrl-C too: a step that was cut short leaves no whole state
            while self._orders:
                self._orders.popleft()[0].append(error)
            for inbox, _ in self._callers.values():
                inbox.append(error)
            self._callers = {}
            vars(self).pop("engine", None)
            raise


_SHARED: weakref.WeakKeyDictionary[Model, SharedEngine] = weakref.WeakKeyDictionary()


def shared_engine(model: Model) -> SharedEngine:
    return _SHARED.get(model) or _SHARED.setdefault(model, SharedEngine(model))
