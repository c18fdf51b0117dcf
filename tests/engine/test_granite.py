"""Granite's published weights, against transformers; see tests/references/record_granite.py."""

import json

import pytest

import tidar_jax
from tests.chats import tool, turn
from tests.support import REFERENCES, downloaded
from tidar_jax.text.tokenizer import read_tokenizer

pytestmark = pytest.mark.slow
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEAR_TIE = 1e-3
"""Two logits that are this close may swap places when their sums are done in another order."""
WEATHER = tool("weather", city={"type": "string"})


@pytest.fixture(scope="module")
def granite():
    return tidar_jax.load(downloaded(GRANITE), dtype="float32")


def test_it_gives_the_tokens_of_transformers_and_drafting_changes_none(granite):
    rows = json.loads((REFERENCES / "granite.json").read_text(encoding="utf-8"))
    chats = [row["messages"] for row in rows]
    assert [granite.tokenizer.encode_chat(chat) for chat in chats] == [r["prompt"] for r in rows]
    plain = tidar_jax.decode(granite, chats, max_new_tokens=64, mode="ar")
    for reply, row in zip(plain, rows, strict=True):
        pairs = enumerate(zip(reply.token_ids, row["reply"], strict=True))
        first_difference = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
        assert first_difference is None or row["margins"][first_difference] < NEAR_TIE
    for layout in ("linear", "tree"):
        options = {"mode": "tidar", "layout": layout, "draft_len": 4}
        drafted = tidar_jax.decode(granite, chats, max_new_tokens=64, **options)
        assert [reply.token_ids for reply in drafted] == [reply.token_ids for reply in plain]
        assert sum(reply.steps for reply in drafted) < sum(reply.steps for reply in plain)


def test_it_calls_a_tool_in_its_own_form(granite):
    chat = [turn("user", "What is the weather in Boston?")]
    [reply] = tidar_jax.decode(granite, [chat], tools=[WEATHER], max_new_tokens=48)
    [call] = reply.tool_calls
    assert json.loads(call["function"]["arguments"]) == {"city": "Boston"}
    chat += [turn("assistant", "", tool_calls=[call]), turn("tool", "Rain")]
    assert granite.tokenizer.render_chat(chat, tools=[WEATHER]).endswith(
        '<|tool_call|>[{"name": "weather", "arguments": {"city": "Boston"}}]<|end_of_text|>\n'
        "<|start_of_role|>tool<|end_of_role|>Rain<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )


def test_a_prompt_with_tools_and_the_date_is_that_of_transformers():
    folder, chat = downloaded(GRANITE), [turn("user", "Is it cold in Köln?")]
    reference = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    for tools in (None, [WEATHER]):
        expected = reference.apply_chat_template(chat, tools, add_generation_prompt=True)
        assert read_tokenizer(folder).encode_chat(chat, tools=tools) == expected["input_ids"]
