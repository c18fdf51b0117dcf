"""A real `tidar serve --http` on the loopback interface."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT

KEY = "sesame"


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    client: openai.OpenAI
    log: Path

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
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{found[1]}/v1",
            api_key=KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        server = Server(process, int(found[1]), client, log)
        assert server.ask("/health", key="")[0] == 503
        server.wait_until(lambda: "Ready on" in log.read_text())
        assert server.ask("/health", key="")[0] == 200
        yield server
        process.terminate()
        assert process.wait(60) == 0 and "Traceback" not in log.read_text()
    finally:
        process.kill()
