"""Replays what real clients send. test_real_clients.py runs the clients themselves."""

import json
import re

import pytest

from tests.chats import turn
from tests.clients.request_shapes import CITY, SHAPES, WEATHER, typed
from tests.clients.script import ANSWER, QUESTION, RESULT, scripted_server


@pytest.fixture(scope="module")
def served(joint_model):
    with scripted_server(joint_model) as served:
        yield served


def text_of(reply):
    """The text of a stream's deltas, in any of the APIs, or else the whole reply."""
    pieces = []
    for event in map(json.loads, re.findall(r"^data: (\{.*)", reply, re.MULTILINE)):
        match event:
            case (
                {"choices": [{"delta": {"content": str(text)}}]}
                | {"type": "response.output_text.delta", "delta": text}
                | {"delta": {"type": "text_delta", "text": text}}
            ):
                pieces.append(text)
    return "".join(pieces) or reply


@pytest.mark.parametrize("client", SHAPES)
def test_the_model_reads_the_whole_chat_and_its_answer_comes_back(served, client):
    (server, script), (path, body) = served, SHAPES[client]
    script.calls()
    status, reply = server.ask(path, {"model": "local", **body})
    assert status == 200 and ANSWER in text_of(reply), reply
    script.assert_the_model_read_both_turns(with_thought=client != "vercel chat")


def test_the_vercel_ai_sdk_sends_only_the_ids_of_the_reasoning_and_the_text(served):
    server, script = served
    script.calls()
    chat = [turn("user", [typed("input_text", text=QUESTION)])]
    body = {"input": chat, "tools": [typed("function", **WEATHER, parameters=CITY)]}
    *earlier, call = json.loads(server.ask("/v1/responses", body)[1])["output"]
    chat += [typed("item_reference", id=item["id"]) for item in earlier]
    chat += [{key: call[key] for key in ("type", "call_id", "name", "arguments")}]
    chat += [typed("function_call_output", call_id=call["call_id"], output=RESULT)]
    status, reply = server.ask("/v1/responses", body)
    assert status == 200 and ANSWER in reply, reply
    script.assert_the_model_read_both_turns()
