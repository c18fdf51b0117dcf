"""Buffers unread responses in bounded memory, so that decoding never waits for a slow client."""

import asyncio
import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)
STALL_SECONDS = 60
"""A client that reads nothing for this long is disconnected."""
MAX_UNREAD_BYTES, GRACE_SECONDS = 128 << 20, 5
"""When all clients together have more than this unread, the one furthest behind is disconnected.
Each gets a grace period first, so that a single large response can still be read."""
PIECE_BYTES = 1 << 16


class Backlog:
    """The unsent part of one response."""

    def __init__(self) -> None:
        self.body, self.behind_since = bytearray(), time.monotonic()
        self._start: Message | None = None
        self._complete = self._closed = self._dropped = False
        self._changed = asyncio.Event()
        self._deadline = asyncio.timeout(None)

    def add(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
        elif not self._dropped:
            if not self.body:
                self.behind_since = time.monotonic()
            self.body += message.get("body", b"")
            self._complete = not message.get("more_body")
        self._changed.set()

    def close(self) -> None:
        """Nothing more will be added."""
        self._closed = True
        self._changed.set()

    def drop(self) -> None:
        """Frees what is unsent, and makes `send_all` give up at once."""
        self.body, self._dropped = bytearray(), True
        if not self._deadline.expired():
            self._deadline.reschedule(0)

    async def send_all(self, send: Send) -> None:
        """Raises `TimeoutError` if the client stalls or is dropped."""
        async with self._deadline:
            while not self._dropped:
                if message := self._next_message():
                    self._deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
                    await send(message)
                    if message.get("more_body") is False:
                        return
                elif self._closed:
                    return
                else:
                    self._deadline.reschedule(None)
                    self._changed.clear()
                    await self._changed.wait()
        raise TimeoutError

    def _next_message(self) -> Message | None:
        if start := self._start:
            self._start = None
            return start
        if not (self.body or self._complete):
            return None
        piece = bytes(self.body[:PIECE_BYTES])
        del self.body[:PIECE_BYTES]
        more = bool(self.body) or not self._complete
        return {"type": "http.response.body", "body": piece, "more_body": more}


class BacklogMiddleware:
    """Buffers responses so that `send` never blocks. Disconnecting a client cancels its work."""

    def __init__(self, app: ASGIApp) -> None:
        self.app, self._backlogs = app, set[Backlog]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        backlog = Backlog()

        async def add(message: Message) -> None:
            backlog.add(message)
            if len(backlog.body) > PIECE_BYTES:
                self._keep_within_limit()

        responding = asyncio.ensure_future(self.app(scope, receive, add))
        responding.add_done_callback(lambda _: backlog.close())
        self._backlogs.add(backlog)
        try:
            await backlog.send_all(send)
        except TimeoutError:
            log.warning("Disconnected a client that was not reading its response")
        else:
            await responding
        finally:
            self._backlogs.remove(backlog)
            backlog.body.clear()
            responding.cancel()

    def _keep_within_limit(self) -> None:
        excess = sum(len(backlog.body) for backlog in self._backlogs) - MAX_UNREAD_BYTES
        if excess <= 0:
            return
        for backlog in sorted(self._backlogs, key=lambda backlog: -len(backlog.body)):
            is_late = time.monotonic() - backlog.behind_since >= GRACE_SECONDS
            if excess > 0 and backlog.body and is_late:
                excess -= len(backlog.body)
                backlog.drop()
