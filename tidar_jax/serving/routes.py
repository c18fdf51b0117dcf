"""The HTTP routes."""

import asyncio
import contextlib
import datetime
import functools
import re
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import fastapi
import prometheus_client
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tidar_jax import files
from tidar_jax.engine.request import Caller
from tidar_jax.errors import UsageError
from tidar_jax.serving import chat_page, request_log
from tidar_jax.serving.access import Access, caller_of
from tidar_jax.serving.apis.answer import Answer, Event
from tidar_jax.serving.apis.call import Context, Defaults
from tidar_jax.serving.apis.endpoints import ENDPOINTS, Endpoint, TokenCounter, error_for
from tidar_jax.serving.apis.fields import Json, Parsed, parsed
from tidar_jax.serving.apis.refusals import NotFoundError, Refusal, refusal_for
from tidar_jax.serving.apis.response_store import ResponseStore
from tidar_jax.serving.apis.tokenizing import Detokenize, TokenizeChat, TokenizeText
from tidar_jax.serving.backlog import BacklogMiddleware
from tidar_jax.serving.exchange import Exchange, Queue
from tidar_jax.serving.recording import Recorder
from tidar_jax.serving.replicas import Replicas
from tidar_jax.serving.server_options import ServerOptions
from tidar_jax.serving.transport import ReplyFailedError, event_stream, json_response, read_body

IGNORED_HEADER, MAX_IGNORED_SHOWN = "X-Ignored-Fields", 16
LARGE_BODY_BYTES = 1 << 20


def make_app(
    replicas: Replicas,
    name: str,
    defaults: Defaults,
    server: ServerOptions,
    address: str,
    recorder: Recorder | None,
) -> ASGIApp:
    """`address` is the IP address that the server listens on."""
    access, routes = Access(server, address), Routes(replicas, name, defaults, server, recorder)

    async def authorise(request: fastapi.Request) -> None:
        access.check_key(request)

    api = fastapi.APIRouter(dependencies=[fastapi.Depends(authorise)])
    for path, endpoint in ENDPOINTS.items():
        api.post(path)(functools.partial(routes.complete, endpoint))
        for below, counter in endpoint.counters.items():
            api.post(f"{path}/{below}")(functools.partial(routes.count_tokens, counter))
    api.get("/v1/responses/{response_id}")(routes.stored_response)
    api.delete("/v1/responses/{response_id}")(routes.delete_response)
    api.post("/tokenize")(routes.tokenize)
    api.post("/detokenize")(routes.detokenize)
    api.get("/v1/models")(routes.models)
    api.get("/v1/models/{asked:path}")(routes.one_model)

    app = fastapi.FastAPI(openapi_url=None)
    app.router.default = _no_route
    app.include_router(api)
    app.include_router(chat_page.router)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    for kind in (ClientDisconnect, HTTPException, UsageError, ReplyFailedError, Exception):
        app.add_exception_handler(kind, routes.refuse)
    methods = ["GET", "POST", "DELETE"]
    with_cors = CORSMiddleware(app, server.cors, methods, ["*"]) if server.cors else app

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                access.check_site(request := fastapi.Request(scope))
            except HTTPException as problem:
                return await (await routes.refuse(request, problem))(scope, receive, send)
        await with_cors(scope, receive, send)

    return BacklogMiddleware(request_log.logged(guarded))


class Routes:
    def __init__(
        self,
        replicas: Replicas,
        name: str,
        defaults: Defaults,
        server: ServerOptions,
        recorder: Recorder | None,
    ) -> None:
        self._replicas, self._name, self._defaults = replicas, name, defaults
        self._max_request_bytes, self._recorder = server.max_request_bytes, recorder
        self._queue, self._store = Queue(server.max_queue), ResponseStore(server.max_stored_bytes)
        self._parsing = asyncio.Lock()
        self._started = datetime.datetime.now(datetime.UTC)

    async def complete(self, endpoint: Endpoint, request: fastapi.Request) -> Response:
        context = self._context(request)
        body, ignored = await self._read(request, lambda _: endpoint.body)
        call = (await run_in_threadpool(body.call, context)).with_separate_reasoning()
        exchange = Exchange(self._replicas, self._queue, call.choices, request.receive)
        try:
            requests = await exchange.start(
                call.requests(context), has_grammar=call.options.constrained
            )
        except UsageError as error:
            refusal = refusal_for(error, context.model)
            if not (call.stream and endpoint.answer.refuses_in_stream(refusal)):
                raise
            self._replicas.metrics.refused.labels(refusal.status).inc()
            request.scope[request_log.ANSWER] = answer = endpoint.answer(call, [], context)
            answer.failed = True
            return event_stream(answer, _failing(error), ignored)
        request.scope[request_log.ANSWER] = answer = endpoint.answer(call, requests, context)
        if call.stream:
            return event_stream(answer, self._events(exchange, answer), ignored)
        async for _ in self._events(exchange, answer):
            pass
        return json_response(await run_in_threadpool(answer.whole), headers=ignored)

    async def count_tokens(self, counter: TokenCounter, request: fastapi.Request) -> Response:
        context = self._context(request)
        body, ignored = await self._read(request, lambda _: counter.body)
        count = await run_in_threadpool(lambda: body.call(context).count_tokens(context.model))
        return json_response(counter.reply(count), headers=ignored)

    async def tokenize(self, request: fastapi.Request) -> Response:
        return await self._convert(
            request, lambda given: TokenizeText if given.get("messages") is None else TokenizeChat
        )

    async def detokenize(self, request: fastapi.Request) -> Response:
        return await self._convert(request, lambda _: Detokenize)

    async def stored_response(self, request: fastapi.Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise UsageError("stream: a stored response comes only whole")
        if (response := self._store.response(self._caller(request), response_id)) is None:
            raise _not_stored(response_id)
        return json_response(response)

    async def delete_response(self, request: fastapi.Request, response_id: str) -> Response:
        if not self._store.delete(self._caller(request), response_id):
            raise _not_stored(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card()], "has_more": False})

    async def one_model(self, asked: str) -> Response:
        self._check_name(asked)
        return json_response(self._card())

    async def health(self) -> Response:
        ready = self._replicas.ready
        return json_response({"status": "ok" if ready else "warming up"}, 200 if ready else 503)

    async def metrics(self) -> Response:
        report = prometheus_client.generate_latest(self._replicas.metrics.registry)
        return Response(report, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(self, request: fastapi.Request, problem: Exception) -> Response:
        if isinstance(problem, ClientDisconnect):
            return Response(status_code=499)  # the client has gone, so nothing reads this
        if isinstance(problem, HTTPException):
            refusal, headers = Refusal(problem.status_code, problem.detail), problem.headers
        else:
            cause = problem.cause if isinstance(problem, ReplyFailedError) else problem
            refusal, headers = refusal_for(cause, self._replicas.model), None
        self._replicas.metrics.refused.labels(refusal.status).inc()
        return json_response(error_for(request.scope["path"], refusal), refusal.status, headers)

    async def _read(
        self, request: fastapi.Request, schema_for: Callable[[Json], type[Parsed]]
    ) -> tuple[Parsed, dict[str, str]]:
        """The validated body, and a header that names any unknown keys that were ignored."""
        text, unknown = await read_body(request, self._max_request_bytes), set[str]()

        def validate() -> Parsed:
            given = files.parse_object(text, "the body")
            return parsed(schema_for(given), given, unknown)

        # Parsed, a body takes many times its size, so large ones take turns.
        async with self._parsing if len(text) > LARGE_BODY_BYTES else contextlib.nullcontext():
            body = await run_in_threadpool(validate)
        self._check_name(body.given.get("model"))
        names = [re.sub(r"[^A-Za-z0-9_.-]|^$", "?", key) for key in sorted(unknown)]
        return body, {IGNORED_HEADER: ", ".join(names[:MAX_IGNORED_SHOWN])} if names else {}

    async def _convert(self, request: fastapi.Request, schema_for: Callable[..., Any]) -> Response:
        body, ignored = await self._read(request, schema_for)
        reply = await run_in_threadpool(body.reply, self._context(request))
        return json_response(reply, headers=ignored)

    async def _events(self, exchange: Exchange, answer: Answer) -> AsyncIterator[Iterable[Event]]:
        """Gives the answer each chunk, and yields its events. While it waits, it yields none."""
        async for arrival in exchange.arrivals():
            if arrival is None:
                yield []
                continue
            index, chunk = arrival
            if isinstance(chunk, Exception):
                answer.failed = True
                raise ReplyFailedError(chunk)
            events = answer.add(index, chunk)
            if self._recorder and chunk.completion:
                self._recorder.add(answer, index)
            yield events

    def _context(self, request: fastapi.Request) -> Context:
        model = self._replicas.model
        return Context(model, self._name, self._defaults, caller_of(request), self._store)

    def _caller(self, request: fastapi.Request) -> Caller:
        """A request without a body gives its `cache_salt` in the query."""
        return self._context(request).caller(request.query_params.get("cache_salt"))

    def _card(self) -> Json:
        """With the keys that the clients of OpenAI, vLLM and Anthropic each read."""
        longest = self._replicas.model.params.config.context_len
        return {
            "id": self._name,
            "object": "model",
            "created": int(self._started.timestamp()),
            "owned_by": "tidar-jax",
            "max_model_len": longest,
            "type": "model",
            "display_name": self._name,
            "created_at": self._started.isoformat(timespec="seconds"),
            "max_input_tokens": longest,
        }

    def _check_name(self, asked: str | None) -> None:
        if asked not in (None, self._name):
            raise NotFoundError(
                f"model: {asked!r:.200} does not exist; this server has {self._name!r}"
            )


async def _no_route(scope: Any, *_: Any) -> None:
    hint = "" if scope["path"].startswith("/v1/") else "; a client's base URL must end in /v1"
    if scope["path"].startswith("/v1/v1/"):
        hint = "; an Anthropic client's base URL must not end in /v1"
    raise HTTPException(404, f"the route {scope['path'][:200]} is unknown{hint}")


async def _failing(error: Exception) -> AsyncIterator[Iterable[Event]]:
    yield []
    raise ReplyFailedError(error)


def _not_stored(response_id: str) -> NotFoundError:
    return NotFoundError(f"this server keeps no response {response_id!r:.80} for you")
