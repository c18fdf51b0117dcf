import dataclasses

import pytest

from tests.chats import TEMPLATES, TOOLS, turn
from tests.engine.writing import XML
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
def test_a_template_with_tool_support_gets_the_history_in_its_format(form, second_call):
    text = prompt_text(TEMPLATES[form], HISTORY, tools=TOOLS)
    assert text.startswith("The weather. The add. user: Cold?|assistant: ")
    assert second_call in text and text.endswith("|tool: -3|tool: 8|")


def test_any_other_template_gets_the_tools_in_its_system_turn():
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
    ("message", "cause"),
    [
        ({"role": "user", "content": None}, "string 'content'"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "only text"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "function with a name"),
    ],
)
def test_a_bad_turn_is_reported_with_its_index(message, cause):
    with pytest.raises(UsageError, match=cause):
        prompt_text(PLAIN, [message])


def strict(template, counted="messages"):
    """Like Gemma's and Mistral's templates, it rejects a chat whose roles do not alternate."""
    check = "{{ raise_exception('alternate') if (turn.role == 'user') != loop.index is odd }}"
    return f"{{% for turn in {counted} %}}{check}{{% endfor %}}{template}"


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("user user", "user: u0\n\nu1|"),
        ("system user user", "user: s0\n\nu1\n\nu2|"),
        ("assistant user", "user: |assistant: a0|user: u1|"),
        ("user assistant assistant user", "user: u0|assistant: a1\n\na2|user: u3|"),
    ],
)
def test_a_template_that_requires_alternating_roles_gets_them(roles, expected):
    assert prompt_text(strict(PLAIN), chat(*roles.split())) == expected


def test_any_other_template_gets_consecutive_user_turns_unchanged():
    assert prompt_text(PLAIN, chat("user", "user")) == "user: u0|user: u1|"


def test_the_user_may_speak_right_after_a_tools_result():
    spoken = "messages if turn.role != 'tool' and 'tool_calls' not in turn"
    text = prompt_text(strict(TEMPLATES["mistral"], spoken), HISTORY + chat("user"), tools=TOOLS)
    assert "[TOOL_CALLS]" in text and text.endswith("|tool: 8|assistant:  |user: u0|")


def test_a_later_system_turn_keeps_its_place_where_the_system_is_a_prefix_of_the_users_turn():
    template = (
        "{% for turn in messages if turn.role != 'system' %}{{ turn.role }}: {{ messages[0].content"
        " ~ ' ' if loop.first and messages[0].role == 'system' }}{{ turn.content }}|{% endfor %}"
    )
    text = prompt_text(template, chat("system", "user", "assistant", "system", "user"))
    assert text == "user: s0 u1|assistant: a2|user: s3\n\nu4|"


DESCRIBES_TOOLS = (
    "system: {{ messages[0].content if messages[0].role == 'system' }}"
    "{% if tools and '/override' not in messages[0].content %}"
    "{{ tools | map(attribute='function.name') | join(' ') }} go in <tool_call>{% endif %}|"
    "{% for turn in messages if turn.role != 'system' %}"
    "{{ turn.role | replace('tool', 'user') }}: {{ turn.content }}|{% endfor %}"
)
"""As SmolLM3's: it lists the tools, reads one system turn, and never writes a turn's calls."""


def test_a_template_that_only_lists_the_tools_does_so_and_we_write_the_calls():
    messages = chat("system", "developer") + HISTORY
    system, _, calls, *results, _ = prompt_text(DESCRIBES_TOOLS, messages, tools=TOOLS).split("|")
    assert system == "system: s0\n\nd1weather add go in <tool_call>"
    assert calls.endswith('\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>')
    assert results == ["user: -3", "user: 8"]


def test_tools_that_a_template_drops_from_one_chat_are_listed_by_us():
    messages = [turn("system", "/override"), *chat("user")]
    assert '"maxLength": 12' in prompt_text(DESCRIBES_TOOLS, messages, tools=TOOLS)


def test_a_tool_needs_no_description_even_if_the_template_reads_one():
    template = TEMPLATES["mistral"].replace("function.description", "function.description + '!'")
    text = prompt_text(template, chat("user"), tools=[{"function": {"name": "now"}}])
    assert text == "!. user: u0|"


@pytest.mark.parametrize("given", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_in_the_history_reaches_the_key_that_the_template_reads(given, read):
    reply = turn("assistant", "So.", reasoning_content=None) | {given: "Hm"}
    assert prompt_text("{{ messages[1]." + read + " }}", [*chat("user"), reply]) == "Hm"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("content if content is string else content | map(attribute='text') | join", "ab"),
        ("content", "a\nb"),
        ("content if content is string else content[0].text", "a\nb"),
    ],
)
def test_text_parts_are_joined_by_the_template_if_it_writes_them_all(written, expected):
    parts = [{"type": "text", "text": text} for text in "ab"]
    template = "{% set content = messages[0].content %}{{ " + written + " }}"
    assert prompt_text(template, [turn("user", parts)]) == expected


def test_a_call_that_was_cut_short_reaches_a_template_that_lists_its_arguments():
    cut = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Os'}}
    turns = [*chat("user"), turn("assistant", None, tool_calls=[cut]), turn("tool", "Bad JSON")]
    assert '\n{"city": "Os\n</parameter>' in prompt_text(XML, turns, tools=TOOLS)


def test_an_empty_reply_is_left_out_for_a_template_that_refuses_it():
    template = PLAIN.replace("turn.content", "turn.content or raise_exception('empty')")
    turns = [turn("user", "Hi"), turn("assistant", ""), turn("user", "Well?")]
    assert prompt_text(template, turns) == "user: Hi\n\nWell?|"


def test_tools_that_a_template_fails_on_are_listed_in_the_system_turn():
    """As Hermes's does, it also fails without a list of tools."""
    check = "{% for tool in tools %}{{ raise_exception('type') if tool.function.name == 'add' }}"
    text = prompt_text(check + "{% endfor %}" + TEMPLATES["qwen"], chat("user"), tools=TOOLS)
    assert text.startswith("system: You can call these tools") and '"name": "add"' in text
