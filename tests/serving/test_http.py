"""A real `tidar serve --http` on the loopback interface, through OpenAI's own client."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import tidar_jax
from tests.support import ROOT, story_prompts
from tidar_jax import decode
from tidar_jax.cli.main import main

KEY, NAME, CONTEXT = "sesame", "storyteller", 256
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}One"
CHAT = [{"role": "system", "content": "Otto the bear"}, {"role": "user", "content": "Mina had"}]


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    client: openai.OpenAI

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send(self, connection, path, body=None, key=KEY):
        body = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        connection.request(method, path, body, {"Authorization": f"Bearer {key}"})

    def ask(self, path, body=None, key=KEY):
        with self.connect() as connection:
            self.send(connection, path, body, key)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}

    def wait_until(self, condition):
        deadline = time.monotonic() + 400
        while not condition():
            assert time.monotonic() < deadline and self.process.poll() is None
            time.sleep(0.02)

    def idle(self):
        metrics = self.metrics()
        return metrics["tidar_rows_in_use"] == metrics["tidar_queued"] == 0


@pytest.fixture(scope="module")
def folder(joint_run, tmp_path_factory):
    """An export with a chat template, and no end token, so that a reply can be made to last."""
    folder = tmp_path_factory.mktemp("http") / NAME
    assert main(["export", str(joint_run), str(folder)]) == 0
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name in ("config.json", "generation_config.json"):
        if (path := folder / name).exists():
            path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": None}))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return tidar_jax.load(folder, dtype="float32").with_config(context_len=CONTEXT)


@pytest.fixture(scope="module")
def server(folder):
    flags = f"--model {NAME} --http --port 0 --dtype float32 --max-context {CONTEXT} --max-rows 4"
    flags += " --max-queue 64 --max-request-bytes 20000 --max-new-tokens 12 --draft-len 3"
    log = folder.parent / "log"
    with log.open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, ROOT / "serve/serve.py", *flags.split()],
            cwd=folder.parent,
            env=os.environ | {"TIDAR_API_KEY": KEY},
            stderr=errors,
        )
    try:
        while not (found := re.search(r"Listening on http://127.0.0.1:(\d+)", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{found[1]}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        server = Server(process, int(found[1]), client)
        assert server.ask("/health", key="")[0] == 503
        server.wait_until(lambda: server.ask("/health")[0] == 200)
        yield server
        process.terminate()
        assert process.wait(60) == 0 and "Traceback" not in log.read_text()
    finally:
        process.kill()


def test_completions(server, model):
    options = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "stop": [" the"]}
    call = {"model": NAME, "prompt": ["One day", "Mina"], "n": 2, "max_tokens": 20, **options}
    expected = decode(
        model, ["One day"] * 2 + ["Mina"] * 2, mode="ar", max_new_tokens=20, **options
    )
    whole = server.client.completions.create(**call)
    assert [(choice.index, choice.text, choice.finish_reason) for choice in whole.choices] == [
        (index, reply.text, reply.finish_reason) for index, reply in enumerate(expected)
    ]
    assert whole.usage.completion_tokens == sum(len(reply.token_ids) for reply in expected)
    assert whole.usage.prompt_tokens == sum(map(len, model.tokenizer.encode_all(call["prompt"])))

    texts = [""] * 4
    for event in server.client.completions.create(**call, stream=True):
        texts[event.choices[0].index] += event.choices[0].text
    assert texts == [reply.text for reply in expected]


def test_chat_with_the_server_s_defaults_and_our_own_options(server, model):
    ours = {"guidance_scale": 2, "negative_prompt": "Otto"}
    [expected] = decode(model, [CHAT], mode="ar", max_new_tokens=12, logprobs=2, **ours)
    named = [message | {"name": "Ada"} for message in CHAT]
    call = {"model": NAME, "messages": named, "logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**call, extra_body=ours)
    [choice] = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    scored = choice.logprobs.content
    assert "".join(entry.token for entry in scored) == expected.text
    for entry, (logprob, top) in zip(scored, expected.logprobs, strict=True):
        values = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        assert values == pytest.approx([logprob, *(value for _, value in top)], abs=1e-4)

    usage = {"stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(**call, **usage, extra_body=ours) as events:
        deltas = [event.delta for event in events if event.type == "content.delta"]
        assert events.current_completion_snapshot.usage == whole.usage
    assert "".join(deltas) == expected.text and len(deltas) > 3


def test_the_next_turn_reuses_the_cache(server):
    chat = [{"role": "system", "content": "Otto the bear had a kite. " * 5}, CHAT[1]]
    first = server.client.chat.completions.create(model=NAME, messages=chat, n=3)
    before = server.metrics()["tidar_reused_tokens_total"]
    again = [*chat, first.choices[0].message.model_dump(), {"role": "user", "content": "And"}]
    usage = server.client.chat.completions.create(model=NAME, messages=again).usage
    cached = usage.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert 0 < first.usage.prompt_tokens - 20 < cached < usage.prompt_tokens
    server.wait_until(lambda: server.metrics()["tidar_reused_tokens_total"] >= before + cached)


def test_the_benchmark_of_a_server(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "in.txt").write_text("One day\nMina had")
    command = f"bench serve --url http://127.0.0.1:{server.port}/v1 --prompts {tmp_path}/in.txt"
    command += f" --clients 1 4 --requests 6 --max-new-tokens 20 --json {tmp_path}/out.json"
    assert main(command.split()) == 2 and "401" in capsys.readouterr().err
    before = server.metrics()["tidar_generated_tokens_total"]
    assert main([*command.split(), "--api-key", KEY]) == 0
    assert server.metrics()["tidar_generated_tokens_total"] == before + 2 * 6 * 20
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["clients"] for row in rows] == [1, 4]
    assert all(
        0 < row[n][0] <= row[n][1] for row in rows for n in ("first_token_s", "ms_per_token")
    )


def test_models_and_the_key(server):
    assert [card.id for card in server.client.models.list()] == [NAME]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").completions.create(model=NAME, prompt="One")


def test_a_base_url_without_its_version_is_told_so(server):
    status, text = server.ask("/chat/completions", {"messages": CHAT})
    assert status == 404 and "/v1" in json.loads(text)["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "not valid JSON"),
        ("[" * 19000, 400, "not valid JSON"),
        ({}, 400, "prompt"),
        ({"prompt": "a", "model": "other"}, 404, "'other'"),
        ({"prompt": "a", "presence_penalty": 0.5}, 400, "presence_penalty: not supported"),
        ({"prompt": "a", "layout": "spiral"}, 400, "layout"),
        ({"prompt": "a", "echo": True}, 400, "echo"),
        ({"prompt": "a", "temprature": 1}, 400, "temprature"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "a", "n": 10**9}, 400, "more than the 64"),
        ({"prompt": "a", "mode": "diffusion", "ar_mix": 0}, 400, "ar_mix"),
        ({"prompt": "\ud800"}, 400, "Unicode"),
        ({"prompt": [10**6]}, 400, "token ids"),
        ({"prompt": [1] * 300}, 400, "the context holds 256"),
        ({"prompt": "a" * 20000}, 413, "20000 bytes"),
        (iter([b" " * 15000] * 2), 413, "20000 bytes"),  # with no length declared
        ({"messages": [{"role": "tool", "content": "a"}]}, 400, "needs a role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        ({"messages": CHAT, "tools": [{"type": "function"}]}, 400, "tools"),
    ],
    ids=range(19),
)
def test_what_cannot_be_honoured_is_refused_in_openai_s_shape(server, body, status, cause):
    chat = isinstance(body, dict) and "messages" in body
    answer, text = server.ask("/v1/chat/completions" if chat else "/v1/completions", body)
    error = json.loads(text)["error"]
    assert answer == status and cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_until_its_client_hangs_up(server, stream):
    cancelled = "tidar_replies_total cancelled"
    before = server.metrics().get(cancelled, 0)
    with server.connect() as connection:
        lasting = {"prompt": "One", "n": 64, "max_tokens": 250, "stream": stream}
        server.send(connection, "/v1/completions", lasting)
        server.wait_until(lambda: server.metrics()["tidar_rows_in_use"] == 4)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model=NAME, prompt="One")
    server.wait_until(server.idle)
    assert server.metrics()[cancelled] > before + 32
    assert server.client.completions.create(model=NAME, prompt="One").choices[0].text


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_requests_from_32_clients_of_which_a_tenth_hang_up(server, model, count):
    prompts, sampling = story_prompts(model, 50), {"temperature": 0.8, "top_k": 20}
    expected = decode(model, prompts, mode="ar", max_new_tokens=12, seed=0, **sampling)

    def visit(index):
        which, stream, rude = index % 50, index % 3 == 0, index % 10 == 9
        body = {"prompt": prompts[which], "seed": which, "stream": stream, **sampling}
        with server.connect() as connection:
            server.send(connection, "/v1/completions", body | {"max_tokens": 200 if rude else 12})
            if rude:
                return connection.getresponse().readline() if stream else time.sleep(0.05)
            text = connection.getresponse().read().decode()
        parts = re.findall(r"data: (\{.*)\n\n", text) if stream else [text]
        assert "".join(json.loads(p)["choices"][0]["text"] for p in parts) == expected[which].text

    memory = []
    with concurrent.futures.ThreadPoolExecutor(32) as clients:
        for indices in (range(3 * count // 10), range(3 * count // 10, count)):
            list(clients.map(visit, indices))
            server.wait_until(server.idle)
            metrics = server.metrics()
            memory.append(metrics.get("process_resident_memory_bytes", 1))  # Linux reports it
    assert memory[1] < (1.03 if count == 1000 else 1.2) * memory[0]
    assert metrics["tidar_replies_total cancelled"] >= count // 20
    full = server.client.completions.create(model=NAME, prompt="One", n=64, max_tokens=1)
    assert len(full.choices) == 64  # so no place in the queue has leaked


def test_a_signal_lets_a_reply_finish(server, model):
    """It ends the server, and so is the last test."""
    events = server.client.completions.create(model=NAME, prompt="One", max_tokens=250, stream=True)
    text = next(events).choices[0].text
    server.process.send_signal(signal.SIGTERM)
    text += "".join(event.choices[0].text for event in events)
    assert text == decode(model, "One", mode="ar", max_new_tokens=250)[0].text
    assert server.process.wait(60) == 0
