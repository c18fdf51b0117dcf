"""The engine that `decode` and `stream` share for a model, so that calls reuse cached prefixes.

Its users may be several threads, or several generators on one thread. Whichever of them has no
chunk to read takes the next step for all, and puts each chunk in the inbox of its user.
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

LOCK_WAIT_SECONDS = 0.005
"""While another thread takes a step, a user checks its inbox this often."""
Inbox = deque[tuple[int, Chunk] | BaseException]


class SharedEngine:
    def __init__(self, model: Model) -> None:
        self._model = dataclasses.replace(model)  # a copy, so that `_SHARED` can drop the original
        self._submissions: deque[tuple[Inbox, Sequence[Request]]] = deque()
        """The requests to submit for each user. An empty list means that the user has gone."""
        self._destinations: dict[Request, tuple[Inbox, int]] = {}
        self._step_lock = threading.Lock()

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(self._model)

    def run(
        self, requests: Sequence[Request], interactive: bool = False
    ) -> Generator[tuple[int, Chunk], None, None]:
        """Yields each chunk with its request's index. Closing it aborts the unfinished requests."""
        inbox, left = Inbox(), len(requests)
        self._submissions.append((inbox, requests))
        try:
            while left:
                if inbox:
                    if isinstance(event := inbox.popleft(), BaseException):
                        raise RuntimeError("another caller's step failed") from event
                    left -= bool(event[1].completion)
                    yield event
                elif self._step_lock.acquire(timeout=LOCK_WAIT_SECONDS):
                    try:
                        self._step(inbox, interactive)
                    finally:
                        self._step_lock.release()
        finally:
            if left:
                self._submissions.append((inbox, []))

    def _submit(self, inbox: Inbox, requests: Sequence[Request]) -> None:
        for index, request in enumerate(requests):
            self._destinations[self.engine.submit(request)] = (inbox, index)
        if not requests:
            for request in [r for r, (other, _) in self._destinations.items() if other is inbox]:
                self.engine.abort(request)
                del self._destinations[request]

    def _step(self, local_inbox: Inbox, interactive: bool) -> None:
        try:
            while self._submissions:
                self._submit(*self._submissions[0])
                self._submissions.popleft()
            self.engine.interactive = interactive
            for request, chunk in [] if local_inbox else self.engine.step():
                inbox, index = (
                    self._destinations.pop(request)
                    if chunk.completion
                    else self._destinations[request]
                )
                inbox.append((index, chunk))
        except BaseException as error:  # after Ctrl-C too, the engine's state is inconsistent
            while self._submissions:
                self._submissions.popleft()[0].append(error)
            for inbox, _ in self._destinations.values():
                inbox.append(error)
            self._destinations = {}
            vars(self).pop("engine", None)
            raise


_SHARED: weakref.WeakKeyDictionary[Model, SharedEngine] = weakref.WeakKeyDictionary()


def shared_engine(model: Model) -> SharedEngine:
    return _SHARED.get(model) or _SHARED.setdefault(model, SharedEngine(model))
