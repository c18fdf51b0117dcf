"""Stored responses, overlong prompts, `suffix` and draft counts, over HTTP."""

import dataclasses
import json

import openai
import pytest

from tests.chats import TEMPLATES, turn, with_template
from tests.serving.live import in_a_thread
from tidar_jax import decode
from tidar_jax.serving import exchange, transport
from tidar_jax.serving.replicas import Replicas

pytestmark = pytest.mark.thorough
CONTEXT = 280
CHAT = [turn("user", "Mina had")]
LONG = [
    turn("system", "Otto"),
    *[turn("user", "a kite " * 9), turn("assistant", "Yes")] * 20,
    *CHAT,
]


@pytest.fixture(scope="module")
def model(joint_model):
    model = with_template(joint_model, TEMPLATES["qwen"])
    text = model.tokenizer.backend.to_str()
    for old, new in zip(("[TOOL_CALLS]", "[ARGS]"), ("[PREFIX]", "[SUFFIX]"), strict=True):
        text = text.replace(old, new)
    backend = type(model.tokenizer.backend).from_str(text)
    model = dataclasses.replace(
        model, tokenizer=dataclasses.replace(model.tokenizer, backend=backend)
    )
    return model.with_config(context_len=CONTEXT, end_tokens=())


@pytest.fixture(scope="module")
def server(model):
    with in_a_thread(model, "--max-new-tokens 6 --mode ar") as server:
        yield server


def test_a_conversation_continues_from_a_stored_response(server):
    responses, question = server.client.responses, turn("user", "And")
    first = responses.create(input=CHAT, instructions="Otto")
    assert responses.retrieve(first.id) == first
    whole = responses.create(input=[*CHAT, turn("assistant", first.output_text), question])
    chained = responses.create(input=[question], previous_response_id=first.id)
    reference = {"type": "item_reference", "id": first.output[0].id}
    referring = responses.create(input=[*CHAT, reference, question])
    for response in (chained, referring):
        assert response.output_text == whole.output_text
        assert response.usage.input_tokens == whole.usage.input_tokens

    responses.delete(first.id)
    counts = [
        responses.input_tokens.count(input=[question], previous_response_id=last.id).input_tokens
        for last in (whole, chained)
    ]
    assert counts[0] == counts[1] > whole.usage.total_tokens
    for gone in (first, responses.create(input=CHAT, store=False)):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)


def test_to_another_caller_a_response_is_one_that_does_not_exist(server):
    *_, last = server.client.responses.create(
        input=CHAT, stream=True, extra_body={"cache_salt": "a"}
    )
    stored = last.response

    def attempts(key, salt):
        bodies = [{"previous_response_id": stored.id}, {"input": [{"id": stored.output[0].id}]}]
        path, asked = (
            f"/v1/responses/{stored.id}?cache_salt={salt}",
            {"input": "a", "cache_salt": salt},
        )
        answers = [server.ask("/v1/responses", asked | body, key) for body in bodies]
        answers.append(server.ask(path, None, key))
        with server.connect() as connection:
            connection.request("DELETE", path, headers={"Authorization": f"Bearer {key}"})
            return [*answers, ((last := connection.getresponse()).status, last.read().decode())]

    key = server.client.api_key
    others = [attempts("another", "a"), attempts(key, "b")]
    assert [status for status, _ in attempts(key, "a")] == [200] * 4
    assert others == [deleted := attempts(key, "a")] * 2 and {at for at, _ in deleted} == {404}


def test_an_overlong_prompt_gets_the_error_that_clients_know(server):
    assert server.client.models.list().data[0].max_model_len == CONTEXT
    for length in (CONTEXT, CONTEXT + 1):
        with pytest.raises(openai.BadRequestError) as raised:
            server.client.completions.create(model="tiny", prompt=[1] * length, stream=True)
        assert raised.value.code == "context_length_exceeded"
        known = f"maximum context length is {CONTEXT} tokens. However, your messages resulted in"
        assert f"This model's {known} {length} tokens" in raised.value.message
    *_, last = server.client.responses.create(input=LONG, stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.BadRequestError):
        server.client.responses.create(input=LONG)


def test_truncation_drops_the_oldest_turns(server):
    response = server.client.responses.create(input=LONG, truncation="auto")
    count = server.client.responses.input_tokens.count
    ends = [[LONG[0], *LONG[start:]] for start in range(1, len(LONG), 2)]
    longest = next(end for end in ends if count(input=end).input_tokens <= CONTEXT - 6)
    assert 2 < len(longest) < len(LONG)
    assert response.usage.input_tokens == count(input=longest).input_tokens
    assert response.output_text == server.client.responses.create(input=longest).output_text


def test_a_suffix_is_filled_in_before(server, model):
    reply = server.client.completions.create(model="tiny", prompt="Mina had", suffix=" a kite")
    prompt = model.tokenizer.encode("[SUFFIX] a kite[PREFIX]Mina had")
    assert reply.choices[0].text == decode(model, [prompt], mode="ar", max_new_tokens=6)[0].text
    assert reply.usage.prompt_tokens == len(prompt)


def test_every_api_counts_its_steps(server):
    options = {"include_usage": True, "include_drafts": True}
    *events, last = server.client.chat.completions.create(
        model="tiny", messages=CHAT, stream=True, stream_options=options
    )
    assert sum(event.choices[0].drafts["tokens"] for event in events) == 6
    assert last.usage.drafting["steps"] >= 5
    assert server.client.responses.create(input=CHAT).usage.drafting["steps"] >= 5


@pytest.mark.slow
def test_usage_and_events_show_what_a_prediction_gained(server):
    asked = {
        "model": "tiny",
        "messages": CHAT,
        "max_tokens": 24,
        "extra_body": {"reuse_cache": False, "mode": "tidar"},
    }
    plain = server.client.chat.completions.create(**asked)
    text, options = (
        plain.choices[0].message.content,
        {"include_usage": True, "include_drafts": True},
    )
    *events, last = server.client.chat.completions.create(
        **asked,
        prediction={"type": "content", "content": text},
        stream=True,
        stream_options=options,
    )
    choices = [event.choices[0] for event in events]
    assert "".join(choice.delta.content for choice in choices) == text
    assert "prediction" in {source for c in choices for _, _, source in c.drafts["content"]}
    assert last.usage.drafting["accepted"]["prediction"] > 0
    assert last.usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0


def test_a_body_of_several_mebibytes_is_taken_and_ignored_keys_are_named(server):
    with server.connect() as connection:
        server.send(connection, "/v1/responses", {"input": "a", "notes\n": "a" * (4 << 20)})
        response = connection.getresponse()
        assert (response.status, response.getheader("X-Ignored-Fields")) == (200, "notes?")


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/v1/completions", {"prompt": "a"}, b": waiting\n"),
        ("/v1/responses", {"input": "a"}, b"event: response.in_progress\n"),
    ],
)
def test_a_stream_that_waits_shows_that_it_is_alive(server, monkeypatch, path, body, sign):
    monkeypatch.setattr(exchange, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(Replicas, "submit", lambda *_: None)
    monkeypatch.setattr(Replicas, "cancel", lambda *_: cancelled.append(True))
    cancelled = []
    with server.connect() as connection:
        server.send(connection, path, json.dumps(body | {"stream": True}))
        response = connection.getresponse()
        assert [response.readline() for _ in range(15)].count(sign) > 2
        response.close()
    server.wait_until(lambda: cancelled, 10)
