"""Two turns with a tool over HTTP, in each family's format. The model follows a script."""

import dataclasses
import json

import pytest

from tests.chats import turn
from tests.family_chats import (
    ARGUMENTS,
    BEFORE_ANSWER,
    CALLS,
    FAMILIES,
    THINKS,
    THOUGHT,
    TRIP,
    speaking,
)
from tests.serving.live import in_a_thread
from tidar_jax.engine.grammars.constraint import Constraint
from tidar_jax.engine.grammars.matchers import new_matcher
from tidar_jax.engine.grammars.vocabulary import vocabulary_of
from tidar_jax.engine.prepare import make_request
from tidar_jax.text.grammars import from_lark


def scripted(script):
    """Replaces a request's grammar with one that allows only the tokens of `script[0]`."""

    def make(model, prompt, options, *rest):
        options = options.model_copy(update={"min_tokens": 1})  # so that the step takes a mask
        request, vocabulary = make_request(model, prompt, options, *rest), vocabulary_of(model)
        tokens = " ".join(f"<[{token}]>" for token in model.tokenizer.encode(script[0]))
        matcher = new_matcher(vocabulary, [from_lark(f"start: {tokens}")])
        return dataclasses.replace(request, grammar=Constraint(matcher, vocabulary))

    return make


@pytest.mark.thorough
@pytest.mark.parametrize("family", FAMILIES)
def test_a_client_gets_reasoning_a_call_and_then_an_answer(joint_model, monkeypatch, family):
    model, script = speaking(joint_model, FAMILIES[family]), [THINKS[family] + CALLS[family]]
    monkeypatch.setattr("tidar_jax.serving.apis.call.make_request", scripted(script))
    chat = [turn("user", "Plan it")]
    asked = {"model": "tiny", "messages": chat, "tools": [TRIP]}
    with in_a_thread(model) as server:
        completions = server.client.chat.completions
        [whole] = completions.create(**asked).choices
        with completions.stream(**asked) as stream:
            [streamed] = stream.get_final_completion().choices
        for choice in (whole, streamed):
            [call] = choice.message.tool_calls
            assert (choice.message.reasoning_content, choice.finish_reason) == (
                THOUGHT,
                "tool_calls",
            )
            assert not choice.message.content and json.loads(call.function.arguments) == ARGUMENTS

        tools = [{"type": "function", **TRIP["function"]}]
        with server.client.responses.stream(model="tiny", input=chat, tools=tools) as stream:
            thought, called = stream.get_final_response().output
        assert (thought.content[0].text, called.arguments) == (THOUGHT, call.function.arguments)

        chat += [whole.message.model_dump(), turn("tool", "Booked", tool_call_id=call.id)]
        ids = json.loads(server.ask("/tokenize", asked)[1])["tokens"]
        prompt = model.tokenizer.decode(ids, special_tokens=True)
        script[0] = THINKS[family] + BEFORE_ANSWER[family] + "All set."
        [answer] = completions.create(model="tiny", messages=chat).choices
    assert prompt.index("Plan it") < prompt.rindex("plan.trip(" if family == "lfm" else "plan.trip")
    assert "Booked" in prompt
    assert (answer.message.reasoning_content, answer.message.content) == (THOUGHT, "All set.")
