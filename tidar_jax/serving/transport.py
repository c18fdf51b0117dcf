"""Reads a request's JSON, and writes a response as JSON or as server-sent events."""

import json
import logging
import time
from collections.abc import AsyncIterator, Iterable, Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from tidar_jax.serving.apis.answer import Answer, Event
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.refusals import refusal_for

log = logging.getLogger(__name__)
KEEP_ALIVE, KEEP_ALIVE_SECONDS = ": waiting\n\n", 15


class ReplyFailedError(Exception):
    """The engine ended a reply with an error. It has logged any that is not the request's fault."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


async def read_body(request: Request, limit: int) -> bytes:
    """Starlette's own limit would not reply in the API's JSON."""
    too_large = HTTPException(413, f"the request is over the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return bytes(body)


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """In ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(content), status, headers, "application/json")


def event_stream(
    answer: Answer, batches: AsyncIterator[Iterable[Event]], headers: Mapping[str, str]
) -> Response:
    """`batches` yields the events of each chunk, and an empty batch now and then while it waits."""
    headers = {**headers, "Cache-Control": "no-cache"}
    return StreamingResponse(_stream(answer, batches), 200, headers, "text/event-stream")


async def _stream(answer: Answer, batches: AsyncIterator[Iterable[Event]]) -> AsyncIterator[str]:
    """The status is already sent, so a failure is the last event."""
    try:
        yield _text(answer.first_events())
        last_sent = time.monotonic()
        async for events in batches:
            if not (text := _text(events)) and time.monotonic() - last_sent >= KEEP_ALIVE_SECONDS:
                text = _text(answer.waiting_events()) or KEEP_ALIVE
            if text:
                last_sent = time.monotonic()
                yield text
        last = _text(answer.last_events())
    except ClientDisconnect:
        return
    except Exception as error:
        if isinstance(error, ReplyFailedError):
            error = error.cause
        else:
            log.exception("A reply could not be written")
        last = _text(answer.failure_events(refusal_for(error, answer.context.model)))
    yield last


def _text(events: Iterable[Event]) -> str:
    return "".join(map(_event_text, events))


def _event_text(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    named = f"event: {event['type']}\n" if "type" in event else ""
    return f"{named}data: {json.dumps(event)}\n\n"
