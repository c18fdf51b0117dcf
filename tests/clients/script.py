"""A real server whose tiny model follows a script, since it could not choose a tool.

Each request is still translated and rendered, its tools' grammar is compiled, and the engine
decodes the reply, whose calls are validated against the client's own schemas.
"""

import contextlib
import dataclasses
import json

import pytest

from tests.chats import with_template
from tests.serving.live import in_a_thread
from tidar_jax.engine.grammars.constraint import Constraint
from tidar_jax.engine.grammars.matchers import new_matcher
from tidar_jax.engine.grammars.vocabulary import vocabulary_of
from tidar_jax.engine.prepare import make_request
from tidar_jax.text.grammars import from_lark

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}. {% endfor %}"
    "{% for turn in messages %}{{ turn.role }}: "
    "{{ '<think>' ~ turn.reasoning_content ~ '</think>' if turn.reasoning_content }}"
    "{{ turn.content }}{% for call in turn.tool_calls %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}|{% endfor %}"
    "{% if add_generation_prompt %}assistant: "
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
"""It shows every part of a chat, and of the tools only their names, to keep prompts short."""
QUESTION, THOUGHT, REMARK = "Is it cold in Oslo?", "I should look.", "One moment."
RESULT, ANSWER = "snow and wind", "Yes, it snows."


def call_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chat_model(model):
    return with_template(model, TEMPLATE)


class Script:
    """Stands in for `make_request`, and keeps the prompts that the model reads."""

    def __init__(self):
        self.prompts, self.requests = [], []
        self.says(ANSWER)

    def says(self, text):
        self._reply_to = lambda prompt: text

    def calls(self, name="get_weather", **arguments):
        """The model thinks and calls the tool, and answers once it has read the result."""
        self._first = f"<think>{THOUGHT}</think>{REMARK}"
        self._call = call_text(name, **arguments or {"city": "Oslo"})
        self._reply_to = lambda prompt: ANSWER if RESULT in prompt else self._first + self._call

    def assert_the_model_read_both_turns(self, *, with_thought=True):
        """The last prompt has the question, the model's whole first reply, and the result."""
        first = self._first if with_thought else REMARK
        before, reply, after = self.prompts[-1].partition(f"assistant: {first}{self._call}|tool: ")
        assert reply and QUESTION in before and RESULT in after, self.prompts[-1][-2000:]

    def __call__(self, model, prompt, options, *rest):
        options = options.model_copy(update={"min_tokens": 1})  # so that the step takes a mask
        request, vocabulary = make_request(model, prompt, options, *rest), vocabulary_of(model)
        self.requests.append(request)
        self.prompts.append(
            text := model.tokenizer.decode(request.prompt.tolist(), special_tokens=True)
        )
        tokens = " ".join(f"<[{token}]>" for token in model.tokenizer.encode(self._reply_to(text)))
        matcher = new_matcher(vocabulary, [from_lark(f"start: {tokens}")])
        return dataclasses.replace(request, grammar=Constraint(matcher, vocabulary))


@contextlib.contextmanager
def scripted_server(model, flags=""):
    """Yields the server, which is named `local`, and its script."""
    with (
        in_a_thread(chat_model(model), f"--served-name local {flags}") as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("tidar_jax.serving.apis.call.make_request", script := Script())
        yield server, script
