"""Small chat templates in each form of tool call, and a model that has their markers."""

import dataclasses
import functools

from tidar_jax.data.sources import Source, read_documents
from tidar_jax.text.tokenizer import train_tokenizer
from tidar_jax.text.tools import MARKERS

LISTED = "{% for tool in tools or [] %}{{ tool.function.description }}. {% endfor %}"


def _template(call, calls="%s", check=""):
    each = calls % ("{% for call in turn.tool_calls %}" + call + "{% endfor %}")
    turn = "{{ turn.role }}: {{ turn.content }}{% if 'tool_calls' in turn %}" + check + each
    return LISTED + "{% for turn in messages %}" + turn + "{% endif %}|{% endfor %}"


SHORT_IDS = "{{ raise_exception('id') if turn.tool_calls[0].id | length != 9 }}"
TEMPLATES = {
    "qwen": _template("<tool_call>\n{{ call.function | tojson }}\n</tool_call>"),
    "llama": _template(
        '{"name": "{{ call.function.name }}", '
        '"parameters": {{ call.function.arguments | tojson }}}',
        check="{{ raise_exception('one call') if turn.tool_calls | length > 1 }}",
    ),
    "mistral": _template(
        '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ ", " if not loop.last }}',
        calls="[TOOL_CALLS][%s]",
        check=SHORT_IDS,
    ),
    "mistral named": _template(
        "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}",
        check=SHORT_IDS,
    ),
    "no tools": "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}|{% endfor %}",
}
GRANITE = "{{ 'Call with <|tool_call|>. ' if tools }}" + LISTED + TEMPLATES["no tools"]
THINKING = TEMPLATES["qwen"] + "{{ '<think></think>' if enable_thinking is false }}{{ opener }}"

CHATML = r"""
{%- if tools or documents %}{{ '<|im_start|>system\n' ~ (tools or documents) | tojson }}
    {{- '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' ~ m.role ~ (' ' ~ m.name if m.name else '') ~ '\n' }}
    {%- if m.reasoning_content and loop.last %}
        {{- '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' ~ m.content }}
    {%- elif m.role == 'tool' %}{{ '<tool_response>' ~ m.content ~ '</tool_response>' }}
    {%- elif m.content is not string %}{{ m.content | map(attribute='text') | join }}
    {%- elif m.role == 'assistant' and messages[loop.index:] | selectattr('role', 'eq', 'assistant')
        | list %}{{ m.content.split('</think>')[-1] }}
    {%- else %}{{ m.content }}{% endif %}
    {%- for call in m.tool_calls %}{{ '<tool_call>\n' ~ call.function | tojson ~ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
"""It writes every part of a chat, joins text parts, and cuts the reasoning of earlier replies."""


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"The {name}", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("weather", city={"type": "string", "maxLength": 12}),
    tool("add", numbers={"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2}),
]


@functools.cache
def _tokenizer(size, special):
    markers = [*MARKERS, "<think>", "</think>"] if special else []
    stories = (story.content for story in read_documents(Source(source="builtin:stories")))
    tokenizer = train_tokenizer(stories, size - len(markers))
    tokenizer.backend.add_special_tokens(markers)
    return tokenizer


def with_template(model, template, special=True):
    """The markers are special tokens, in the place of the rarest words, or else plain text."""
    tokenizer = _tokenizer(model.params.config.vocab_size, special)
    tokenizer = dataclasses.replace(tokenizer, chat_template=template)
    return dataclasses.replace(model, tokenizer=tokenizer)
