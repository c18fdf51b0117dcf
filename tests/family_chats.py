"""Small templates in the chat formats of gpt-oss, Gemma 4, LFM2 and Qwen3.5, with replies in each.

They have the quirks of the published ones, which tests/text/test_published_templates.py runs.
"""

import dataclasses
import functools
import json

from tests.chats import LISTED, tool, turn
from tidar_jax.data.sources import Source, read_documents
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request
from tidar_jax.text import markers
from tidar_jax.text.tokenizer import train_tokenizer

HARMONY = (
    "{% for tool in tools or [] %}{% for value in tool.function.parameters.properties.values() %}"
    "{{ 'default: ' + value.default if value.enum and value.default is defined }}"
    "{% endfor %}{% endfor %}"
    "<|start|>system<|message|>{{ reasoning_effort or 'medium' }}. " + LISTED + "<|end|>"
    "{% set latest = namespace() %}{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('text and reasoning') if m.content and m.thinking }}"
    "{% set latest.call = m.tool_calls[0].function %}{% if m.thinking or m.content %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>"
    "{% endif %}<|start|>assistant to=functions.{{ latest.call.name }}<|channel|>commentary json"
    "<|message|>{{ latest.call.arguments | tojson }}<|call|>{% else %}"
    "<|start|>{{ 'functions.' ~ latest.call.name if m.role == 'tool' else m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
GEMMA = (
    LISTED
    + r"""
{%- for m in messages %}{% set goes_on = not loop.first and loop.previtem.role == 'tool' %}
    {%- if m.role == 'tool' %}
        {{- '<|tool_response>' ~ m.name ~ ':<|"|>' ~ m.content ~ '<|"|><tool_response|>' }}
        {{- '<turn|>\n' if loop.last and loop.previtem.tool_calls and loop.previtem.content }}
    {%- else %}{{ '' if goes_on else '<|turn>' ~ m.role ~ '\n' }}{{ m.content }}
        {%- for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{}<tool_call|>
        {%- else %}{{ '<turn|>\n' }}{% endfor %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}{{ '<|turn>model\n' }}
    {{- '<|channel>thought\n<channel|>' if enable_thinking is false }}
{%- elif add_generation_prompt and enable_thinking %}{{ '<|channel>thought\n' }}{% endif %}"""
)
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}CALLS<|im_end|>{% endfor %}"
)
OPENER = "{{ '<|im_start|>assistant: <think>\n' if add_generation_prompt }}"
LFM = "{% if tools %}List of tools: [" + LISTED + "]{% endif %}" + TURNS.replace("CALLS", "")
"""Like the first of LFM2's, it leaves the calls out."""
QWEN_CALLS = (
    "{% for call in m.tool_calls %}<tool_call>\n<function={{ call.function.name }}>\n</function>"
    "\n</tool_call>{% endfor %}"
)
FAMILIES = {
    "gpt-oss": HARMONY,
    "gemma": GEMMA,
    "lfm": LFM + "{# </think> #}",
    "qwen": LISTED + TURNS.replace("CALLS", QWEN_CALLS) + OPENER,
}

TRIP = tool(
    "plan.trip",
    city={"type": "string"},
    days={"type": "array", "items": {"type": "number"}},
    extras={"type": "object"},
    paid={"type": "boolean"},
)
ARGUMENTS = {
    "city": 'K\'ö "l\\n"\n}), <',
    "days": [1, -2.5],
    "extras": {"by rail": ["1", None, {}]},
    "paid": True,
}
THOUGHT = "Ask {them}.\n\nThen <b>go</b>."
NEXT = "<|end|><|start|>assistant"
THINKS = {
    "gpt-oss": f"<|channel|>analysis<|message|>{THOUGHT}{NEXT}",
    "gemma": f"<|channel>thought\n{THOUGHT}\n<channel|>",
    "lfm": f"<think>{THOUGHT}</think>",
    "qwen": f"{THOUGHT}\n</think>\n\n",
}
BEFORE_ANSWER = dict.fromkeys(FAMILIES, "") | {"gpt-oss": "<|channel|>final<|message|>"}
CALLS = {
    "gpt-oss": "<|channel|>commentary to=functions.plan.trip <|constrain|>json<|message|>"
    + json.dumps(ARGUMENTS, separators=(",", ":")),
    "gemma": f'<|tool_call>call:plan.trip{{city:<|"|>{ARGUMENTS["city"]}<|"|>,days:[1,-2.5],'
    'extras:{by rail:[<|"|>1<|"|>,null,{}]},paid:true}<tool_call|>',
    "lfm": "<|tool_call_start|>[plan.trip("
    + ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items())
    + ")]<|tool_call_end|>",
    "qwen": f"<tool_call>\n<function=plan.trip>\n<parameter=city>\n{ARGUMENTS['city']}\n"
    "</parameter>\n<parameter=days>\n[1, -2.5]\n</parameter>\n<parameter=extras>\n"
    f"{json.dumps(ARGUMENTS['extras'])}\n</parameter>\n<parameter=paid>\nTrue\n</parameter>\n"
    "</function>\n</tool_call>",
}

ALWAYS_SPECIAL = (
    *("<|return|>", "<|call|>", "<|turn>", "<turn|>", "<|im_start|>", "<|im_end|>"),
    *("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"),
)
MARKERS = (
    *("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|think|>"),
    *("<|tool_response>", "<tool_response|>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
)


@functools.cache
def _tokenizer(size, special):
    stories = (story.content for story in read_documents(Source(source="builtin:stories")))
    tokenizer = train_tokenizer(stories, size - len(MARKERS) - len(ALWAYS_SPECIAL))
    backend = tokenizer.backend
    backend.add_special_tokens(list(ALWAYS_SPECIAL))
    (backend.add_special_tokens if special else backend.add_tokens)(list(MARKERS))
    return tokenizer


def speaking(model, template, special=True):
    """The model with every family's markers. GGUF files flag fewer of them as special."""
    tokenizer = _tokenizer(model.params.config.vocab_size, special)
    ends = markers.end_tokens(tokenizer.backend.token_to_id, lambda _: True)
    tokenizer = dataclasses.replace(tokenizer, chat_template=template)
    return dataclasses.replace(model.with_config(end_tokens=tuple(ends)), tokenizer=tokenizer)


def banned_markers(model, reply):
    """The added tokens of a reply that calls `TRIP`, where the grammar's mask lacks them."""
    options = DecodeOptions(tools=[TRIP], tool_choice="required", reasoning_effort="low")
    constraint = make_request(model, [turn("user", "Go")], options, 0).grammar
    added, banned = model.tokenizer.backend.get_added_tokens_decoder(), []
    for token in model.tokenizer.encode(reply, add_special_tokens=False):
        if token in added and not constraint.mask()[token // 32] >> token % 32 & 1:
            banned.append(added[token].content)
        constraint.advance([token])
    return banned


def parsed_calls(completion):
    functions = (call["function"] for call in completion.tool_calls or [])
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
