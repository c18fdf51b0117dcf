import dataclasses

import pytest

from tests.chats import TEMPLATES, TOOLS
from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import train_tokenizer

BYTES = train_tokenizer([], 257)
PLAIN = TEMPLATES["no tools"]
CALLS = [
    {"id": f"call_{city}", "function": {"name": "weather", "arguments": f'{{"city":"{city}"}}'}}
    for city in ("Oslo", "Köln")
]
HISTORY = [
    {"role": "user", "content": [{"type": "text", "text": "Cold?"}], "tool_calls": None},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_Oslo", "content": "-3"},
    {"role": "tool", "tool_call_id": "call_Köln", "content": "8"},
]


def prompt_text(template, messages, **options):
    return dataclasses.replace(BYTES, chat_template=template).render_chat(messages, **options)


def chat(*roles):
    return [{"role": role, "content": f"{role[0]}{at}"} for at, role in enumerate(roles)]


@pytest.mark.parametrize(
    ("form", "second_call"),
    [
        ("qwen", '</tool_call><tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}'),
        ("llama", '|assistant: {"name": "weather", "parameters": {"city": "Köln"}}|'),
        ("mistral", '"}, {"name": "weather", "arguments": {"city": "Köln"}, "id": "'),
        ("mistral named", '[TOOL_CALLS]weather[ARGS]{"city": "Köln"}|'),
    ],
)
def test_a_template_that_knows_tools_gets_a_history_as_it_wants_it(form, second_call):
    text = prompt_text(TEMPLATES[form], HISTORY, tools=TOOLS)
    assert text.startswith("The weather. The add. user: Cold?|assistant: ")
    assert second_call in text and text.endswith("|tool: -3|tool: 8|")


def test_any_other_template_is_told_of_them_in_its_system_turn():
    system, _, calls, results, _ = prompt_text(PLAIN, chat("system") + HISTORY, tools=TOOLS).split(
        "|"
    )
    assert system.startswith("system: s0\n\n") and '"maxLength": 12' in system
    assert calls.endswith('\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>')
    assert results == (
        "user: <tool_response>\n-3\n</tool_response>\n<tool_response>\n8\n</tool_response>"
    )


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("turn.role in ['system', 'user']", "system: d0|user: u1|system: s2|user: u3|"),
        ("turn.role != 'developer' or true", "developer: d0|user: u1|system: s2|user: u3|"),
        ("turn.role == 'user' or loop.first", "system: d0\n\ns2|user: u1|user: u3|"),
        ("turn.role == 'user' or raise_exception('no system')", "user: d0\n\nu1\n\ns2\n\nu3|"),
    ],
)
def test_no_system_or_developer_turn_vanishes(condition, expected):
    template = PLAIN.replace("%}{{", f"%}}{{% if {condition} %}}{{{{").replace("|", "|{% endif %}")
    assert prompt_text(template, chat("developer", "user", "system", "user")) == expected


@pytest.mark.parametrize(("content", "end"), [("content", "It is "), ("content | trim", "It is")])
def test_a_final_message_is_continued_as_the_template_writes_it(content, end):
    turns = [*chat("user"), {"role": "assistant", "content": "It is "}]
    text = prompt_text(PLAIN.replace("content", content), turns, continue_final_message=True)
    assert text == f"user: u0|assistant: {end}"


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"role": "user", "content": None}, "string 'content'"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "only text"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "function with a name"),
    ],
)
def test_a_bad_turn_is_named(turn, cause):
    with pytest.raises(UsageError, match=cause):
        prompt_text(PLAIN, [turn])
