"""Chats that a server recorded, and the record of which ones teaching held out. See record.py."""

from pathlib import Path

from tests.formats.record import split_recording
from tidar_jax import files

SAMPLE = Path(__file__).with_name("352e3a0")
MODEL = str(Path(__file__).with_name("278f0c2") / "export")


def test_teaching_reads_every_recorded_reply_and_holds_out_the_same_ones():
    answers, record = split_recording(MODEL, SAMPLE)
    held_out = files.read_json(SAMPLE / "held_out_prompts.json")["prompts"]
    assert sorted(answers.held_out) == sorted(held_out)
    assert record.held_out == set(files.read_json(SAMPLE / "held_out.json")["held_out"])
    rows = files.read_log(SAMPLE / "recording.jsonl")
    rest = [row for row in rows if row["prompt_token_ids"] not in held_out]
    assert sorted(example.tokens.tolist() for example in answers.for_training) == sorted(
        row["prompt_token_ids"] + row["token_ids"] for row in rest
    )
    assert len(rest) == 4
