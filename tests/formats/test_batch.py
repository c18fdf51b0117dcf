"""A batch job that a release cut short goes on, and ends as one file. See its record.py."""

import csv
import functools
import json
import shutil
from pathlib import Path

import pytest

import tidar_jax
from tidar_jax import files
from tidar_jax.cli.main import main

SAMPLES = Path(__file__).with_name("batch_278f0c2")
FLAGS = "--model export --dtype float32 --max-new-tokens 6 --temperature 1 --seed 5"


@functools.cache
def stored_model():
    return tidar_jax.load(SAMPLES.parent / "v1/export", dtype="float32")


@pytest.fixture
def cut_by(tmp_path, monkeypatch):
    monkeypatch.setattr("tidar_jax.cli.flags.load_model", lambda args: stored_model())
    return lambda commit: monkeypatch.chdir(
        shutil.copytree(SAMPLES / f"cut_by_{commit}", tmp_path / "job")
    )


def serve(source, output, more=""):
    files_named = ["--input", str(SAMPLES / "inputs" / source), "--output", output]
    return main(["serve", *files_named, *f"{FLAGS} {more}".split()])


def read_rows(name):
    if name.endswith(".jsonl"):
        return files.read_log(Path(name))
    with Path(name).open(newline="") as file:
        rows = csv.DictReader(file, delimiter="\t" if name.endswith(".tsv") else ",")
        return [row | {"token_ids": json.loads(row["token_ids"])} for row in rows]


def comparable(rows):
    """Steps follow timings, log-probabilities differ by rounding, and a response has a new id."""
    for row in rows:
        row.pop("reply_steps" if "reply_steps" in row else "steps", None)
        row["logprobs"] = [round(entry["logprob"], 3) for entry in row.get("logprobs", [])]
        row["response"] = row.get("response") and row["response"]["body"]["choices"]
    return rows


def tokens(rows):
    return [row.get("token_ids") or row.get("response") for row in comparable(rows)]


@pytest.mark.parametrize(
    ("commit", "source", "output", "same_flags"),
    [
        ("278f0c2", "rows.jsonl", "rows.jsonl", ""),
        ("944258e", "rows.jsonl", "rows.jsonl", ""),
        ("278f0c2", "table.csv", "table.jsonl", "--option-columns max_new_tokens"),
        ("278f0c2", "table.csv", "table.csv", "--option-columns max_new_tokens"),
        ("278f0c2", "prompts.txt", "prompts.tsv", ""),
        ("278f0c2", "openai.jsonl", "openai.jsonl", ""),
    ],
)
@pytest.mark.thorough
def test_a_cut_job_ends_as_a_new_one_does(cut_by, commit, source, output, same_flags, capsys):
    cut_by(commit)
    before, whole = Path(output).read_bytes(), files.read_log(Path(f"{output}.whole"))
    status = int(source == "rows.jsonl")  # which has a bad row
    assert serve(source, output) == status
    assert f"and {len(whole) - 2} from before" in capsys.readouterr().err
    assert Path(f"{output}.before-upgrade").read_bytes() == before
    assert serve(source, output) == serve(source, output, same_flags) == status
    assert tokens(read_rows(output)) == tokens(whole)
    assert serve(source, f"new-{output}", same_flags) == status
    assert comparable(read_rows(output)) == comparable(read_rows(f"new-{output}"))


@pytest.mark.parametrize(
    ("commit", "source"), [("278f0c2", "array.json"), ("944258e", "table.csv")]
)
def test_a_file_that_was_misread_line_by_line_is_decoded_anew(cut_by, commit, source, capsys):
    cut_by(commit)
    output = f"{Path(source).stem}.jsonl"
    before = Path(output).read_bytes()
    assert serve(source, output) == 0 and "0 finished rows" in capsys.readouterr().err
    assert serve(source, "new.jsonl") == 0
    assert comparable(read_rows(output)) == comparable(read_rows("new.jsonl"))
    assert Path(f"{output}.before-upgrade").read_bytes() == before


@pytest.mark.parametrize("left", [b"", b"id,prompt,ma"])
def test_a_kill_during_the_migration_loses_no_row(cut_by, left, capsys):
    cut_by("278f0c2")
    shutil.copy("table.csv", "table.csv.before-upgrade")
    Path("table.csv").write_bytes(left)
    assert serve("table.csv", "table.csv") == 0 and "2 from before" in capsys.readouterr().err
    assert tokens(read_rows("table.csv")) == tokens(files.read_log(Path("table.csv.whole")))


def test_other_flags_or_a_newer_version_leave_the_file_alone(cut_by, capsys):
    cut_by("278f0c2")
    before, note = Path("rows.jsonl").read_bytes(), Path("rows.jsonl.job")
    assert serve("rows.jsonl", "rows.jsonl", "--top-k 3") == 2
    files.write_json(note, files.read_json(note) | {"format_version": 99})
    assert serve("rows.jsonl", "rows.jsonl") == 2
    log = capsys.readouterr().err
    assert "another top_k" in log and "upgrade tidar-jax" in log
    assert Path("rows.jsonl").read_bytes() == before
