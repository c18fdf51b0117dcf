"""100,000 requests to a real server with a small pool, from clients of every kind."""

import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT, story_prompts
from tidar_jax import decode

REQUESTS, ROUNDS, CLIENTS, PROMPTS_A_CALL = 100_000, 10, 8, 4
BAD = [{"temperature": -1}, {"prompt": [10**6]}, {"prompt": [1] * 900}, {"layout": "spiral"}]
CHOICES = {
    "temperature": [0, 0.7, 1.5],
    "top_k": [None, None, 5],
    "top_p": [None, None, 0.8],
    "stop": [None, None, "."],
    "guidance_scale": [1] * 7 + [1.5],
    "logprobs": [None] * 7 + [2],
    "reuse_cache": [True] * 3 + [False],
}


def cases(model):
    """Request bodies, each with the texts that AR generates for it alone."""
    rng, prompts = random.Random(0), story_prompts(model, 40)
    for seed in range(200):
        options = {name: rng.choice(values) for name, values in CHOICES.items()} | {"seed": seed}
        chosen = [
            rng.choice([[], [], prompts[1][:32]]) + p for p in rng.sample(prompts, PROMPTS_A_CALL)
        ]
        limit = rng.choices([1, 2, 3, 5, 60], [12, 12, 8, 4, 1])[0]
        alone = options | {"mode": "ar", "reuse_cache": False, "max_new_tokens": limit}
        texts = [
            decode(model, [p], **alone | {"seed": seed + i})[0].text for i, p in enumerate(chosen)
        ]
        yield options | {"prompt": chosen, "max_tokens": limit}, texts


@pytest.mark.slow
def test_no_answer_is_wrong_and_memory_stays_flat(drafter_run, drafter_model, tmp_path):
    known, log = list(cases(drafter_model)), tmp_path / "log"
    flags = (
        f"--model {drafter_run} --http --port 0 --dtype float32 --max-rows 24 --cache-tokens 256"
    )
    with log.open("w") as errors:
        server = subprocess.Popen(
            [sys.executable, ROOT / "serve/serve.py", *flags.split()], stderr=errors
        )

    def visit(index):
        rng, connection = (
            random.Random(index),
            http.client.HTTPConnection("127.0.0.1", port, timeout=120),
        )
        (body, texts), kind = (
            rng.choice(known),
            rng.choices(["whole", "stream", "rude", "bad"], [6, 2, 1, 1])[0],
        )
        body = body | {
            "stream": kind in ("stream", "rude"),
            "mode": rng.choice([None, "tidar", "ar"]),
        }
        body |= {"rude": {"max_tokens": 200}, "bad": rng.choice(BAD)}.get(kind, {})
        try:
            connection.request("POST", "/v1/completions", json.dumps(body))
            response = connection.getresponse()
            assert response.status == (400 if kind == "bad" else 200)
            text = (response.readline() if kind == "rude" else response.read()).decode()
        finally:
            connection.close()
        if kind in ("whole", "stream"):
            said = [""] * PROMPTS_A_CALL
            for part in re.findall(r"data: (\{.*)\n\n", text) if kind == "stream" else [text]:
                for choice in json.loads(part)["choices"]:
                    said[choice["index"]] += choice["text"]
            assert said == texts
        return kind

    def idle_metrics():
        while True:
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
            connection.close()
            values = {s.name: s.value for family in families for s in family.samples}
            if not values["tidar_rows_in_use"] + values["tidar_queued"]:
                return values

    try:
        while not (ready := re.search(r"Ready on http://127.0.0.1:(\d+)", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        port, kinds, memory = int(ready[1]), Counter(), []
        calls = REQUESTS // PROMPTS_A_CALL // ROUNDS
        with ThreadPoolExecutor(CLIENTS) as clients:
            for start in range(0, calls * ROUNDS, calls):
                kinds.update(clients.map(visit, range(start, start + calls)))
                memory.append((metrics := idle_metrics()).get("process_resident_memory_bytes", 1))
        print(f"{dict(kinds)}; {metrics['tidar_preempted_total']:.0f} preemptions; memory {memory}")
        assert metrics["tidar_pool_in_use"] == 0 < metrics["tidar_preempted_total"]
        assert memory[-1] < 1.02 * memory[1] and "Traceback" not in log.read_text()
    finally:
        server.kill()
        server.wait()
