"""Mixed requests over all the APIs, from many callers, to a real server with a small pool.

Everyone sends the same few prompts, so the server soon holds their pages, texts and responses.
A caller that has sent nothing before must find none of them.
"""

import os
import random
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import tidar_jax
from tests.chats import turn
from tests.serving.live import running
from tests.serving.soak_cases import (
    CHAT,
    COMPLETIONS,
    FOLLOW_UP,
    LIMIT_KEYS,
    RESPONSES,
    TEMPLATE,
    cases,
    read_answer,
)

REQUESTS = int(os.environ.get("TIDAR_SOAK_REQUESTS", 10_000))
ROUNDS, THREADS, CASES = 10, 8, 120
KEYS = [f"key-{index}" for index in range(6)]
KINDS = {"regular": 13, "newcomer": 3, "hangs up": 2, "bad": 2}
BAD = [{"temperature": -1}, {"layout": "spiral"}, {"regex": "("}, {"temprature": 1}]
FLAGS = "--dtype float32 --max-rows 24 --cache-tokens 512 --max-stored-bytes 1048576"


class Visit:
    """One request, and for a stored response, those that follow it. Counts what it sees."""

    def __init__(self, server, known, index):
        self.server, self.rng, self.seen = server, random.Random(index), Counter()
        self.case, (self.key, self.other_key) = self.rng.choice(known), self.rng.sample(KEYS, 2)
        [self.kind] = self.rng.choices(list(KINDS), KINDS.values())
        self.headers, self.body = (
            {},
            self.case.body | {"mode": self.rng.choice([None, "tidar", "ar"])},
        )
        self.body["stream"] = stream = self.rng.random() < 0.4
        if stream and self.case.path in (COMPLETIONS, CHAT):
            self.body["stream_options"] = {"include_usage": True}
        if self.kind == "newcomer" and index % 2:
            self.headers = {"x-api-key": f"new-{index}"}
        elif self.kind == "newcomer":
            self.body["cache_salt"] = f"new-{index}"
        self.seen.update([self.kind, self.case.path, "streamed" if stream else "whole"])

    def run(self):
        if self.kind == "hangs up":
            self.hang_up()
        elif self.kind == "bad":
            assert self.ask(self.case.path, self.body | self.rng.choice(BAD))[0] == 400
        else:
            answer = self.answer_to(self.body, self.case.texts)
            self.check_what_it_reused(answer)
            if self.case.path == RESPONSES:
                self.check_the_store(answer.response)
        return self.seen

    def ask(self, path, body=None, *, as_other=False):
        self.seen["requests"] += 1
        caller = (self.other_key, None) if as_other else (self.key, self.headers)
        return self.server.ask(path, body, *caller)

    def answer_to(self, body, texts):
        status, reply = self.ask(self.case.path, body)
        assert status == 200, reply
        answer = read_answer(reply, len(texts))
        assert answer.texts == texts, body
        return answer

    def hang_up(self):
        self.seen["requests"] += 1
        endless = self.body | {LIMIT_KEYS[self.case.path]: 200, "ignore_eos": True}
        with self.server.connect() as connection:
            self.server.send(connection, self.case.path, endless, self.key)
            if self.body["stream"]:
                with connection.getresponse() as response:
                    assert response.status == 200 and response.readline()
            else:
                time.sleep(self.rng.uniform(0, 0.02))

    def check_what_it_reused(self, answer):
        drafted = answer.usage["drafting"]["drafted"]
        self.seen.update(cached=answer.cached_tokens, **drafted)
        # The several prompts of one request may share with each other.
        if self.kind == "newcomer" and len(answer.texts) == 1:
            assert (answer.cached_tokens, drafted["suffix_index"]) == (0, 0), self.body

    def check_the_store(self, response):
        stored, item = f"{RESPONSES}/{response['id']}", response["output"][-1]["id"]
        next_turn = {"previous_response_id": response["id"], "input": [turn("user", FOLLOW_UP)]}
        referring = {"input": [{"type": "item_reference", "id": item}], "max_output_tokens": 1}
        path, body = self.rng.choice(
            [(stored, None), (RESPONSES, next_turn), (RESPONSES, referring)]
        )
        assert self.ask(path, body, as_other=True)[0] == 404
        if body and "cache_salt" in self.body:
            assert self.ask(path, body)[0] == 404  # the same key, without the salt
        self.answer_to(self.body | next_turn, [self.case.follow_up])
        self.seen["continued"] += 1


@pytest.mark.slow
def test_texts_are_right_callers_stay_apart_and_memory_is_flat(joint_run, drafter_run, tmp_path):
    run, drafter = shutil.copytree(joint_run, tmp_path / "run"), drafter_run / "drafter.safetensors"
    (run / "chat_template.jinja").write_text(TEMPLATE)
    known = list(cases(tidar_jax.load(run, dtype="float32"), CASES))
    keys = "".join(f" --api-key {key}" for key in KEYS)

    seen, memory = Counter(), []
    visits = REQUESTS * 3 // 4 // ROUNDS  # a visit averages 1.4 requests
    with (
        running(f"--model {run} --drafter {drafter} {FLAGS}{keys}", tmp_path) as server,
        ThreadPoolExecutor(THREADS) as threads,
    ):
        began = time.monotonic()
        for start in range(0, visits * ROUNDS, visits):
            each = (Visit(server, known, index) for index in range(start, start + visits))
            seen += sum(threads.map(Visit.run, each), Counter())
            server.wait_until(server.idle)
            memory.append(server.metrics().get("process_resident_memory_bytes", 2**20) / 2**20)
        seconds, metrics = time.monotonic() - began, server.metrics()
    print(f"\n{dict(seen)} in {seconds:.0f} s; {metrics['tidar_preempted_total']:.0f} preemptions")
    print("MiB after each round:", *(f"{size:.0f}" for size in memory))

    assert not [name for name in metrics if name.startswith("tidar_refused_total 5")]
    assert metrics["tidar_pool_in_use"] == 0 < metrics["tidar_preempted_total"]
    # Regular callers do find what the newcomers must not, so those checks can fail.
    assert all(seen[name] for name in ("cached", "suffix_index", "prediction", "continued"))
    # The first rounds compile the rarer programs, and fill the store and the suffix index.
    assert memory[-1] < 1.02 * memory[ROUNDS // 2 - 1]
