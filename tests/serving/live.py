"""A real `tidar serve --http` on the loopback interface."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT
from tidar_jax import Engine
from tidar_jax.cli.main import main
from tidar_jax.engine.running.runner import Runner

KEY = "sesame"


class Server(NamedTuple):
    process: subprocess.Popen | None
    port: int
    client: openai.OpenAI
    log: Path | None

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send(self, connection, path, body=None, key=KEY, headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        authorization = {"Authorization": f"Bearer {key}"} if key else {}
        connection.request(method, path, body, authorization | (headers or {}))

    def ask(self, path, body=None, key=KEY, headers=None):
        with self.connect() as connection:
            self.send(connection, path, body, key, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {" ".join([s.name, *s.labels.values()]): s.value for s in samples}

    def wait_until(self, condition, seconds=400):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline and not (self.process and self.process.poll())
            time.sleep(0.02)

    def idle(self):
        metrics = self.metrics()
        return metrics["tidar_rows_in_use"] == metrics["tidar_queued"] == 0


@contextlib.contextmanager
def running(flags, folder):
    log = folder / "log"
    with log.open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, ROOT / "serve/serve.py", "--http", "--port", "0", *flags.split()],
            cwd=folder,
            env=os.environ | {"TIDAR_API_KEY": KEY},
            stderr=errors,
        )
    try:
        while not (found := re.search(r"Listening on http://127.0.0.1:(\d+)", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        server = Server(process, int(found[1]), client_of(found[1]), log)
        assert server.ask("/health", key="")[0] == 503
        server.wait_until(lambda: "Ready on" in log.read_text())
        assert server.ask("/health", key="")[0] == 200
        yield server
        process.terminate()
        assert process.wait(60) == 0 and "Traceback" not in log.read_text()
    finally:
        process.kill()


@contextlib.contextmanager
def in_a_thread(model, flags=""):
    """The same command in this process, where a test can make the engine fail. It compiles each
    program at its first use, which is quicker than the whole warm-up."""
    listener, signals = socket.create_server(("127.0.0.1", 0)), []
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a stall shows soon
    port = listener.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TIDAR_API_KEY", raising=False)
        patch.setattr("tidar_jax.cli.flags.load_model", lambda args: model)
        patch.setattr("tidar_jax.serving.server.listen", lambda options: listener)
        patch.setattr("tidar_jax.cli.serve.caught_signals", lambda: contextlib.nullcontext(signals))
        patch.setattr(Engine, "warm_up", lambda *_, **__: iter(()))
        command = f"serve --model tiny --http --max-rows 8 --cache-tokens 4096 {flags}"
        thread = threading.Thread(target=main, args=(command.split(),), daemon=True)
        thread.start()
        server = Server(None, port, client_of(port), None)
        server.wait_until(lambda: server.ask("/health")[0] == 200)
    try:
        yield server
    finally:
        signals.append("stop")
        thread.join(60)


def client_of(port):
    direct = openai.DefaultHttpxClient(trust_env=False)
    url = f"http://127.0.0.1:{port}/v1"
    return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=direct)


def break_steps_of(prompt, monkeypatch, error):
    """Makes every step that includes this prompt raise, once its reply has begun."""
    verify = Runner.verify

    def verify_or_raise(runner, step, *arguments):
        for request in step.decoding:
            if request.rows[0].tokens[: len(prompt)] == prompt and request.reply_len:
                raise error
        return verify(runner, step, *arguments)

    monkeypatch.setattr(Runner, "verify", verify_or_raise)
