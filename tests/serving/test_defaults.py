"""The defaults for a client that sends only a prompt."""

import dataclasses
import json

import pytest

from tests.chats import TEMPLATES, with_template
from tests.serving.live import in_a_thread
from tidar_jax import Engine, decode
from tidar_jax.cli.main import main

ADVISED = {"temperature": 1.5, "top_k": 3, "repetition_penalty": 1.8}
CONTEXT, PROMPT = 280, [5, 6, 7]
CHAT = [{"role": "user", "content": "Mina had"}]


@pytest.fixture(scope="module")
def model(joint_model):
    model = with_template(joint_model, TEMPLATES["qwen"] + "{{ opener }}")
    model = model.with_config(context_len=CONTEXT, end_tokens=())
    return dataclasses.replace(model, sampling_defaults=ADVISED)


@pytest.fixture(scope="module")
def server(model):
    with in_a_thread(model) as server:
        yield server


@pytest.mark.thorough
def test_the_model_s_sampling_settings_apply_with_no_token_cap(server, model):
    reply = server.client.completions.create(model="tiny", prompt=PROMPT, seed=3)
    [expected] = decode(model, [PROMPT], mode="ar", seed=3, max_new_tokens=CONTEXT, **ADVISED)
    assert reply.usage.completion_tokens == CONTEXT - len(PROMPT) > 256
    assert reply.choices[0].text == expected.text


def test_the_model_s_penalty_does_not_rule_out_diffusion(server):
    body = {"prompt": PROMPT, "mode": "diffusion", "max_tokens": 2}
    assert server.ask("/v1/completions", body)[0] == 200
    assert server.ask("/v1/completions", body | {"repetition_penalty": 1.1})[0] == 400


@pytest.mark.thorough
def test_two_flags_give_the_defaults_of_decode(model):
    with in_a_thread(model, "--temperature 0 --max-new-tokens 256") as server:
        reply = server.client.completions.create(model="tiny", prompt=PROMPT)
    assert reply.choices[0].text == decode(model, [PROMPT], mode="ar")[0].text


@pytest.mark.parametrize("more", [{}, {"separate_reasoning": False}])
@pytest.mark.thorough
def test_reasoning_is_never_content(server, model, more):
    thinking = {"chat_template_kwargs": {"opener": "<think>"}, "seed": 1}
    [expected] = decode(model, [CHAT], mode="ar", max_new_tokens=6, **thinking, **ADVISED)
    call = {"model": "tiny", "extra_body": thinking | more | {"max_tokens": 6}}
    message = server.client.chat.completions.create(messages=CHAT, **call).choices[0].message
    assert not message.content and message.reasoning_content == expected.text.lstrip() != ""
    events = server.client.chat.completions.create(messages=CHAT, stream=True, **call)
    assert not any(event.choices[0].delta.content for event in events)
    [item] = server.client.responses.create(input=CHAT, **call).output
    assert (item.type, item.content[0].text) == ("reasoning", message.reasoning_content)


@pytest.mark.thorough
def test_the_benchmark_times_reasoning_and_leaves_out_the_model_s_settings(
    model, tmp_path, monkeypatch
):
    submit, submitted = Engine.submit, []
    monkeypatch.setattr(Engine, "submit", lambda e, r: submitted.append(r.options) or submit(e, r))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": CHAT}))
    with in_a_thread(model, '--chat-template-kwargs {"opener":"<think>"}') as server:
        command = f"bench serve --url {server.client.base_url} --prompts {tmp_path}/in.jsonl"
        command += f" --clients 1 --requests 1 --max-new-tokens 30 --json {tmp_path}/out.json"
        assert main(command.split()) == 0
    [options], [row] = submitted, json.loads((tmp_path / "out.json").read_text())["results"]
    assert (options.temperature, options.top_k, options.repetition_penalty) == (0, 0, 1)
    assert row["longest_pause_s"] > 0  # so more than the last event was timed
