import dataclasses
import json

import pytest

from tidar_jax import Engine, decode
from tidar_jax.cli.main import main
from tidar_jax.files import read_log, write_log
from tidar_jax.serving import batch_file, batch_output

SAMPLING = {"max_new_tokens": 12, "temperature": 1.5}


@pytest.fixture
def serve(joint_model, tmp_path, monkeypatch):
    monkeypatch.setattr("tidar_jax.cli.flags.load_model", lambda args: joint_model)
    monkeypatch.setattr(batch_file, "WINDOW", 4)

    def run(name, *flags):
        files = ["--input", str(tmp_path / name), "--output", str(tmp_path / "out.jsonl")]
        options = ["--max-new-tokens", "12", "--temperature", "1.5", "--seed", "100"]
        return main(["serve", "--model", "joint", *files, *options, *flags])

    return run


def alone(model, prompt, **options):
    """What a row must hold. Its steps depend on the batch's draft length, and its text does not."""
    [completion] = decode(model, [prompt], **SAMPLING | options | {"mode": "ar"})
    return {key: getattr(completion, key) for key in ("text", "token_ids", "finish_reason")}


def test_rows_have_their_own_options_and_a_bad_one_costs_no_other(
    serve, joint_model, tmp_path, capsys
):
    lines = [
        b'\xef\xbb\xbf{"id": "a", "prompt": "One day", "max_new_tokens": 40, "note": [1]}',
        b"",
        b'\xef\xbb\xbf{"prompt": "One day", "mode": "ar", "Mode": "easy", "temperature": null}',
        b'{"prompt": ' + b"[" * 100_000,
        b'{"id": 9, "prompt": "One", "top_p": 2}',
        b'{"prompt": "caf\xe9"}',
        b'{"text": "no prompt"}',
        json.dumps({"prompt": "long " * 999}).encode(),
        b'{"Prompt": [5, 6], "seed": 7, "stop": " ", "temprature": 0}',
    ]
    (tmp_path / "in.JSONL").write_bytes(b"\r\n".join(lines))
    assert serve("in.JSONL") == 1
    first, second, *bad, last = rows = read_log(tmp_path / "out.jsonl")
    assert [row["id"] for row in rows] == ["a", 3, 4, 9, 6, 7, 8, 9]
    assert (
        first.items()
        >= (alone(joint_model, "One day", max_new_tokens=40, seed=100) | {"note": [1]}).items()
    )
    assert second.items() >= alone(joint_model, "One day", seed=101).items()
    assert second["Mode"] == "easy" and second["steps"] == len(second["token_ids"]) - 1
    assert last.items() >= alone(joint_model, [5, 6], seed=7, stop=" ").items()
    causes = ["not valid JSON", "top_p", "not UTF-8", "either 'prompt'", "context"]
    for row, cause in zip(bad, causes, strict=True):
        assert set(row) == {"id", "error"} and cause in row["error"]
    log = capsys.readouterr().err
    assert log.count("'note'") == log.count("'temprature'") == 1
    assert log.count("did you mean temperature?") == 1 and "8 rows, 5 of them errors" in log


def test_it_writes_as_it_goes_and_resumes_with_no_row_lost_or_doubled(
    serve, joint_model, tmp_path, monkeypatch
):
    prompts = [f"Mina had {number} red" for number in range(16)]
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    out, add, added = tmp_path / "out.jsonl", Engine.submit, []

    def add_until_interrupted(engine, request):
        added.append(request.seed - 100)
        assert added[-1] < len(read_log(out)) + 4  # it reads no further ahead than its window
        if len(added) == 10:
            raise KeyboardInterrupt
        return add(engine, request)

    with monkeypatch.context() as watched:
        watched.setattr(Engine, "submit", add_until_interrupted)
        assert serve("in.txt") == 130
        written = len(read_log(out))
        with out.open("a") as file:
            file.write(f'{{"id": {written + 1}, "te')
        assert serve("in.txt") == serve("in.txt") == 0
    assert 0 < written < 10 and added[10:] == list(range(written, 16))
    for index, (row, prompt) in enumerate(zip(read_log(out), prompts, strict=True)):
        assert (
            row.items()
            >= (alone(joint_model, prompt, seed=100 + index) | {"id": index + 1}).items()
        )


def test_no_other_file_and_no_other_jobs_results_are_written_over(
    serve, joint_model, tmp_path, capsys, monkeypatch
):
    out = tmp_path / "out.jsonl"

    def refused(cause, *arguments):
        before = out.read_bytes()
        assert serve(*arguments) == 2 and cause in capsys.readouterr().err
        assert out.read_bytes() == before

    write_log(tmp_path / "in.jsonl", [{"prompt": "One day"}])
    out.write_text("my thesis")
    refused("no job's output", "in.jsonl")
    refused("a file of its own", "out.jsonl")
    refused("no input file", "missing.jsonl")
    out.unlink()
    assert serve("in.jsonl") == 0
    refused("another top_k", "in.jsonl", "--top-k", "3")
    job = {"model": "joint", "dtype": None, "seed": 100, **SAMPLING}
    job["checkpoint"] = joint_model.fingerprint
    with batch_output.opened(tmp_path / "in.jsonl", out, job):
        refused("another job is writing", "in.jsonl")
    for edited in (out.read_text() * 2, '{"id": 12, "text": ""}\n', "my thesis"):
        out.write_text(edited)
        refused("not the input's next row", "in.jsonl")
    retrained = dataclasses.replace(joint_model, fingerprint="other")
    monkeypatch.setattr("tidar_jax.cli.flags.load_model", lambda args: retrained)
    refused("another checkpoint", "in.jsonl")
    write_log(tmp_path / "in.jsonl", [{"prompt": "Two days"}])
    refused("another input", "in.jsonl")
    out.write_text("")
    refused("negative_prompt", "in.jsonl", "--negative-prompt", "long " * 999)
    (tmp_path / "out.jsonl.job").write_text("#!/bin/sh")
    refused("out.jsonl.job", "in.jsonl")
