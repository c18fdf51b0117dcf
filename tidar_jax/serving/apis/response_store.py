"""Keeps finished responses in bounded memory, for their callers to read again or to continue.

Each turn of a conversation repeats the turns before it, so a caller's equal texts are kept once.
When the store is full, the least recently used response goes. But unless that one is stale, a
client that holds more than a fair share loses its own first.
"""

import json
import sys
import threading
import time
from collections import Counter, OrderedDict
from typing import NamedTuple

from tidar_jax.engine.request import Caller
from tidar_jax.serving.apis.fields import Json

TEXT_OVERHEAD, RESPONSE_OVERHEAD, CALLER_OVERHEAD = 150, 800, 1000
"""Bytes for the dictionaries and tuples that hold the texts."""
STALE_SECONDS = 3600
LARGEST_SHARE = 0.25
"""The part of the store that one response may take, so that it cannot evict all the others."""
FAIR_SHARE = 0.125
"""A client's responses can push out those of others only until they fill this part of the store."""


class _Entry(NamedTuple):
    """JSON texts, each of which other entries may share."""

    items: tuple[str, ...]
    """The whole input, with the turns of any earlier responses."""
    fields: tuple[str, ...]
    """Each key of the response, with its value."""

    @property
    def texts(self) -> tuple[str, ...]:
        return self.items + self.fields

    @property
    def overhead(self) -> int:
        return RESPONSE_OVERHEAD + sum(map(sys.getsizeof, self))


class _CallerResponses:
    def __init__(self, salt: str) -> None:
        self.entries: OrderedDict[str, _Entry] = OrderedDict()
        self.size = CALLER_OVERHEAD + sys.getsizeof(salt)
        self._texts: dict[str, str] = {}
        self._uses = Counter[str]()

    def add(self, response_id: str, entry: _Entry) -> None:
        self.entries[response_id] = _Entry(*(tuple(map(self._share, part)) for part in entry))
        self.size += entry.overhead

    def remove(self, response_id: str) -> None:
        entry = self.entries.pop(response_id)
        self.size -= entry.overhead
        for text in entry.texts:
            self._uses[text] -= 1
            if not self._uses[text]:
                del self._uses[text], self._texts[text]
                self.size -= _size(text)

    def _share(self, text: str) -> str:
        text = self._texts.setdefault(text, text)
        self.size += 0 if self._uses[text] else _size(text)
        self._uses[text] += 1
        return text


class ResponseStore:
    """Any thread may use it. To a caller, another's response is one that does not exist."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.size = max_bytes, 0
        self._clients: dict[str, dict[str, _CallerResponses]] = {}
        """By client and then by salt, so that a client gains no room by varying its salt."""
        self._client_sizes = Counter[str]()
        self._last_uses: OrderedDict[tuple[Caller, str], float] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, caller: Caller, response: Json, items: list[str]) -> bool:
        """`items` is its input, as JSON texts. Returns False if it is too large to keep."""
        entry = _Entry(tuple(items), tuple(map(json.dumps, response.items())))
        client, salt = caller
        alone = _CallerResponses(salt).size + entry.overhead + sum(map(_size, set(entry.texts)))
        if alone > LARGEST_SHARE * self.max_bytes:
            return False
        with self._lock:
            by_salt = self._clients.setdefault(client, {})
            before = by_salt[salt].size if salt in by_salt else 0
            responses = by_salt.setdefault(salt, _CallerResponses(salt))
            responses.add(response["id"], entry)
            self._count(client, responses.size - before)
            self._last_uses[caller, response["id"]] = time.monotonic()
            while self.size > self.max_bytes:
                self._evict()
        return True

    def response(self, caller: Caller, response_id: str) -> Json | None:
        entry = self._use(caller, response_id)
        return dict(map(json.loads, entry.fields)) if entry else None

    def conversation(self, caller: Caller, response_id: str) -> list[Json] | None:
        """All the items that led to a response, and then its own."""
        if not (entry := self._use(caller, response_id)):
            return None
        return [*map(json.loads, entry.items), *dict(map(json.loads, entry.fields))["output"]]

    def delete(self, caller: Caller, response_id: str) -> bool:
        with self._lock:
            if found := response_id in self._entries(caller):
                self._remove(caller, response_id)
        return found

    def _entries(self, caller: Caller) -> OrderedDict[str, _Entry]:
        responses = self._clients.get(caller[0], {}).get(caller[1])
        return responses.entries if responses else OrderedDict()

    def _use(self, caller: Caller, response_id: str) -> _Entry | None:
        with self._lock:
            if response_id in (entries := self._entries(caller)):
                entries.move_to_end(response_id)
                self._last_uses[caller, response_id] = time.monotonic()
                self._last_uses.move_to_end((caller, response_id))
            return entries.get(response_id)

    def _evict(self) -> None:
        """Never removes the newest response, which is the one that needs the room."""
        oldest, last_use = next(iter(self._last_uses.items()))
        if time.monotonic() - last_use < STALE_SECONDS and (callers := self._over_their_share()):
            newest = next(reversed(self._last_uses))
            theirs = (key for key in self._last_uses if key[0] in callers and key != newest)
            oldest = next(theirs, oldest)
        self._remove(*oldest)

    def _over_their_share(self) -> set[Caller]:
        """The largest client's callers, or only its largest if that alone exceeds a fair share."""
        [(client, size)], share = self._client_sizes.most_common(1), FAIR_SHARE * self.max_bytes
        if size <= share:
            return set()
        by_salt = self._clients[client]
        largest = max(by_salt, key=lambda salt: by_salt[salt].size)
        salts = [largest] if by_salt[largest].size > share else list(by_salt)
        return {(client, salt) for salt in salts}

    def _remove(self, caller: Caller, response_id: str) -> None:
        client, salt = caller
        responses = self._clients[client][salt]
        before = responses.size
        responses.remove(response_id)
        del self._last_uses[caller, response_id]
        self._count(client, (responses.size if responses.entries else 0) - before)
        if not responses.entries:
            del self._clients[client][salt]
        if not self._clients[client]:
            del self._clients[client], self._client_sizes[client]

    def _count(self, client: str, change: int) -> None:
        self._client_sizes[client] += change
        self.size += change


def _size(text: str) -> int:
    return TEXT_OVERHEAD + sys.getsizeof(text)
