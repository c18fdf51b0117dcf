"""Reasoning: how it is separated from the answer, and from the answer's stop strings."""

import dataclasses
import json
from pathlib import Path

import huggingface_hub
import pytest

from tests.chats import TEMPLATES, THINKING, TOOLS, with_template
from tests.engine.writing import calls, with_added_tokens, written
from tidar_jax.text.tokenizer import read_tokenizer

THOUGHT, ANSWER = "Well.\n\nIt is END of day", "Yes.\n\nNo END here"
REPLY = f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"
APART = {"separate_reasoning": True}
OPENED = {"chat_template_kwargs": {"opener": "<think>\n"}}


@pytest.fixture(params=["added", "special", "plain"])
def model(request, joint_model):
    """By the kind of token that a marker is."""
    if request.param == "added":
        return with_added_tokens(joint_model, THINKING)
    return with_template(joint_model, THINKING, special=request.param == "special")


@pytest.mark.parametrize(
    ("stop", "text"), [("END", "Yes.\n\nNo "), ("\n", "Yes."), ("day", ANSWER)]
)
def test_a_stop_string_counts_only_in_the_answer(model, stop, text):
    for reply, options in [
        (REPLY, APART),
        (REPLY.removeprefix("<think>\n"), APART | OPENED),
        (REPLY, {"tools": TOOLS}),
        (REPLY, {"regex": "(?s).*"}),
    ]:
        done = written(model, reply, stop=stop, **options)
        assert (done.reasoning, done.text, done.finish_reason) == (THOUGHT, text, "stop")

    whole, done = written(model, REPLY), written(model, REPLY, stop=stop)
    assert (done.reasoning, done.text) == (None, whole.text.removesuffix(ANSWER) + text)


def test_a_marker_may_be_a_stop_string_and_min_tokens_delays_a_stop(model):
    done = written(model, REPLY, stop="</think>", **APART)
    assert (done.reasoning.strip(), done.text) == (THOUGHT, "")
    count = len(written(model, REPLY, stop="Yes", **APART).token_ids)
    assert model.tokenizer.decode(model.tokenizer.encode(REPLY)[:count]).endswith("Yes")
    for least, text in [(count - 1, ""), (count, ANSWER)]:
        assert written(model, REPLY, stop="Yes", min_tokens=least, **APART).text == text


def test_reasoning_never_comes_as_text(model):
    done = written(model, REPLY, **APART, **OPENED)  # the model repeats the prompt's marker
    assert (done.reasoning, done.text) == (THOUGHT, ANSWER)
    done = written(model, f"<think>\n{THOUGHT}", ending="length", **APART)
    assert (done.reasoning, done.text) == (THOUGHT, "")
    done = written(model, REPLY, reasoning_effort="none")  # the prompt has closed the reasoning
    assert (done.reasoning, done.text) == (THOUGHT, ANSWER)
    unknown = dataclasses.replace(model.tokenizer, chat_template=TEMPLATES["qwen"])
    done = written(dataclasses.replace(model, tokenizer=unknown), REPLY, tools=TOOLS, **APART)
    assert (done.reasoning, done.text) == (THOUGHT, ANSWER)


def test_the_template_decides_the_markers_whatever_the_user_writes(joint_model):
    model = with_template(joint_model, "{# [THINK] #}" + TEMPLATES["no tools"], special=False)
    chat = [{"role": "user", "content": "Is <think> a tag?"}]
    done = written(model, "[THINK]Hm.[/THINK]Yes.", chat, **APART)
    assert (done.reasoning, done.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("text", ["\n  Hello \n", "<thin air", "<", "Use <think> and </think>.\n"])
def test_a_reply_with_no_reasoning_is_left_as_it_is(joint_model, text):
    for template in (THINKING, TEMPLATES["no tools"]):
        done = written(with_added_tokens(joint_model, template), text, **APART)
        assert (done.reasoning, done.text) == (None, text)


@pytest.mark.slow
def test_smollm3_calls_a_tool_after_its_reasoning(joint_model):
    wanted = ["tokenizer*", "chat_template.jinja"]
    folder = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM3-3B", allow_patterns=wanted)
    tokenizer = read_tokenizer(Path(folder))
    sizes = {"vocab_size": tokenizer.backend.get_vocab_size(), "context_len": 4096}
    model = joint_model.with_config(**sizes, end_tokens=(tokenizer.eos_token_id,))
    model = dataclasses.replace(model, tokenizer=tokenizer)

    call = json.dumps({"name": "weather", "arguments": {"city": "<code>"}})
    text = f"<think>\nI write <tool_call> now.\n</think>\n<tool_call>\n{call}\n</tool_call>"
    for choice in ("auto", "required"):
        done = written(model, text, tools=TOOLS, tool_choice=choice, stop="now", **APART)
        assert (done.reasoning, done.text) == ("I write <tool_call> now.", "")
        assert calls(done) == [("weather", '{"city": "<code>"}')]
    done = written(model, "<code>1</code>", tools=TOOLS, reasoning_effort="none")
    assert (done.reasoning, done.text) == (None, "<code>1</code>")
