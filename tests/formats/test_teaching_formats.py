"""Recorded chats, the record of those that are held out, and a pointer drafter. See record.py."""

from pathlib import Path

import pytest

from tests.formats.record import pointer_reply, split_recording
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


@pytest.mark.thorough
def test_a_pointer_drafter_drafts_as_it_did():
    sample = Path(__file__).with_name("pointer_v1")
    then = files.read_json(sample / "pointer_reply.json")
    now = pointer_reply(MODEL, sample / "pointer.safetensors")
    # Its 8-bit products round differently on other processors.
    assert now["text"] == then["text"] and now["steps"] <= then["steps"] + 1 < 20
