"""A request that fails, waits for its grammar or goes unread does not affect the others."""

import asyncio
import contextlib
import http.client
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.chats import TEMPLATES, with_template
from tests.serving.live import break_steps_of, in_a_thread
from tidar_jax import Engine, decode
from tidar_jax.engine.grammars import grammar
from tidar_jax.errors import UsageError
from tidar_jax.serving import backlog
from tidar_jax.serving.exchange import Queue

QUEUE, PLAIN = 64, {"prompt": "One day", "max_tokens": 2}
FLOOD = {"prompt": "One", "n": QUEUE, "max_tokens": 8, "logprobs": 20}


@pytest.fixture(scope="module")
def model(joint_model):
    return with_template(joint_model, TEMPLATES["qwen"]).with_config(end_tokens=())


@pytest.fixture(scope="module")
def server(model):
    with in_a_thread(model, f"--max-queue {QUEUE} --max-new-tokens 24") as server:
        yield server


def has_an_empty_queue(server):
    return server.ask("/v1/completions", PLAIN | {"n": QUEUE, "max_tokens": 1})[0] == 200


@pytest.mark.thorough
def test_a_step_that_raises_fails_one_request_of_eight(server, model, monkeypatch):
    prompts = [[10 + index, 5, 6] for index in range(8)]
    expected = [reply.text for reply in decode(model, prompts, mode="ar", max_new_tokens=24)]
    errors_before = server.metrics().get("tidar_replies_total error", 0)
    break_steps_of(prompts[3], monkeypatch, RuntimeError("a secret"))
    step, all_here = Engine.step, threading.Event()

    def step_once_all_are_here(engine):
        if len(engine.scheduler.waiting) == len(prompts):
            all_here.set()
        return step(engine) if all_here.is_set() else time.sleep(0.001) or []

    monkeypatch.setattr(Engine, "step", step_once_all_are_here)
    with ThreadPoolExecutor(8) as clients:
        found = list(clients.map(lambda p: server.ask("/v1/completions", {"prompt": p}), prompts))
    status, text = found.pop(3)
    assert status == 500 and json.loads(text)["error"]["type"] == "server_error"
    assert [status for status, _ in found] == [200] * 7 and "secret" not in text
    texts = [json.loads(text)["choices"][0]["text"] for _, text in found]
    assert texts == expected[:3] + expected[4:]
    assert server.metrics()["tidar_replies_total error"] == errors_before + 1
    server.wait_until(lambda: server.metrics()["tidar_pool_in_use"] == 0, 10)


@pytest.mark.parametrize(
    ("error", "status", "message", "code"),
    [
        (UsageError("past a limit"), 400, "past a limit", "invalid_prompt"),
        (RuntimeError("a secret"), 500, "the server failed", "server_error"),
    ],
)
@pytest.mark.thorough
def test_a_failed_reply_is_an_error_in_each_form(server, monkeypatch, error, status, message, code):
    chat, client = [{"role": "user", "content": "Mina"}], server.client
    prompt = json.loads(server.ask("/tokenize", {"messages": chat})[1])["tokens"]
    break_steps_of(prompt, monkeypatch, error)
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        client.completions.create(model="tiny", prompt=[[1, 2], prompt])
    assert raised.value.status_code == status
    events = client.chat.completions.create(model="tiny", messages=chat, stream=True)
    with pytest.raises(openai.APIError, match=message):
        list(events)
    first, *_, last = client.responses.create(model="tiny", input=chat, stream=True)
    assert (first.type, last.type) == ("response.created", "response.failed")
    assert last.response.status == "failed" and last.response.error.code == code
    assert message in last.response.error.message and has_an_empty_queue(server)


@pytest.mark.thorough
def test_a_request_that_the_engine_rejects_gets_a_response(server, monkeypatch):
    monkeypatch.setattr(Engine, "submit", lambda *_: 1 / 0)
    assert server.ask("/v1/completions", PLAIN)[0] == 500


@pytest.mark.slow
def test_grammars_that_compile_count_in_the_queue_and_delay_no_plain_request(server, monkeypatch):
    begun, go_on = [], threading.Event()

    def compile_slowly(*_):
        begun.append(1)
        go_on.wait(60)
        raise UsageError("too hard")

    def is_full_for(count):
        return server.ask("/v1/completions", PLAIN | {"n": count, "prompt": [10**6]})[0] == 429

    taken, take = [], Queue.take
    monkeypatch.setattr(Queue, "take", lambda queue, size: taken.append(take(queue, size)))
    monkeypatch.setattr(grammar, "compiled", compile_slowly)
    with contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        waiting = [stack.enter_context(server.connect()) for _ in range(QUEUE - 1)]
        for connection in waiting:
            server.send(connection, "/v1/completions", PLAIN | {"regex": "a+"})
        server.wait_until(lambda: len(taken) == QUEUE - 1, 20)  # a probe could take their places
        assert is_full_for(2)
        assert server.ask("/v1/completions", PLAIN)[0] == 200
        for connection in waiting[1:]:
            connection.close()
        assert is_full_for(QUEUE - len(begun) + 1)  # hanging up does not end a compilation
        go_on.set()
        assert waiting[0].getresponse().status == 400
    server.wait_until(lambda: has_an_empty_queue(server), 20)
    assert len(begun) < QUEUE - 1  # none began for a client that had gone


@contextlib.contextmanager
def unread(server, body):
    """A connection with a small buffer, once the engine has ended each of its replies."""
    ended = server.metrics().get("tidar_replies_total length", 0) + body["n"]
    with server.connect() as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(("127.0.0.1", server.port))
        server.send(connection, "/v1/completions", body)
        server.wait_until(lambda: server.metrics().get("tidar_replies_total length") == ended)
        yield connection


@pytest.mark.thorough
def test_an_unread_stream_holds_no_place_and_can_be_read_later(server):
    with unread(server, FLOOD | {"stream": True}) as connection:
        assert has_an_empty_queue(server)
        text = connection.getresponse().read().decode()
    assert text.count('"finish_reason": "length"') == QUEUE and text.endswith("[DONE]\n\n")


@pytest.mark.thorough
def test_a_client_that_reads_nothing_is_disconnected(server, monkeypatch):
    monkeypatch.setattr(backlog, "STALL_SECONDS", 0.1)
    warnings = []
    monkeypatch.setattr(backlog.log, "warning", warnings.append)
    with unread(server, FLOOD) as connection:
        server.wait_until(lambda: warnings, 30)
        with pytest.raises(http.client.IncompleteRead):
            connection.getresponse().read()


@pytest.mark.thorough
def test_past_the_limit_on_unread_bytes_the_client_furthest_behind_is_dropped(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_UNREAD_BYTES", 4 << 20)
    monkeypatch.setattr(backlog, "GRACE_SECONDS", 0)
    written, received, may_read = {}, {}, asyncio.Event()

    async def app(scope, receive, send):
        await send({"type": "http.response.start"})
        for count in range(scope["size"]):
            written[scope["size"]] = count
            await send({"type": "http.response.body", "body": bytes(1 << 18), "more_body": True})
            await asyncio.sleep(0)
        await send({"type": "http.response.body"})

    async def visit(middleware, size):
        async def send(message):
            await may_read.wait()
            received[size] = received.get(size, 0) + len(message.get("body", b""))

        await middleware({"type": "http", "size": size}, None, send)

    async def main():
        middleware = backlog.BacklogMiddleware(app)
        small = asyncio.create_task(visit(middleware, 4))
        await asyncio.wait_for(visit(middleware, 1000), 10)
        may_read.set()
        await small

    asyncio.run(main())
    assert received == {4: 4 << 18} and 10 < written[1000] < 20  # and its work was cancelled
