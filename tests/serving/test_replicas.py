"""`tidar serve --replicas`. One test runs this file as a script, in a process with two devices."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

import tidar_jax
from tests.serving.live import in_a_thread
from tests.support import ROOT, story_prompts
from tidar_jax import Engine, decode
from tidar_jax.cli.main import main
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.files import read_log, write_log
from tidar_jax.serving.replicas import Replicas

OPTIONS = {"max_new_tokens": 20, "ignore_eos": True, "mode": "ar"}
FLAGS = "--replicas 2 --max-new-tokens 20 --ignore-eos --mode ar"


def rows_of(model):
    """Greedy and sampled requests, in an order that gives each replica both kinds."""
    prompts = enumerate(story_prompts(model, 6))
    return [{"prompt": ids, "temperature": at % 3 / 2, "seed": at} for at, ids in prompts]


def alone(model, prompt, **options):
    return decode(model, [prompt], **OPTIONS | options)[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt One --replicas 2", "--replicas needs --http or --input"),
        ("--http --replicas 0", "not a whole number above 0"),
        ("--http --port 0 --replicas 99", "99 replicas need a multiple of 99 devices"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_read(flags, message, capsys):
    assert main(f"serve --model no/such/model {flags}".split()) == 2
    assert message in capsys.readouterr().err


def test_an_engine_that_cannot_recover_stops_the_others(joint_model, monkeypatch):
    engines = [Engine(joint_model, max_rows=8, cache_tokens=4096) for _ in range(2)]
    for method in ("step", "reset"):
        monkeypatch.setattr(engines[1], method, lambda: 1 / 0)
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        Replicas(engines).run(lambda: True)
    assert set(threading.enumerate()) <= before


@pytest.mark.thorough
def test_two_replicas_give_the_texts_of_one_engine(joint_run, joint_model, tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    write_log(tmp_path / "in.jsonl", rows := rows_of(joint_model))
    command = [sys.executable, "-m", "tests.serving.test_replicas", joint_run, tmp_path]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    expected = [alone(joint_model, **row).text for row in rows]

    assert report["texts"] == expected and min(report["requests"]) > 0
    assert sum(report["requests"]) == len(rows)
    assert report["devices"] == [[0], [1]]
    # Each second turn finds its whole first turn, but for the last page, which was not full.
    assert report["cached"] == [(len(row["prompt"]) + 19) // 16 * 16 for row in rows]
    assert report["cached for another caller"] == 0
    assert report["rows while streaming"] == [1, 1] and report["cancelled"] == 2

    assert [row["text"] for row in read_log(tmp_path / "out.jsonl")] == expected
    assert report["batch rows by device"] == [3, 3]


def over_http(server, rows, first_replies):
    def complete(body):
        return json.loads(server.ask("/v1/completions", body)[1])

    def cached(body):
        return complete(body)["usage"]["prompt_tokens_details"]["cached_tokens"]

    def by_replica(name):
        metrics = server.metrics()
        return [metrics[f"tidar_replica_{name} {index}"] for index in range(2)]

    with ThreadPoolExecutor(len(rows)) as clients:
        report = {"texts": [done["choices"][0]["text"] for done in clients.map(complete, rows)]}
    report["requests"] = by_replica("requests_total")
    turns = [{"prompt": [*row["prompt"], *first_replies[at], 5]} for at, row in enumerate(rows)]
    report["cached"] = [cached(turn) for turn in turns]
    report["cached for another caller"] = cached(turns[1] | {"cache_salt": "another"})

    step = Engine.step  # Once a reply has its row, it is held there until its client hangs up.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "step", lambda e: [] if e.scheduler.running else step(e))
        with server.connect() as connection:
            server.send(connection, "/v1/completions", {"prompt": "One", "n": 2, "stream": True})
            server.wait_until(lambda: server.metrics()["tidar_rows_in_use"] == 2, 60)
            report["rows while streaming"] = by_replica("rows_in_use")
        server.wait_until(server.idle, 60)
    return report | {"cancelled": server.metrics()["tidar_replies_total cancelled"]}


if __name__ == "__main__":
    run, folder = sys.argv[1], Path(sys.argv[2])
    model, rows = tidar_jax.load(run, devices=0), read_log(folder / "in.jsonl")
    submitted, submit = [], Engine.submit
    EngineSizes.runs_bursts = False  # fewer programs to compile
    Engine.submit = lambda engine, request: submitted.append(engine) or submit(engine, request)

    files = f"--input {folder}/in.jsonl --output {folder}/out.jsonl"
    assert (
        main(f"serve --model {run} {files} {FLAGS} --max-rows 8 --cache-tokens 4096".split()) == 0
    )
    on_device = [engine.model.params.device.id for engine in submitted]
    submitted.clear()

    replies = [row["token_ids"] for row in read_log(folder / "out.jsonl")]
    with in_a_thread(model, FLAGS) as server:
        report = over_http(server, rows, replies)
    arrays = [jax.tree.leaves((e.model.params, e.runner.state)) for e in set(submitted)]
    report["devices"] = sorted(sorted({d.id for x in held for d in x.devices()}) for held in arrays)
    print(json.dumps(report | {"batch rows by device": [on_device.count(at) for at in (0, 1)]}))
