"""Each reply is scored once, as the model would write it: reasoning included, and never empty."""

import dataclasses

import pytest

from tests.chats import CHATML, TEMPLATES, TOOLS, turn
from tidar_jax.data import prepared, showing
from tidar_jax.data.documents import Document
from tidar_jax.data.encoding import encode
from tidar_jax.data.packing import pack
from tidar_jax.data.prepared import RowLimits
from tidar_jax.data.sources import Source
from tidar_jax.files import write_log
from tidar_jax.text.tokenizer import train_tokenizer

BYTES = train_tokenizer([], 257)
BYTES.backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
Q1, Q2 = turn("user", "Q1"), turn("user", "Q2")
CALLS = [{"function": {"name": "add", "arguments": {"x": x}}} for x in (1, 2)]


def simple(written, opener=""):
    turns = "{% for m in messages %}{{ m.role[0] }}:{{ " + written + " }}|{% endfor %}"
    return turns + "{{ 'a:" + opener + "' if add_generation_prompt }}"


def shown(template, *messages, tools=None):
    tokenizer = dataclasses.replace(BYTES, chat_template=template)
    rows = pack(encode([Document("", "", list(messages), tools)], tokenizer, [0]), 4000)
    texts = [text for row in rows for text in showing.documents_in(row, tokenizer)]
    return [text.replace("<|im_start|>", "").replace("<|im_end|>", "|") for text in texts]


def inline(number):
    return turn("assistant", f"<think>R{number}</think>A{number}")


def keyed(number, key="reasoning_content"):
    return turn("assistant", f"A{number}") | {key: f"R{number}"}


def test_reasoning_that_the_template_drops_from_history_is_scored_in_a_shorter_chat():
    assert shown(CHATML, Q1, inline(1), Q2, inline(2)) == [
        "user\nQ1|\nassistant\n⟦<think>R1</think>A1|⟧\n",
        "user\nQ1|\nassistant\nA1|\nuser\nQ2|\nassistant\n⟦<think>R2</think>A2|⟧\n",
    ]


def test_a_chat_is_split_only_where_reasoning_would_be_lost():
    plain, skipped = turn("assistant", "A0"), inline(9) | {"weight": 0}
    cutting = simple("m.content if loop.last else m.content.split('</think>')[-1]")
    assert shown(cutting, Q1, plain, Q1, inline(1), Q2, skipped, Q2, plain, Q2) == [
        "u:Q1|a:⟦A0|⟧u:Q1|a:⟦<think>R1</think>A1|⟧",
        "u:Q1|a:A0|u:Q1|a:A1|u:Q2|a:A9|u:Q2|a:⟦A0|⟧u:Q2|",
    ]
    assert shown(cutting, Q1, inline(1), Q2) == ["u:Q1|a:⟦<think>R1</think>A1|⟧"]
    assert shown(simple("m.content"), Q1, inline(1), Q2, inline(2)) == [
        "u:Q1|a:⟦<think>R1</think>A1|⟧u:Q2|a:⟦<think>R2</think>A2|⟧"
    ]


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_under_any_key_is_scored(key):
    assert shown(CHATML, Q1, keyed(1, key), Q2, keyed(2, key)) == [
        "user\nQ1|\nassistant\n⟦<think>\nR1\n</think>\n\nA1|⟧\n",
        "user\nQ1|\nassistant\nA1|\nuser\nQ2|\nassistant\n⟦<think>\nR2\n</think>\n\nA2|⟧\n",
    ]


@pytest.mark.parametrize(
    ("template", "reply", "first", "second"),
    [
        (simple("m.content"), keyed, "⟦<think>\nR1\n</think>\n\n", "⟦<think>\nR2\n</think>\n\n"),
        (simple("m.content") + "{# [THINK] #}", keyed, "⟦[THINK]R1[/THINK]", "⟦[THINK]R2[/THINK]"),
        (
            simple("m.content.split('</think>')[-1]", opener="<think>\n"),
            inline,
            "<think>\n⟦R1\n</think>\n\n",
            "<think>\n⟦R2\n</think>\n\n",
        ),
    ],
    ids=["no key", "mistral's markers", "cut even from the last turn"],
)
def test_reasoning_that_the_template_never_writes_follows_the_prompt_of_decoding(
    template, reply, first, second
):
    assert shown(template, Q1, reply(1), Q2, reply(2)) == [
        f"u:Q1|a:{first}A1|⟧",
        f"u:Q1|a:A1|u:Q2|a:{second}A2|⟧",
    ]


def test_thinking_is_enabled_for_a_template_that_disables_it_by_default():
    template = (
        simple("m.content")
        + "{{ '<think></think>\n' if add_generation_prompt and not enable_thinking }}"
    )
    assert shown(template, Q1, keyed(1)) == ["u:Q1|a:⟦<think>\nR1\n</think>\nA1|⟧"]


@pytest.mark.parametrize("form", TEMPLATES)
def test_reasoning_before_tool_calls_is_scored_once_with_them(form):
    calling = turn("assistant", None, reasoning="R1", tool_calls=CALLS)
    template = TEMPLATES[form] + "{{ 'assistant: ' if add_generation_prompt }}"
    texts = shown(template, Q1, calling, turn("tool", "T1"), keyed(2), tools=TOOLS)
    scored = "".join(part.partition("⟧")[0] for text in texts for part in text.split("⟦")[1:])
    pieces = ["R1", '{"x": 1}', '{"x": 2}', "R2", "A2"]
    assert [scored.count(piece) for piece in pieces] == [1] * 5 and "T1" not in scored
    assert sorted(pieces, key=scored.index) == pieces


@pytest.mark.parametrize(
    "empty",
    [
        {"content": None},
        {},
        {"content": " "},
        {"content": []},
        {"content": None, "reasoning": "Cut short"},
        {"content": None, "tool_calls": []},
    ],
)
def test_a_row_with_an_empty_reply_is_reported_and_left_out(empty, tmp_path, caplog):
    empty, answer = {"role": "assistant"} | empty, turn("assistant", "A1")
    chats = [[Q1, answer], [Q1, empty, Q2, answer], [Q1, empty | {"weight": 0}, Q2, answer]]
    write_log(path := tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    counts = prepared.prepare(Source(source=str(path)), BYTES, [0], RowLimits(99)).counts
    assert counts["documents"] == 2 and counts["scored_tokens"] == 2 * len("A1|")
    assert "line 2 is left out" in caplog.text and caplog.text.count("is left out") == 1
    assert counts["left_out"] == {"with an empty reply": 1}
