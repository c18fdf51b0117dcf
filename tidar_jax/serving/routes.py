"""The HTTP routes."""

import functools
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import fastapi
import prometheus_client
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tidar_jax import files
from tidar_jax.engine.prepare import PromptTooLongError
from tidar_jax.engine.reply import Chunk
from tidar_jax.errors import UsageError
from tidar_jax.serving import openai_replies, request_log, tokenizing
from tidar_jax.serving.access import Access, caller_of
from tidar_jax.serving.backlog import BacklogMiddleware
from tidar_jax.serving.endpoints import ENDPOINTS, Endpoint
from tidar_jax.serving.exchange import Exchange, Queue
from tidar_jax.serving.openai_replies import Answer, Event
from tidar_jax.serving.openai_requests import Defaults, Json
from tidar_jax.serving.recording import Recorder
from tidar_jax.serving.replicas import Replicas
from tidar_jax.serving.server_options import ServerOptions

log = logging.getLogger(__name__)
FAILED = "the server failed; its log has the cause"
CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}


def make_app(
    replicas: Replicas,
    name: str,
    defaults: Defaults,
    server: ServerOptions,
    address: str,
    recorder: Recorder | None,
) -> ASGIApp:
    """`address` is the IP address that the server listens on."""
    queue, access = Queue(server.max_queue), Access(server, address)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tidar-jax"}

    async def authorise(request: fastapi.Request) -> None:
        access.check_key(request)

    def check_name(asked: Any) -> None:
        if asked not in (None, name):
            raise HTTPException(
                404, f"the model {asked!r} does not exist; this server has {name!r}"
            )

    async def complete(endpoint: Endpoint, request: fastapi.Request) -> Response:
        body = await _read_body(request, server.max_request_bytes)
        call = endpoint.parse(body, defaults).with_separate_reasoning()
        check_name(call.envelope.model)
        exchange = Exchange(replicas, queue, call.choices, request.receive)
        model = replicas.model
        unprepared = call.requests(model, caller_of(request))
        requests = await exchange.start(unprepared, has_grammar=call.options.constrained)
        request.scope[request_log.ANSWER] = answer = endpoint.answer(call, requests, name, model)
        if call.envelope.stream:
            events, fresh = _stream(exchange, answer, recorder), {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=fresh, media_type="text/event-stream")
        async for index, chunk in _chunks(exchange, answer):
            _add(answer, index, chunk, recorder)
        return _json(await run_in_threadpool(answer.whole))

    async def convert(converter: Callable[..., Json], request: fastapi.Request) -> Response:
        body = await _read_body(request, server.max_request_bytes)
        check_name(body.get("model"))
        return _json(await run_in_threadpool(converter, replicas.model, body, defaults))

    async def no_route(scope: Any, *_: Any) -> None:
        hint = "" if scope["path"].startswith("/v1/") else "; a client's base URL must end in /v1"
        raise HTTPException(404, f"the route {scope['path'][:200]} is unknown{hint}")

    app = fastapi.FastAPI(openapi_url=None)
    app.router.default = no_route
    api = fastapi.APIRouter(dependencies=[fastapi.Depends(authorise)])
    for path, endpoint in ENDPOINTS.items():
        api.post(path)(functools.partial(complete, endpoint))
    for converter in (tokenizing.tokenize, tokenizing.detokenize):
        api.post(f"/{converter.__name__}")(functools.partial(convert, converter))

    @api.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @api.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        check_name(asked)
        return _json(card)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"}) if replicas.ready else _json({"status": "warming up"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        report = prometheus_client.generate_latest(replicas.metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(_: fastapi.Request, problem: Exception) -> Response:
        if isinstance(problem, ClientDisconnect):
            return Response(status_code=499)  # the client has gone, so nothing reads this
        status, message, headers = 500, FAILED, None
        if isinstance(problem, HTTPException):
            status, message, headers = problem.status_code, problem.detail, problem.headers
        elif isinstance(problem, UsageError):
            status, message = 400, str(problem)
        too_long = isinstance(problem, PromptTooLongError)
        code = "context_length_exceeded" if too_long else CODES.get(status)
        replicas.metrics.refused.labels(status).inc()
        return _json(openai_replies.error(status, message, code), status, headers)

    for kind in (ClientDisconnect, HTTPException, UsageError, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(api)
    with_cors = CORSMiddleware(app, server.cors, ["GET", "POST"], ["*"]) if server.cors else app

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                access.check_site(request := fastapi.Request(scope))
            except HTTPException as problem:
                return await (await refuse(request, problem))(scope, receive, send)
        await with_cors(scope, receive, send)

    return BacklogMiddleware(request_log.logged(guarded))


async def _read_body(request: fastapi.Request, limit: int) -> Json:
    """Reads a JSON body up to `limit`. Starlette's limit would not reply in OpenAI's JSON."""
    too_large = HTTPException(413, f"the request is over the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return files.parse_object(bytes(body), "the body")


async def _chunks(exchange: Exchange, answer: Answer) -> AsyncIterator[tuple[int, Chunk]]:
    """Yields the chunks, and turns a failed reply into an `HTTPException` for the client."""
    try:
        async for indexed_chunk in exchange.chunks():
            yield indexed_chunk
    except ClientDisconnect:
        raise
    except Exception as error:  # the worker has logged any that is not the request's fault
        answer.failed = True
        if isinstance(error, UsageError):
            raise HTTPException(400, str(error)) from None
        raise HTTPException(500, FAILED) from None


def _add(answer: Answer, index: int, chunk: Chunk, recorder: Recorder | None) -> Iterable[Event]:
    events = answer.add(index, chunk)
    if recorder and chunk.completion:
        recorder.add(answer, index)
    return events


async def _stream(
    exchange: Exchange, answer: Answer, recorder: Recorder | None
) -> AsyncIterator[str]:
    """Yields server-sent events. The status is already sent, so a failure is the last event."""
    try:
        async for index, chunk in _chunks(exchange, answer):
            for event in _add(answer, index, chunk, recorder):
                yield _event_text(event)
        last_events = list(answer.last_events())
    except ClientDisconnect:
        return
    except HTTPException as problem:
        last_events = list(answer.failure_events(problem.status_code, problem.detail))
    except Exception:
        log.exception("A reply could not be written")
        last_events = list(answer.failure_events(500, FAILED))
    for event in last_events:
        yield _event_text(event)


def _event_text(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    named = f"event: {event['type']}\n" if "type" in event else ""
    return f"{named}data: {json.dumps(event)}\n\n"


def _json(content: Json, status: int = 200, headers: Any = None) -> Response:
    """A JSON response in ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(content), status, headers, "application/json")
