"""The HTTP routes."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import fastapi
import prometheus_client
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tidar_jax.engine.requests import PromptTooLongError
from tidar_jax.errors import UsageError
from tidar_jax.serving import openai_replies, openai_requests
from tidar_jax.serving.exchange import Exchange
from tidar_jax.serving.openai_replies import Answer, Json
from tidar_jax.serving.server_options import ServerOptions
from tidar_jax.serving.worker import Worker

FAILED = "the server failed; its log has the cause"
CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}


def make_app(
    worker: Worker, name: str, defaults: dict[str, Any], server: ServerOptions
) -> fastapi.FastAPI:
    """`defaults` are the decode options for a request that does not give its own."""
    model, exchanges = worker.engine.model, set[Exchange]()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tidar-jax"}

    async def authorise(request: fastapi.Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if server.api_key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(key.encode("latin-1"), server.api_key.encode())
        ):
            raise HTTPException(401, "the API key is missing or wrong")

    def check_name(asked: str | None) -> None:
        if asked not in (None, name):
            raise HTTPException(404, f"the model {asked!r} is not here; this server has {name!r}")

    def check_room(choices: int) -> None:
        if choices > server.max_queue:
            raise UsageError(f"n: {choices} replies are more than the {server.max_queue} allowed")
        if sum(exchange.size for exchange in exchanges) + choices > server.max_queue:
            full = f"the queue holds {server.max_queue} replies, and is full"
            raise HTTPException(429, full, {"Retry-After": "1"})

    async def complete(request: fastapi.Request, *, chat: bool) -> Response:
        body = await _read_body(request, server.max_request_bytes)
        call = openai_requests.parse(body, defaults, chat=chat)
        check_name(call.envelope.model)
        check_room(call.choices)
        requests = await run_in_threadpool(call.requests, model)
        for own in requests:
            worker.engine.limit_of(own)  # refuses what the pool could never hold
        check_room(call.choices)  # others may have come meanwhile
        assert model.tokenizer
        answer = Answer(call, requests, name, model.tokenizer)
        exchange = Exchange(worker, requests, request.receive, exchanges)
        if call.envelope.stream:
            events, fresh = _events(exchange, answer), {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=fresh, media_type="text/event-stream")
        async for index, chunk in exchange.chunks():
            answer.add(index, chunk)
        return _json(answer.whole())

    async def no_route(*_: Any) -> None:
        raise HTTPException(404, "no such route; a client's base URL must end in /v1")

    app = fastapi.FastAPI(openapi_url=None)
    app.router.default = no_route
    api = fastapi.APIRouter(prefix="/v1", dependencies=[fastapi.Depends(authorise)])

    @api.post("/completions")
    async def completions(request: fastapi.Request) -> Response:
        return await complete(request, chat=False)

    @api.post("/chat/completions")
    async def chat_completions(request: fastapi.Request) -> Response:
        return await complete(request, chat=True)

    @api.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [card]})

    @api.get("/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        check_name(asked)
        return _json(card)

    @app.get("/health")
    async def health() -> Response:
        return _json({"status": "ok"}) if worker.ready else _json({"status": "warming up"}, 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        report = prometheus_client.generate_latest(worker.metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(_: fastapi.Request, problem: Exception) -> Response:
        if isinstance(problem, ClientDisconnect):
            return Response(status_code=499)  # no one is there to read it
        status, message, headers = 500, FAILED, None
        if isinstance(problem, HTTPException):
            status, message, headers = problem.status_code, problem.detail, problem.headers
        elif isinstance(problem, UsageError):
            status, message = 400, str(problem)
        too_long = isinstance(problem, PromptTooLongError)
        code = "context_length_exceeded" if too_long else CODES.get(status)
        worker.metrics.refused.labels(status).inc()
        return _json(openai_replies.error(status, message, code), status, headers)

    for kind in (ClientDisconnect, HTTPException, UsageError, Exception):
        app.add_exception_handler(kind, refuse)
    app.include_router(api)
    return app


async def _read_body(request: fastapi.Request, limit: int) -> bytes:
    """Starlette's own limit answers in plain text, which no OpenAI client reads."""
    too_large = HTTPException(413, f"the request is over the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise too_large
    return bytes(body)


async def _events(exchange: Exchange, answer: Answer) -> AsyncIterator[str]:
    def event(data: Json) -> str:
        return f"data: {json.dumps(data)}\n\n"

    try:
        async for index, chunk in exchange.chunks():
            answer.add(index, chunk)
            if chunk.text or chunk.logprobs or chunk.completion:
                yield event(answer.event(index, chunk))
    except Exception:  # the status has gone out already; the worker has logged the cause
        yield event(openai_replies.error(500, FAILED))
        return
    if answer.call.envelope.stream_options.include_usage:
        yield event(answer.usage_event())
    yield "data: [DONE]\n\n"


def _json(content: Json, status: int = 200, headers: Any = None) -> Response:
    """In ASCII, since an error may quote text that is not valid Unicode."""
    return Response(json.dumps(content), status, headers, "application/json")
