import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support import causal_logits, padded, story_prompts, write_stories
from tidar_jax import decode
from tidar_jax.checkpoints.export import export
from tidar_jax.cli.main import main
from tidar_jax.files import read_json, read_log, write_log
from tidar_jax.text.repetition import repetition
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.train import train


@pytest.mark.thorough
def test_eval_equals_each_document_alone_and_the_engines_decoding(
    joint_run, joint_model, tmp_path, capsys
):
    data = write_stories(tmp_path / "stories.jsonl", 5)
    flags = "--dtype float32 --seq-len 128 --batch-size 3 --prompt-len 6 --max-new-tokens 20"
    flags += " --draft-len 4"
    assert (
        main(f"eval --model {joint_run} --data {data} {flags} --json {tmp_path}/out".split()) == 0
    )
    result, surprises = read_json(tmp_path / "out"), []
    texts = [
        [*joint_model.tokenizer.encode(row["text"]), 0]
        for row in read_log(tmp_path / "stories.jsonl")
    ]
    for text, length in zip(*padded(texts, 128), strict=True):
        scores = log_softmax(causal_logits(joint_model.params, text), -1)
        surprises += list(-scores[np.arange(length - 1), text[1:length]])
    assert result["scored_tokens"] == len(surprises)
    assert result["perplexity"] == pytest.approx(math.exp(np.mean(surprises)), rel=1e-4)
    assert f"{result['perplexity']:.4f}" in capsys.readouterr().out

    replies = [decode(joint_model, [text[:6]], max_new_tokens=20, draft_len=4)[0] for text in texts]
    assert result["steps_by_prompt"] == [reply.steps for reply in replies]
    tokens = sum(len(reply.token_ids) - 1 for reply in replies)
    assert result["tokens_per_step"] == pytest.approx(tokens / sum(r.steps for r in replies))
    assert result["tokens_per_step"] == pytest.approx(1 + sum(result["acceptance"]))
    assert result["repetition"] == pytest.approx(
        np.mean([repetition(r.token_ids) for r in replies])
    )


@pytest.mark.slow
def test_eval_tells_the_sources_of_drafts_apart_at_a_temperature(
    drafter_run, drafter_model, tmp_path, capsys
):
    prompts = story_prompts(drafter_model, 4)
    prompts[1] += [0, *prompts[1][:12]]  # a story that it has just told
    write_log(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    flags = "--dtype float32 --max-new-tokens 30 --draft-len 4 --temperature 0.5 --mesh.tensor 1"
    flags += " --layout quadratic"
    command = f"eval --model {drafter_run} --data {tmp_path}/prompts.jsonl --json {tmp_path}/out"
    assert main(f"{command} {flags}".split()) == 0
    result, options = read_json(tmp_path / "out"), {"temperature": 0.5, "seed": 0, "draft_len": 4}
    replies = decode(
        drafter_model, sorted(prompts, key=len), max_new_tokens=30, layout="quadratic", **options
    )
    assert result["steps_by_prompt"] == [reply.steps for reply in replies]
    masks, lookup = (result["by_source"][name] for name in ("masks", "copying"))
    assert np.add(masks["accepted"], lookup["accepted"]) == pytest.approx(result["acceptance"])
    assert all(0 < each["accepted"][0] <= each["drafted"][0] < 1 for each in (masks, lookup))
    assert "copying accepted" in capsys.readouterr().out


@pytest.mark.slow
def test_eval_shows_what_prompt_lookup_alone_gives(joint_run, joint_model, tmp_path):
    shutil.rmtree(export(joint_run, tmp_path / "bare") / "tidar")
    told = [[*prompt, 0, *prompt[:12]] for prompt in story_prompts(joint_model, 4)]
    write_log(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in told])
    command = f"eval --model {tmp_path}/bare --data {tmp_path}/prompts.jsonl --json {tmp_path}/out"
    assert main(command.split()) == 0
    result = read_json(tmp_path / "out")
    assert result["draft_len"] == 4 and result["tokens_per_step"] > 1
    assert result["origin"]["drafter"]["fingerprint"] is None
    masks, lookup = (result["by_source"][name] for name in ("masks", "copying"))
    assert not any(masks["drafted"]) and 0 < lookup["accepted"][0] < lookup["drafted"][0] < 1


@pytest.mark.slow
def test_eval_on_a_mesh_equals_one_device(drafter_run, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", "off")  # the kernels round a drafter, and a mesh does not
    data = write_stories(tmp_path / "stories.jsonl", 4)
    command = f"eval --model {drafter_run} --data {data} --dtype float32 --seq-len 64".split()
    command += ["--max-new-tokens", "20", "--prompt-len", "6"]
    assert main([*command, "--json", f"{tmp_path}/one"]) == 0
    program = "import sys; from tidar_jax.cli.main import main; sys.exit(main())"
    mesh = ["--mesh.fsdp", "2", "--mesh.tensor", "2", "--json", f"{tmp_path}/four"]
    devices = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", program, *command, *mesh], env=devices, check=True)
    one, four = read_json(tmp_path / "one"), read_json(tmp_path / "four")
    assert four["ar_loss"] == pytest.approx(one["ar_loss"], rel=1e-4)
    assert four["by_source"] == one["by_source"] and one["tokens_per_step"] > 1


@pytest.mark.thorough
def test_training_evaluates_on_documents_that_it_never_sees(tmp_path, monkeypatch):
    write_stories(tmp_path / "stories.jsonl", 20)
    rows = read_log(tmp_path / "stories.jsonl")
    rows[9] = rows[19] = {"text": "qzx" * 9}
    write_log(tmp_path / "stories.jsonl", rows)
    overrides = {"data": {"train": str(tmp_path / "stories.jsonl"), "held_out": 2}, "log_every": 7}
    overrides |= {"eval": {"every": 20, "prompts": 0}, "stages.tidar.steps": 0}
    train(read_config("smoke", overrides), tmp_path / "run")
    logged = {row["step"]: row for row in read_log(tmp_path / "run" / "metrics.jsonl")}
    assert list(logged) == [7, 14, 20, 21, 28, 30]
    assert [step for step, row in logged.items() if "eval_ar_loss" in row] == [20, 30]
    assert logged[30]["eval_ar_loss"] > math.log(512) > logged[30]["ar"] + 1
    assert read_json(tmp_path / "run" / "eval.json")["scored_tokens"] == 2 * 27

    monkeypatch.setattr("tidar_jax.data.sources._rows", None)  # resuming reads no source
    train(read_config("smoke", overrides), tmp_path / "run")


@pytest.mark.thorough
def test_too_few_documents_to_hold_one_out_all_go_to_training(tmp_path, capsys):
    arguments = ["--run-dir", str(tmp_path), "--data.held_out", "4", "--stages.tidar.steps", "0"]
    assert main(["train", "--config", "smoke", *arguments]) == 0
    assert "nothing is evaluated" in capsys.readouterr().err
    assert read_log(tmp_path / "metrics.jsonl") and not (tmp_path / "eval.json").exists()
