"""The Messages API over HTTP, read by Anthropic's SDK. The model follows a script."""

import json
import re

import anthropic
import pytest

from tests.chats import turn
from tests.clients.request_shapes import CITY
from tests.clients.script import (
    ANSWER,
    QUESTION,
    REMARK,
    RESULT,
    THOUGHT,
    call_text,
    scripted_server,
)
from tests.serving.live import KEY, break_steps_of

CHAT = [turn("user", QUESTION)]
TOOLS = [{"name": "get_weather", "input_schema": CITY}]
ASKED = {"model": "local", "max_tokens": 200, "messages": CHAT}
BLOCK = "content_block_start (content_block_delta )+content_block_stop "


@pytest.fixture(scope="module")
def served(joint_model):
    with scripted_server(joint_model, f"--api-key {KEY}") as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    url, direct = (
        f"http://127.0.0.1:{served[0].port}",
        anthropic.DefaultHttpxClient(trust_env=False),
    )
    with anthropic.Anthropic(
        base_url=url, api_key=KEY, max_retries=0, http_client=direct
    ) as client:
        yield client


@pytest.fixture
def script(served):
    served[1].says(ANSWER)
    return served[1]


def blocks_of(message):
    return [block.model_dump(exclude_none=True) for block in message.content]


def both_ways(client, **fields):
    """The whole reply, which must fit the SDK's model and equal what it makes of the stream."""
    raw = client.messages.with_raw_response.create(**ASKED | fields)
    whole = anthropic.types.Message.model_validate(raw.http_response.json())
    with client.messages.stream(**ASKED | fields) as stream:
        order = " ".join(e.type for e in stream if e.type.startswith(("message", "content_block")))
        streamed = stream.get_final_message()
    assert re.fullmatch(f"message_start ({BLOCK})*message_delta message_stop", order)
    assert blocks_of(streamed) == blocks_of(whole)
    assert (streamed.stop_reason, streamed.stop_sequence, streamed.usage.output_tokens) == (
        whole.stop_reason,
        whole.stop_sequence,
        whole.usage.output_tokens,
    )
    return whole


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_and_a_call_make_the_round_trip(client, script, display):
    script.calls()
    thinking = {"type": "enabled", "budget_tokens": 1024, "display": display}
    reply = both_ways(client, tools=TOOLS, thinking=thinking)
    thought, remark, call = reply.content
    assert thought.thinking == (THOUGHT if display == "summarized" else "") and thought.signature
    assert (remark.text, call.name, call.input) == (REMARK, "get_weather", {"city": "Oslo"})
    assert reply.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    chat = [*CHAT, turn("assistant", reply.content), turn("user", [result])]
    answer = client.messages.create(**ASKED | {"messages": chat}, tools=TOOLS)
    assert (blocks_of(answer), answer.stop_reason) == (
        [{"type": "text", "text": ANSWER}],
        "end_turn",
    )
    script.assert_the_model_read_both_turns()


@pytest.mark.thorough
def test_each_of_several_calls_is_a_block(client, script):
    script.says("\n".join(call_text("get_weather", city=city) for city in ("Oslo", "Rome")))
    first, second = both_ways(client, tools=TOOLS).content
    assert [first.input, second.input] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert first.id != second.id


@pytest.mark.thorough
def test_a_truncated_call_is_not_reported_as_one_to_run(client, script):
    script.says(call_text("get_weather", city="Oslo " * 40))
    reply = both_ways(client, tools=TOOLS, max_tokens=60)
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {})


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({"stop_sequences": ["never", "ws.", " sno"]}, "Yes, it", "stop_sequence", " sno"),
        ({"stop_sequences": ["never"]}, ANSWER, "end_turn", None),
        ({"max_tokens": 1}, "Y", "max_tokens", None),
        ({"max_tokens": 0}, "", "max_tokens", None),
    ],
)
def test_why_a_reply_ended(client, script, fields, text, reason, sequence):
    reply = both_ways(client, **fields)
    assert "".join(block.text for block in reply.content) == text
    assert (reply.stop_reason, reply.stop_sequence) == (reason, sequence)


@pytest.mark.thorough
def test_the_end_of_the_context_and_a_prompt_that_fills_it(client, script, joint_model):
    context, empty = joint_model.params.config.context_len, [turn("user", "~")]
    room = context - client.messages.count_tokens(model="local", messages=empty).input_tokens
    reply = client.messages.create(**ASKED | {"messages": [turn("user", "~" * (room - 1))]})
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 2)

    overlong = {"messages": [turn("user", "~" * (room + 1))]}
    assert client.messages.count_tokens(model="local", **overlong).input_tokens == context
    with pytest.raises(anthropic.BadRequestError) as refused:
        client.messages.create(**ASKED | overlong, stream=True)
    message = f"prompt is too long: {context} tokens > {context - 1} maximum"
    assert refused.value.body["error"] == {"type": "invalid_request_error", "message": message}


def test_the_usage_adds_up_to_the_counted_prompt(client, script):
    prompt = {"system": "Count these words. " * 6, "tools": TOOLS}
    counted = client.messages.count_tokens(model="local", messages=CHAT, **prompt).input_tokens
    cold = client.messages.create(**ASKED | prompt | {"max_tokens": 0}).usage
    with client.messages.stream(**ASKED | prompt) as stream:
        events = list(stream)
    warm = events[-1].message.usage
    assert counted == len(script.requests[-1].prompt)
    assert (cold.input_tokens, cold.cache_read_input_tokens, cold.output_tokens) == (counted, 0, 0)
    assert 0 < warm.input_tokens == counted - warm.cache_read_input_tokens < 32
    assert 0 < events[-2].usage.drafting["steps"] <= warm.output_tokens


@pytest.mark.parametrize(
    ("fields", "key", "status", "kind"),
    [
        ({}, "wrong", 401, "authentication_error"),
        ({"model": "claude"}, KEY, 404, "not_found_error"),
        ({"max_tokens": -1}, KEY, 400, "invalid_request_error"),
    ],
)
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_errors_have_anthropics_shape(served, path, fields, key, status, kind):
    got, text = served[0].ask(path, ASKED | fields, key="", headers={"x-api-key": key})
    assert (got, anthropic.types.ErrorResponse(**json.loads(text)).error.type) == (status, kind)


@pytest.mark.thorough
def test_a_failure_in_mid_stream_is_an_event_that_the_sdk_raises(client, script, monkeypatch):
    break_steps_of([], monkeypatch, RuntimeError("secret"))
    with pytest.raises(anthropic.APIStatusError) as failed:
        list(client.messages.create(**ASKED, stream=True))
    assert failed.value.body["error"]["type"] == "api_error" and "secret" not in str(failed.value)


@pytest.mark.thorough
def test_the_sdk_sends_the_whole_chat_once_its_thread_is_refused(client, script):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        return RESULT

    script.calls()
    [answer] = client.beta.messages.tool_runner(**ASKED, tools=[get_weather]).until_done().content
    assert answer.text == ANSWER
    script.assert_the_model_read_both_turns()
