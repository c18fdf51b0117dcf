"""Each suite from its command line, at a tiny size. No test compares two timings."""

import dataclasses
import json
from types import SimpleNamespace

import pytest

from tests.support import REFERENCES, TINY
from tidar_jax import decode
from tidar_jax.bench import ceiling, refill, slots
from tidar_jax.bench.peers import LLAMA_CPP
from tidar_jax.checkpoints.export import export
from tidar_jax.cli import bench as command
from tidar_jax.cli.main import main
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.files import write_log


@pytest.fixture
def bench(tmp_path):
    prompts = {"kites": "Mina had a red", "bears": "Otto the bear"}
    write_log(tmp_path / "in.jsonl", [{"category": k, "prompt": v} for k, v in prompts.items()])

    def run(arguments):
        files = f"--json {tmp_path}/out.json --plot {tmp_path}/out.png --dtype float32"
        arguments = arguments.replace("PROMPTS", f"--prompts {tmp_path}/in.jsonl")
        assert main(f"bench {arguments} {files}".split()) == 0
        assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
        return json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.thorough
def test_decode(bench, joint_run, capsys):
    flags = "--draft-len 3 --max-new-tokens 30 --batch-size 1 2 --show"
    report = bench(f"decode --model {joint_run} PROMPTS {flags} --against {joint_run}")
    ar, tidar, _, other, *in_pairs = report["results"]
    assert (ar["plan"], tidar["plan"], len(in_pairs)) == ("AR", "quadratic 3", 4)
    assert ar["tokens_per_step"] == 1 < tidar["tokens_per_step"] == other["tokens_per_step"]
    assert {row["identical"] for row in report["results"]} == {"2/2", "4/4"}
    assert {row["category"] for row in report["categories"]} == {"kites", "bears"}
    histogram = [row for row in report["acceptance"] if row["mode"] == tidar["mode"]]
    mean = sum(row["tokens_in_a_step"] * row["share"] for row in histogram)
    assert mean == pytest.approx(tidar["tokens_per_step"])
    assert "| TiDAR K=3" in capsys.readouterr().out


@pytest.mark.slow
def test_decode_with_the_predictions_that_rows_have(bench, joint_run, joint_model, tmp_path):
    [reply] = decode(joint_model, "Otto the bear", max_new_tokens=37, mode="ar")
    rows = [{"prompt": ""}, {"prompt": "Otto the bear", "prediction": reply.text}, {"prompt": "A"}]
    write_log(tmp_path / "in.jsonl", rows)
    flags = "--draft-len 4 --max-new-tokens 37 --limit 1"
    _, predicted, plain = bench(f"decode --model {joint_run} PROMPTS {flags}")["results"]
    assert plain["mode"].endswith("without predictions") and predicted["identical"] == "1/1"
    assert predicted["tokens_per_step"] == 4 > plain["tokens_per_step"]


@pytest.mark.slow
def test_peers_generate_the_same_tokens(bench, tmp_path):
    for peer in ("torch", "transformers"):
        pytest.importorskip(peer)
    write_log(tmp_path / "ids.jsonl", [{"prompt": [5, 6, 7, 5, 6]}, {"prompt": [9]}])
    flags = f"--prompts {tmp_path}/ids.jsonl --against transformers prompt-lookup"
    rows = bench(f"peers --model {REFERENCES}/llama {flags} --max-new-tokens 12")["results"]
    assert [row["mode"] for row in rows] == ["AR", "TiDAR", "transformers", "prompt-lookup"]
    assert {row["identical"] for row in rows} == {"2/2"}


def test_slots(bench, joint_run, monkeypatch):
    real = slots.time_passes

    def priced(params, cache, count):
        """A pass costs a second for the weights, and another for each 4 tokens that it sees."""
        seen = int(cache.length[0]) + count
        return real(params, cache, count)[0], 1000.0 + 250 * seen

    monkeypatch.setattr(slots, "time_passes", priced)
    one, four = bench(f"slots --model {joint_run} --tokens 4 --prefix 7")["results"]
    assert (one["tokens"], one["step"], four["tokens"], four["step"]) == (1, 3000, 4, 3750)
    assert four["times_one_token"] == 1.25
    assert min(four[part] for part in ("mlp", "head", "sampling")) > 0


@pytest.mark.thorough
def test_cache(bench, joint_run, monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # other tests would pay for it
    report = bench(f"cache --model {joint_run} --mode ar --prefix 0 100 --max-new-tokens 4")
    assert [row["prefix"] for row in report["results"]] == [0, 100]
    first, second = report["results"]
    assert second["speed_kept"] == pytest.approx(first["ms_per_step"] / second["ms_per_step"])
    assert second["prefill_tokens/s"] == pytest.approx(101 / second["first_token_s"])
    assert 2 <= report["compilations"][0]["steps_compiled"] <= 5


def test_cache_refuses_a_reply_with_no_step_to_time(joint_run, capsys):
    assert main(f"bench cache --model {joint_run} --prefix 8 --max-new-tokens 1".split()) == 2
    assert "a reply of two tokens" in capsys.readouterr().err


@pytest.mark.thorough
def test_ceiling_says_that_it_is_synthetic(bench, monkeypatch, capsys):
    monkeypatch.setitem(ceiling.SHAPES, "135M", dataclasses.replace(TINY, context_len=256))
    report = bench("ceiling --size 135M --draft-len 3 --acceptance 0.5")
    assert [(row["mode"], row["forced_tokens_per_step"]) for row in report["results"]] == [
        ("AR", 1),
        ("quadratic 3", 1.75),
        ("linear 3", 1.75),
    ]
    assert "SYNTHETIC" in report["note"] and "SYNTHETIC" in capsys.readouterr().out


@pytest.mark.slow
def test_train(bench, joint_run):
    rows = bench(f"train --model {joint_run}")["results"]
    assert [row["recipe"] for row in rows] == ["joint", "drafter"]
    assert all(row["tokens/s"] > 0 and row["MFU"] > 0 for row in rows)


@pytest.mark.slow
def test_refill(bench, joint_run, monkeypatch):
    """With a clock that counts steps, the speed equals the mean number of busy rows."""
    monkeypatch.setattr(EngineSizes, "runs_bursts", False)  # a burst would count as one step
    steps, real = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: steps.append(1) or real(engine))
    monkeypatch.setattr(refill, "time", SimpleNamespace(perf_counter=lambda: sum(steps)))
    flags = "--rows 2 --rounds 1 --mode ar --max-new-tokens 20"
    fixed, refilling = bench(f"refill --model {joint_run} PROMPTS {flags}")["results"]
    assert 1 < fixed["tokens/s"] < refilling["tokens/s"] <= 2
    assert 1.05 < refilling["speed-up"] < 2


@pytest.mark.slow
def test_quantize(bench, joint_run, smoke_run):
    rows = bench(f"quantize --model {joint_run} PROMPTS --against {smoke_run}")["results"]
    original, int8, int4, another = (row["KL"] for row in rows)
    assert original == 0 < int8 < int4 < 0.05 < another
    assert rows[0]["MB"] > rows[1]["MB"] > rows[2]["MB"]
    rows = bench(f"quantize --model {joint_run} PROMPTS --kv-cache-dtype int8")["results"]
    assert len(rows) == 2 and rows[0]["KL"] == 0 < rows[1]["KL"] < 1e-3


@pytest.mark.slow
def test_llama_cpp_generates_our_tokens_with_and_without_drafts(bench, tmp_path):
    pytest.importorskip("llama_cpp")
    write_log(tmp_path / "ids.jsonl", [{"prompt": [5, 6, 7, 5, 6]}, {"prompt": [9]}])
    model = export(REFERENCES / "qwen3", tmp_path / "model.gguf")
    flags = f"--prompts {tmp_path}/ids.jsonl --against {' '.join(LLAMA_CPP)} --draft-model {model}"
    report = bench(f"peers --model {model} {flags} --max-new-tokens 12")
    assert [row["mode"] for row in report["results"]] == ["AR", "TiDAR", *LLAMA_CPP]
    assert {row["identical"] for row in report["results"]} == {"2/2"}
    assert report["agreement"][0]["same_next_token"] == "100.0%"
    flags = f"--prompts {tmp_path}/ids.jsonl --against llama.cpp --batch-size 2 --max-new-tokens 12"
    together = bench(f"peers --model {model} {flags}")["results"]
    assert [row["identical"] for row in together] == ["2/2"] * 3
    flags = "--mode ar --prefix 4 20 --max-new-tokens 4 --against llama.cpp"
    _, ours, _, theirs = bench(f"cache --model {model} {flags}")["results"]
    assert (ours["engine"], theirs["engine"], theirs["prefix"]) == ("ours", "llama.cpp", 20)
    ratio = ours["prefill_tokens/s"] / theirs["prefill_tokens/s"]
    assert theirs["our_prefill_over_it"] == pytest.approx(ratio)


@pytest.mark.slow
def test_diffusion(bench, smoke_run):
    flags = "--bounds 0 1000 --max-new-tokens 8 --prompt-len 2"
    ar, careful, hasty = bench(f"diffusion --model {smoke_run} PROMPTS {flags}")["results"]
    assert ar["tokens_per_pass"] == careful["tokens_per_pass"] == 1 < hasty["tokens_per_pass"]
    assert ar["AR_loss"] < hasty["AR_loss"]


def test_all_continues_after_a_suite_that_cannot_run(joint_run, tmp_path, monkeypatch, capsys):
    suites = {"peers": "", "slots": "--tokens 4 --prefix 8"}
    monkeypatch.setattr(command, "ALL_SUITES", suites)
    prompts = "builtin:stories"
    assert main(f"bench all --model {joint_run} --prompts {prompts} --out {tmp_path}".split()) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["slots.json", "slots.png"]
    assert "No results for peers" in capsys.readouterr().err
