"""Fine-tuning data in its usual shapes, and which of its tokens are scored."""

import dataclasses
import json

import pytest
import tokenizers

from tests.chats import TEMPLATES, TOOLS
from tests.engine.test_lowering import LLAMA_8B
from tidar_jax.data import prepared, showing
from tidar_jax.data.documents import Document
from tidar_jax.data.encoding import turn_end
from tidar_jax.data.packing import pack
from tidar_jax.data.prepared import RowLimits
from tidar_jax.data.read_stats import ReadStats
from tidar_jax.data.sources import Source, read_prompts
from tidar_jax.errors import UsageError
from tidar_jax.files import write_log
from tidar_jax.text.tokenizer import train_tokenizer
from tidar_jax.training.distillation.prompts import tokens_of

BYTES, END = train_tokenizer([], 257), "<|endoftext|>"
ASKED, ANSWERED = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
CLEAN = f"user:\nWhy?\nassistant:\n⟦So.{END}⟧\n"


@pytest.fixture
def shown(tmp_path):
    def show(*rows, tokenizer=BYTES, seq_len=2000, stats=None):
        write_log(path := tmp_path / "a.jsonl", list(rows))
        source, stats = Source(source=str(path)), stats or ReadStats()
        packed = pack(prepared.encoded(source, tokenizer, [0], RowLimits(seq_len), stats), seq_len)
        return [text for row in packed for text in showing.documents_in(row, tokenizer)]

    return show


def with_template(template):
    return dataclasses.replace(BYTES, chat_template=template)


def parts(turn):
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWERED]},
        {"messages": json.dumps([ASKED, ANSWERED])},
        {"messages": [ASKED | {"role": "Human"}, ANSWERED | {"role": "gpt"}]},
        {"messages": [parts(ASKED), parts(ANSWERED) | {"tool_calls": None, "weight": None}]},
        {"messages": [], "conversations": [{"from": "human", "value": "Why?"}, ANSWERED]},
        {"Instruction": "Why?", "input": "", "output": "So.", "text": "all of it"},
        {"prompt": json.dumps([ASKED]), "completion": json.dumps([ANSWERED])},
        {"instruction": "Why?", "context": None, "response": "So."},
        {"prompt": [ASKED], "completion": [ANSWERED]},
        {"prompt": [ASKED], "completion": "So."},
        {"messages": [ASKED], "response": "So."},
        {"messages": [ASKED, ANSWERED | {"content": None, "refusal": "So."}]},
        {"messages": [ASKED, ANSWERED | {"content": [{"type": "refusal", "refusal": "So."}]}]},
    ],
)
def test_every_shape_of_one_chat_gives_the_same_tokens(shown, tmp_path, row):
    assert shown(row) == [CLEAN]
    [prompt] = read_prompts(Source(source=str(tmp_path / "a.jsonl")))
    assert BYTES.encode(with_template(TEMPLATES["no tools"]).render_chat(prompt.content)) == (
        BYTES.encode("user: Why?|")
    )


def test_an_alpaca_row_keeps_its_input_system_and_history(shown):
    row = {
        "instruction": "Add",
        "input": "1 2",
        "output": "3",
        "system": "Be",
        "history": [["a", "b"]],
    }
    assert shown(row) == [
        f"system:\nBe\nuser:\na\nassistant:\n⟦b{END}⟧\nuser:\nAdd\n\n1 2\nassistant:\n⟦3{END}⟧\n"
    ]


def test_a_turn_of_weight_0_and_a_completions_prompt_are_not_scored(shown):
    wrong = ANSWERED | {"content": "No.", "weight": 0}
    chat = {"messages": [ASKED, wrong, ASKED, ANSWERED | {"weight": 1}]}
    assert shown(chat, {"prompt": "Hot is", "completion": " not cold."}) == [
        f"user:\nWhy?\nassistant:\nNo.{END}\n{CLEAN}",
        f"Hot is⟦ not cold.{END}⟧",
    ]


def test_a_completion_keeps_its_system_turn_and_may_look_like_a_chat(shown, tmp_path):
    flights = '[{"from": "SFO", "to": "JFK"}]'
    rows = [{"system": "Be", "prompt": "Why?", "response": "So."}]
    assert shown(*rows, {"prompt": "Flights:", "completion": flights}) == [
        f"system:\nBe\n{CLEAN}",
        f"Flights:⟦{flights}{END}⟧",
    ]
    prompt = next(read_prompts(Source(source=str(tmp_path / "a.jsonl"))))
    assert prompt.content == [{"role": "system", "content": "Be"}, ASKED]


def test_a_tools_result_reaches_a_template_that_knows_no_such_role(shown):
    two_roles = "{% for m in messages if m.role != 'tool' %}{{ m.content }}|{% endfor %}"
    turns = [ASKED, ANSWERED, {"from": "observation", "value": "Rain"}, ANSWERED]
    [text] = shown({"conversations": turns}, tokenizer=with_template(two_roles))
    assert "Rain" in text.split("⟧")[1].partition("⟦")[0]


def test_a_model_with_no_template_gets_a_chats_prompt_in_the_plain_one():
    prompt = tokens_of(Document("", "prompt", [ASKED]), BYTES, LLAMA_8B, 99)
    assert BYTES.decode(prompt) == CLEAN.partition("⟦")[0]


def test_a_skipped_table_is_reported_again_when_the_rows_come_from_the_cache(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("Once")
    (tmp_path / "b.csv").write_text("question,answer\nWhy?,So.\n")
    for _ in range(2):
        caplog.clear()
        counts = prepared.prepare(Source(source=str(tmp_path)), BYTES, [0], RowLimits(8)).counts
        prepared.log_counts(counts)
        assert "b.csv" in caplog.text


@pytest.mark.parametrize("form", TEMPLATES)
@pytest.mark.parametrize("content", ["", None])
def test_a_whole_tool_call_is_scored_and_its_result_is_not(shown, form, content):
    call = {"id": "c1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    calling = {"role": "assistant", "content": content, "tool_calls": [call]}
    turns = [ASKED, calling, {"role": "tool", "tool_call_id": "c1", "content": "Rain"}, ANSWERED]
    template = TEMPLATES[form] + "{{ 'assistant: ' if add_generation_prompt }}"
    [text] = shown({"messages": turns, "tools": TOOLS}, tokenizer=with_template(template))
    first, second = (piece.partition("⟧")[0] for piece in text.split("⟦")[1:])
    assert "The weather" in text.partition("⟦")[0] and second == "So.|"
    assert "weather" in first and '{"city": "Oslo"}' in first and first.endswith("|")
    assert "Rain" in text and "Rain" not in first and "assistant" not in first


def test_a_template_renders_calls_in_its_format_even_if_it_is_unknown(shown):
    template = (
        "{% for tool in tools %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
        "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.name }}"
        "({{ call.function.arguments.x }}){% endfor %}|{% endfor %}"
    )
    call = {"function": {"name": "add", "arguments": '{"x": 7}'}}
    row = {"messages": [ASKED, {"role": "assistant", "tool_calls": [call]}], "tools": TOOLS}
    assert shown(row, tokenizer=with_template(template)) == ["weather add Why?|⟦add(7)|⟧"]
    assert turn_end(with_template(template)) is None


def test_a_template_that_moves_the_system_turn_still_scores_only_replies(shown):
    moving = (
        "{% for m in messages %}{% if m.role == 'user' %}["
        "{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}]"
        "{% elif m.role == 'assistant' %}{{ m.content }}|{% endif %}{% endfor %}"
    )
    turns = [
        {"role": "system", "content": "Be"},
        ASKED | {"content": "Why?\n"},
        ANSWERED,
        ASKED,
        ANSWERED,
    ]
    [text] = shown({"messages": turns}, tokenizer=with_template(moving))
    assert text == "[Why?\n]⟦So.|⟧[BeWhy?]⟦So.|⟧"
    with pytest.raises(UsageError, match="leaves out turns of the role 'narrator'"):
        shown(
            {"messages": [ASKED | {"role": "narrator"}, ANSWERED]}, tokenizer=with_template(moving)
        )


def test_a_text_that_contains_its_start_or_end_token_gets_no_second(shown):
    backend = tokenizers.Tokenizer.from_str(BYTES.backend.to_str())
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 257)]
    )
    tokenizer = dataclasses.replace(BYTES, backend=backend)
    rows = [{"text": "a"}, {"text": f"<s>a{END}\n"}, {"prompt": "<s>", "completion": f"a{END}"}]
    assert shown(*rows, tokenizer=tokenizer) == [f"<s>⟦a{END}⟧"] * 3


def test_a_long_chat_is_truncated_and_keeps_its_question(shown):
    long_reply = {"messages": [ASKED, ANSWERED | {"content": "x" * 99}]}
    long_question = {"messages": [ASKED | {"content": "x" * 99}, ANSWERED]}
    rows = [long_reply, long_question, {"messages": [ASKED]}, {"text": " "}]
    assert shown(*rows, seq_len=25, stats=(stats := ReadStats())) == [
        "user:\nWhy?\nassistant:\n⟦xxx⟧"
    ]
    assert stats.cut_short == 1 and list(stats.left_out.values()) == [1, 1, 1]


def test_the_token_that_closes_a_turn_is_found_if_it_is_an_added_token():
    assert turn_end(BYTES) == 0 and turn_end(with_template(TEMPLATES["no tools"])) is None


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASKED, ANSWERED | {"weight": 0.5}]}, "weight is 0 or 1"),
        ({"messages": [ASKED | {"content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": "[{"}, "'messages' is not valid JSON"),
        ({"messages": [ASKED], "tools": 5}, "'tools' must be a list"),
        ({"messages": [ASKED], "tools": [{"function": "add"}]}, "'tools' must be a list"),
        ({"messages": [ASKED, ANSWERED | {"thinking": ["Hm"]}]}, "thinking: must be text"),
        ({"completion": "So."}, "needs a 'prompt'"),
        ({"instruction": "Why?", "output": "So.", "history": ["a"]}, "'history' must be"),
    ],
)
def test_a_bad_row_is_reported_with_its_location(shown, row, cause):
    with pytest.raises(UsageError, match=f"line 1.*{cause}"):
        shown(row)


def test_an_unknown_role_is_reported_once(shown, caplog):
    shown(*[{"messages": [ASKED, ANSWERED | {"role": "gpt."}, ASKED, ANSWERED]}] * 2)
    assert caplog.text.count("the role 'gpt.'") == 1


def test_a_control_character_is_shown_escaped(shown):
    assert shown({"text": "a\x1b[2J"}) == [f"a⟦\\x1b[2J{END}⟧"]
