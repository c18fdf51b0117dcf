"""`tidar serve --prompt-cache`, through kills, replicas, drafter updates and every way to serve."""

import json
import os
import subprocess
import sys
import time

import pytest

import tidar_jax
from tests.serving.live import in_a_thread
from tests.serving.test_drafter_updates import source  # noqa: F401
from tests.support import ROOT, story_prompts
from tidar_jax.checkpoints.drafters import drafter_file, taught
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.engine.engine import Engine
from tidar_jax.files import read_log, write_log
from tidar_jax.serving import drafter_updates

FLAGS = "--max-new-tokens 20 --ignore-eos --mode ar"


def ask(server, prompt, key="first"):
    """Each request has a new connection, and so another port."""
    status, body = server.ask("/v1/completions", {"prompt": prompt}, key)
    assert status == 200
    reply = json.loads(body)
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.thorough
def test_a_restarted_server_has_each_callers_prefix(joint_model, tmp_path):
    prompt = story_prompts(joint_model, 2)[1] * 5
    with in_a_thread(joint_model, f"{FLAGS} --prompt-cache {tmp_path}") as server:
        text, cached = ask(server, prompt)
    with in_a_thread(joint_model, f"{FLAGS} --prompt-cache {tmp_path}") as server:
        assert ask(server, prompt, "second") == (text, cached) == (text, 0)
        assert ask(server, prompt) == (text, 192)


@pytest.mark.slow
def test_a_batch_file_and_a_single_prompt_use_it(joint_run, tmp_path, monkeypatch, capsys):
    prompt, requests, submit = "Once upon a time, there was a cat. " * 8, [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda e, r: requests.append(r) or submit(e, r))
    write_log(tmp_path / "in.jsonl", [{"prompt": prompt}])
    command = f"serve --model {joint_run} {FLAGS} --prompt-cache {tmp_path}".split()
    assert main([*command, "--prompt", prompt]) == 0
    assert main([*command, f"--input={tmp_path}/in.jsonl", f"--output={tmp_path}/out.jsonl"]) == 0
    assert capsys.readouterr().out == read_log(tmp_path / "out.jsonl")[0]["text"] + "\n"
    assert [r.cached_tokens for r in requests] == [0, (len(requests[0].prompt) - 1) // 16 * 16]
    assert requests[1].cached_tokens


@pytest.mark.slow
def test_a_new_drafter_without_a_store_keeps_the_prefix(source, drafter_run, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(drafter_updates, "POLL_SECONDS", 0.02)
    prompt = story_prompts(model := tidar_jax.load(source), 2)[1] * 5
    with in_a_thread(model, f"--max-new-tokens 20 --prompt-cache {tmp_path}") as server:
        text, _ = ask(server, prompt)
        monkeypatch.setattr(Engine, "warm_up", lambda *_, **__: iter(()))
        taught.store(read_model(source), drafter_file.read(drafter_run))
        server.wait_until(lambda: server.metrics().get("tidar_drafter_updates_total used"))
        assert ask(server, prompt) == (text, 192)


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["--replicas 2", "--mesh.tensor 2"])
def test_a_prefix_survives_a_kill_on_several_devices(joint_run, tmp_path, devices):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [
        sys.executable,
        "-m",
        "tests.serving.test_prompt_cache",
        joint_run,
        tmp_path,
        devices,
    ]
    runs = [
        subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.PIPE) for _ in range(2)
    ]
    assert [run.returncode for run in runs] == [-9, -9]
    cold, warm = (json.loads(run.stdout) for run in runs)
    assert warm == [[text, 192] for text, _ in cold] and {cached for _, cached in cold} == {0}


if __name__ == "__main__":
    run, folder, devices = sys.argv[1:]
    where = {"mesh": {"tensor": 2}} if "mesh" in devices else {"devices": 0}
    prompt = story_prompts(model := tidar_jax.load(run, **where), 2)[1] * 5
    keys = ["first", "second"]  # the router gives each replica one, and then the other
    order = -1 if os.listdir(folder) else 1  # noqa: PTH208
    with in_a_thread(model, f"{FLAGS} {devices} --prompt-cache {folder}") as server:
        print(json.dumps([ask(server, prompt, key) for key in keys[::order]][::order]), flush=True)
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
