"""The requests that wait to be admitted, in one queue for each caller."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator

from tidar_jax.engine.request import Caller, Request


class WaitingQueue:
    def __init__(self) -> None:
        self._queues: dict[Caller, OrderedDict[Request, None]] = {}
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(self._queues.values())

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        self._queues.setdefault(request.caller, OrderedDict())[request] = None

    def put_back(self, request: Request) -> None:
        """Returns a preempted request to the front of its caller's queue."""
        queue = self._queues.setdefault(request.caller, OrderedDict())
        queue[request] = None
        queue.move_to_end(request, last=False)

    def discard(self, request: Request) -> None:
        if queue := self._queues.get(request.caller):
            queue.pop(request, None)
            if not queue:
                del self._queues[request.caller]

    def first_of_each_caller(self, is_eligible: Callable[[Request], bool]) -> list[Request]:
        firsts = (next(filter(is_eligible, queue), None) for queue in self._queues.values())
        return [request for request in firsts if request]
