"""`tidar teach --answers`."""

import dataclasses
import math
import shutil
import stat
from unittest.mock import Mock

import pytest

import tidar_jax
from tests.chats import CHATML, turn
from tests.support import GGUF, story_prompts
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.gguf import gguf_model
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.data import recorded
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log, write_log
from tidar_jax.text.tokenizer import train_tokenizer
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.teach import answers, choices, evaluation, teaching_run, timed_generation
from tidar_jax.training.teach.teaching_run import GivenFiles

CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}


@pytest.fixture(scope="module")
def model():
    tokenizer = dataclasses.replace(train_tokenizer([], 257), chat_template=CHATML)
    tokenizer.backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    stored = gguf_model.read(GGUF / "llama-Q4_K_M.gguf")
    config = dataclasses.replace(stored.config, context_len=2048)
    return dataclasses.replace(stored, tokenizer=tokenizer, config=config)


@pytest.fixture
def read(model, tmp_path):
    """Reads rows as a teaching run does, with room for a prompt of 160 tokens in 200."""
    changes = {"model.pretrained": "any", "data.seq_len": 200, "answers.max_new_tokens": 40}
    config, path = read_config("drafter", changes), str(tmp_path / "chats.jsonl")
    (tmp_path / "run").mkdir()

    def read(rows, used=(), as_prompts=False, deadline=math.inf):
        write_log(tmp_path / "chats.jsonl", rows)
        data = GivenFiles(path, None) if as_prompts else GivenFiles(None, path)
        return teaching_run._read_given(data, model, config, set(used), tmp_path, deadline)

    return read


def recording_of(tokenizer, prompt, reply, **fields):
    digest = recorded.tokens_digest(tokenizer, prompt + reply)
    ids = {"tokens_digest": digest, "prompt_token_ids": prompt, "token_ids": reply}
    return {recorded.VERSION_KEY: 1, "prompt": "One", "text": "day"} | fields | ids


def days(numbers):
    return [{"prompt": [1 + n // 200, 1 + n % 200], "reply": [5, 6, 7]} for n in numbers]


def prompts_of(examples):
    return {tuple(tokens[:prompt_len].tolist()) for tokens, prompt_len in examples}


def test_no_later_run_moves_a_prompt_to_the_other_side(read):
    given, examples = read(days(range(200)) * 2)
    held_out, trained = set(map(tuple, given.held_out)), prompts_of(examples)
    assert (len(held_out), len(trained)) == (20, 180) and not held_out & trained

    given, examples = read(days(reversed(range(300))))  # with no `used`, as if `run` were deleted
    later = set(map(tuple, given.held_out))
    assert len(later) == 30 and held_out < later and not later & (trained | prompts_of(examples))

    given, _ = read(days(range(300)), as_prompts=True)
    assert len(given.for_training) > 200 and not later & set(map(tuple, given.for_training))


def test_a_prompt_of_an_earlier_run_is_not_held_out(read):
    used = {tuple(row["prompt"]) for row in days(range(55))}
    given, _ = read(days(range(60)), used)
    assert sorted(given.held_out) == [row["prompt"] for row in days(range(55, 60))]


def test_a_conversation_is_held_out_whole_and_few_shot_turns_join_none(read, model):
    def chat(number, turns):
        messages = [turn("user", "a"), turn("assistant", "b"), turn("user", f"#{number}#")]
        messages += [turn("assistant", "yes"), turn("user", "?")] * turns
        return {"messages": messages, "text": "yes"}

    def numbers(prompts):
        return [model.tokenizer.decode(prompt).split("#")[1] for prompt in prompts]

    given, examples = read([chat(number, turns) for turns in (1, 0) for number in range(12)])
    held_out, trained = numbers(given.held_out), numbers(prompts_of(examples))
    assert (len(held_out), len(trained)) == (8, 16) and not {*held_out} & {*trained}
    assert len({*held_out[:4]}) == 4


def test_a_conversation_keeps_its_side_when_its_first_turn_appears_and_as_a_prompt(read, model):
    def chats(*lengths):
        later = [turn("assistant", "yes"), turn("user", "?")]
        return [
            {"messages": [turn("user", f"#{number}#"), *later * turns], "text": "yes"}
            for turns in lengths
            for number in range(30)
        ]

    def numbers(prompts):
        return {model.tokenizer.decode(prompt).split("#")[1] for prompt in prompts}

    held_out = numbers(read(chats(1))[0].held_out)
    given, examples = read(chats(0, 1, 2))
    assert len(held_out) == 10 and numbers(given.held_out) == held_out
    assert not held_out & numbers(prompts_of(examples))
    given, _ = read([{"messages": row["messages"]} for row in chats(3)], as_prompts=True)
    assert numbers(given.held_out) <= held_out and len(numbers(given.for_training) - held_out) == 20
    assert len(given.for_training) == 20


def test_a_long_prompt_keeps_its_start_and_its_end(read, model, caplog):
    prompt, reply = [n % 250 for n in range(1000)], list(range(60))
    _, [(tokens, prompt_len)] = read([recording_of(model.tokenizer, prompt, reply)])
    assert tokens.tolist() == prompt[:8] + prompt[-152:] + reply[:40] and prompt_len == 160
    assert "Shortened 1 long prompts" in caplog.text


def test_recorded_ids_are_exact_and_those_of_another_tokenizer_give_way_to_text(
    read, model, caplog
):
    fields = {"messages": [turn("user", "Why?")], "reasoning": "Hm", "text": "So."}
    rows = [
        recording_of(model.tokenizer, [9, 8], [7, 6, 5], **fields, **more)
        for more in ({}, {"tool_calls": [CALL]})
    ]
    assert [tokens.tolist() for tokens, _ in read(rows)[1]] == [[9, 8, 7, 6, 5]] * 2

    _, [(tokens, prompt_len)] = read([row | {"tokens_digest": "another"} for row in rows])
    assert tokens[:prompt_len].tolist() == model.tokenizer.encode_chat(fields["messages"])
    assert model.tokenizer.decode(tokens[prompt_len:].tolist()) == "<think>\nHm\n</think>\n\nSo."
    assert "2 rows of" in caplog.text and "with another tokenizer" in caplog.text
    assert "Skipped 1 rows" in caplog.text
    with pytest.raises(UsageError, match="line 1: a recorded row needs token_ids"):
        read([rows[0] | {"token_ids": [-1]}])


def test_reading_stops_at_the_deadline(read, monkeypatch, caplog):
    monkeypatch.setattr(answers, "MIN_ROWS", 2)
    assert len(read(days(range(50)), deadline=0.0)[1]) == 2 and "time to read 2" in caplog.text


def test_prompts_and_answers_do_not_go_together():
    with pytest.raises(UsageError, match="either prompts or answers"):
        tidar_jax.teach("any", prompts="a.jsonl", answers="b.jsonl")


@pytest.fixture
def source(joint_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    shutil.rmtree(export(joint_run, tmp_path / "model") / "tidar")
    return tmp_path / "model"


@pytest.mark.slow
def test_states_are_computed_only_while_there_is_time(source, tmp_path, caplog):
    stored = read_model(source)
    config = choices.teaching_config(str(source), stored, "adapters")
    examples = [timed_generation.Example.of([n + 1], [7] * 200) for n in range(100)]
    ready = read_log(teaching_run._add_answers(stored, config, [], examples, tmp_path, 0.0))
    assert 0 < len(ready) == len(list((tmp_path / "states").iterdir())) < 50
    earlier = timed_generation.read_examples(tmp_path / "answers.jsonl")
    assert len(earlier) == 100 and "the next run" in caplog.text
    assert not timed_generation.add_examples(tmp_path / "answers.jsonl", earlier, examples)


@pytest.mark.slow
def test_a_run_learns_from_a_recording_and_generates_nothing(source, tmp_path, monkeypatch, capsys):
    model = tidar_jax.load(source)
    prompts = list(map(list, dict.fromkeys(map(tuple, story_prompts(model, 60)))))
    replies = tidar_jax.decode(model, prompts, mode="ar", max_new_tokens=64)
    pairs = [(prompt, reply.token_ids) for prompt, reply in zip(prompts, replies, strict=True)]
    write_log(tmp_path / "chats.jsonl", [recording_of(model.tokenizer, *pair) for pair in pairs])
    monkeypatch.setattr(timed_generation, "generate", Mock(side_effect=AssertionError))
    monkeypatch.setattr(evaluation, "measure", measure := Mock(wraps=evaluation.measure))

    assert main(["teach", str(source), "--answers", str(tmp_path / "chats.jsonl")]) == 0
    assert "From now on" in capsys.readouterr().out and tidar_jax.load(source).can_draft
    [path] = (tmp_path / "data").rglob("answers.jsonl")
    trained = [(row["prompt"], row["reply"]) for row in read_log(path)]
    measured = [prompt for call in measure.call_args_list for prompt in call.args[1]]
    useful = [(prompt, reply) for prompt, reply in pairs if len(reply) > 1]
    expected = [pair for pair in useful if pair[0] not in measured]
    assert all(pair in expected for pair in trained)
    # One prompt may continue into another, and their examples then have the same tokens.
    assert sorted(p + r for p, r in trained) == sorted(map(list, {(*p, *r) for p, r in expected}))
    assert stat.S_IMODE(path.parents[1].stat().st_mode) == 0o700
