"""A real `tidar serve --http` on the loopback interface, through OpenAI's own client."""

import concurrent.futures
import json
import re
import signal
import time
from typing import Literal

import openai
import pydantic
import pytest

import tidar_jax
from tests.chats import TEMPLATES, TOOLS
from tests.serving.live import KEY, running
from tests.support import story_prompts
from tidar_jax import decode
from tidar_jax.cli.main import main

NAME, CONTEXT, ORIGIN = "storyteller", 256, "https://app.example"
TEMPLATE = TEMPLATES["qwen"] + "{{ opener or 'One' }}"
CHAT = [{"role": "system", "content": "Otto the bear"}, {"role": "user", "content": "Mina had"}]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    tame: bool


@pytest.fixture(scope="module")
def folder(joint_run, tmp_path_factory):
    """An export with a chat template and no end token, so that replies can be long."""
    folder = tmp_path_factory.mktemp("http") / NAME
    assert main(["export", str(joint_run), str(folder)]) == 0
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name in ("config.json", "generation_config.json"):
        if (path := folder / name).exists():
            path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": None}))
    path = folder / "tokenizer.json"  # a token of this text would end a reply
    path.write_text(path.read_text().replace("<|endoftext|>", "<|break|>"))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return tidar_jax.load(folder, dtype="float32").with_config(context_len=CONTEXT)


@pytest.fixture(scope="module")
def server(folder):
    flags = f"--model {folder} --served-name {NAME} --dtype float32 --max-context {CONTEXT}"
    flags += f" --max-rows 4 --max-queue 64 --max-request-bytes 20000 --cors {ORIGIN}/"
    with running(f"{flags} --max-new-tokens 12 --draft-len 3", folder.parent) as server:
        yield server


def test_completions(server, model):
    options = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "stop": [" the"]}
    call = {"model": NAME, "prompt": ["One day", "Mina"], "n": 2, "max_tokens": 20, **options}
    expected = decode(
        model, ["One day"] * 2 + ["Mina"] * 2, mode="ar", max_new_tokens=20, **options
    )
    whole = server.client.completions.create(**call)
    assert [(choice.index, choice.text, choice.finish_reason) for choice in whole.choices] == [
        (index, reply.text, reply.finish_reason) for index, reply in enumerate(expected)
    ]
    assert whole.usage.completion_tokens == sum(len(reply.token_ids) for reply in expected)
    assert whole.usage.prompt_tokens == sum(map(len, model.tokenizer.encode_all(call["prompt"])))

    texts = [""] * 4
    for event in server.client.completions.create(**call, stream=True):
        texts[event.choices[0].index] += event.choices[0].text
    assert texts == [reply.text for reply in expected]


def test_chat_with_the_server_s_defaults_and_our_own_options(server, model):
    ours = {"guidance_scale": 2, "negative_prompt": "Otto"}
    [expected] = decode(model, [CHAT], mode="ar", max_new_tokens=12, logprobs=2, **ours)
    named = [message | {"name": "Ada"} for message in CHAT]
    call = {"model": NAME, "messages": named, "logprobs": True, "top_logprobs": 2}
    whole = server.client.chat.completions.create(**call, extra_body=ours)
    [choice] = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    scored = choice.logprobs.content
    assert "".join(entry.token for entry in scored) == expected.text
    for entry, (logprob, top) in zip(scored, expected.logprobs, strict=True):
        values = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        assert values == pytest.approx([logprob, *(value for _, value in top)], abs=1e-4)

    usage = {"stream_options": {"include_usage": True}}
    with server.client.chat.completions.stream(**call, **usage, extra_body=ours) as events:
        deltas = [event.delta for event in events if event.type == "content.delta"]
        uncached = {"prompt_tokens_details": None}  # the second call finds the first one's pages
        streamed = events.current_completion_snapshot.usage
        assert streamed.model_copy(update=uncached) == whole.usage.model_copy(update=uncached)
    assert "".join(deltas) == expected.text and len(deltas) > 3


def test_penalties_and_the_values_that_clients_send_for_none(server, model):
    penalties = {"frequency_penalty": 1.5, "presence_penalty": -1, "logit_bias": {"14": 30}}
    unused = {"repetition_penalty": 1.0, "min_p": 0, "top_k": -1}
    whole = server.client.completions.create(
        model=NAME, prompt="One", **penalties, extra_body=unused
    )
    expected, plain = (
        decode(model, "One", mode="ar", max_new_tokens=12, **o) for o in (penalties, {})
    )
    assert whole.choices[0].text == expected[0].text != plain[0].text


def test_parse_gives_the_class_in_both_apis(server, model):
    [expected] = decode(model, [CHAT], mode="ar", json_schema=Pet)
    chat = server.client.chat.completions.parse(
        model=NAME, messages=CHAT, response_format=Pet, max_tokens=99
    )
    response = server.client.responses.parse(
        model=NAME, input=CHAT, text_format=Pet, max_output_tokens=99
    )
    assert chat.choices[0].message.parsed == response.output_parsed
    assert response.output_parsed == Pet.model_validate_json(expected.text)


def test_a_streamed_tool_call_and_its_result(server, model):
    asked = {"tools": [openai.pydantic_function_tool(Pet, description="A pet")], "max_tokens": 99}
    asked |= {"model": NAME, "parallel_tool_calls": False}
    with server.client.chat.completions.stream(messages=CHAT, tool_choice="required", **asked) as s:
        kinds = [event.type for event in s]
        [choice] = s.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert kinds.count("tool_calls.function.arguments.delta") > 1
    assert choice.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Pet)
    [whole] = server.client.chat.completions.create(
        messages=CHAT, tool_choice="required", **asked
    ).choices
    assert whole.message.content is None and whole.message.tool_calls[0].id == call.id

    history = [*CHAT, whole.message.model_dump(), {"role": "tool", "tool_call_id": call.id}]
    history[-1]["content"] = "A kite"
    [expected] = decode(model, [history], mode="ar", tools=asked["tools"], max_new_tokens=9)
    again = server.client.chat.completions.create(messages=history, **asked | {"max_tokens": 9})
    assert again.choices[0].message.content == expected.text


def test_responses_whole_and_streamed_with_reasoning_and_tools(server, model):
    thinking = {"chat_template_kwargs": {"opener": "<think>"}}
    [expected] = decode(model, [CHAT], mode="ar", max_new_tokens=12)
    plain = {"model": NAME, "instructions": CHAT[0]["content"], "input": CHAT[1]["content"]}
    response = server.client.responses.create(**plain)
    assert (response.output_text, response.status) == (expected.text, "incomplete")
    [thought] = server.client.responses.create(**plain, extra_body=thinking).output
    chat = server.client.chat.completions.create(
        model=NAME, messages=CHAT, reasoning_effort="low", extra_body=thinking
    )
    assert thought.content[0].text == chat.choices[0].message.reasoning_content != ""

    tools = {"tools": [{"type": "function", **TOOLS[1]["function"]}], "max_output_tokens": 99}
    named = {"tool_choice": {"type": "function", "name": "add"}}
    for more in ({}, {"extra_body": thinking}, tools | named):
        with server.client.responses.with_streaming_response.create(
            **plain, **more, stream=True
        ) as raw:
            lines = [json.loads(line[6:]) for line in raw.iter_lines() if line.startswith("data: ")]
        events = pydantic.TypeAdapter(
            list[openai.types.responses.ResponseStreamEvent]
        ).validate_python(lines)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        [item] = events[-1].response.output
        streamed = "".join(event.delta for event in events if event.type.endswith(".delta"))
        assert streamed == (item.arguments if "tools" in more else item.content[0].text)
    assert events[-1].type == "response.completed" and "numbers" in json.loads(item.arguments)

    result = {"type": "function_call_output", "call_id": item.call_id, "output": "3"}
    again = server.client.responses.create(model=NAME, input=[*CHAT, item.model_dump(), result])
    call = {"function": {"name": "add", "arguments": item.arguments}}
    history = [*CHAT, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    assert again.output_text == decode(model, [history], mode="ar", max_new_tokens=12)[0].text


@pytest.mark.parametrize("written", [0, 2])
def test_echo_scores_the_prompt(server, model, written):
    prompt, options = "Mina had a red kite", {"logprobs": 1, "prompt_logprobs": 1}
    [expected] = decode(model, prompt, mode="ar", max_new_tokens=written, **options)
    call = {"model": NAME, "prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": written}
    [choice] = server.client.completions.create(**call).choices
    assert choice.text == prompt + expected.text == "".join(choice.logprobs.tokens)
    values = [entry and entry.logprob for entry in expected.prompt_logprobs + expected.logprobs]
    assert choice.logprobs.token_logprobs == pytest.approx(values, abs=1e-4)
    parts = [event.choices[0] for event in server.client.completions.create(**call, stream=True)]
    assert "".join(part.text for part in parts) == choice.text
    assert [at for part in parts for at in part.logprobs.text_offset] == choice.logprobs.text_offset


def test_tokenize_and_detokenize(server, model):
    tokens = json.loads(server.ask("/tokenize", {"prompt": "One é"})[1])["tokens"]
    assert tokens == model.tokenizer.encode("One é")
    assert json.loads(server.ask("/detokenize", {"tokens": tokens})[1]) == {"prompt": "One é"}
    count = json.loads(server.ask("/tokenize", {"messages": CHAT, "tools": TOOLS})[1])["count"]
    chat = server.client.chat.completions.create(model=NAME, messages=CHAT, tools=TOOLS)
    assert count == chat.usage.prompt_tokens
    assert server.ask("/detokenize", {"tokens": [512]})[0] == 400
    assert server.ask("/tokenize", {"prompt": "a"}, key="wrong")[0] == 401


def test_only_the_named_origin_may_call_from_a_page(server):
    for origin in (ORIGIN, "https://other.example"):
        asks = {"Access-Control-Request-Method": "POST", "Origin": origin}
        with server.connect() as connection:
            connection.request("OPTIONS", "/v1/responses", headers=asks)
            allowed = connection.getresponse().getheader("Access-Control-Allow-Origin")
        assert allowed == (ORIGIN if origin == ORIGIN else None)


def test_each_request_has_a_log_line_with_none_of_its_text(server):
    server.ask("/first")
    server.ask("/v1/completions?secret", {"prompt": "secret"})
    server.ask("/v1/completions", {"prompt": "secret", "secret": 1})
    server.ask("/last%0A")
    server.wait_until(lambda: "GET /last\\n 404" in server.log.read_text())
    served, refused, _ = server.log.read_text().partition("GET /first 404")[2].splitlines()[1:]
    assert re.fullmatch(
        r"POST /v1/completions 200 in .* prompt tokens .* 12 written, length; .*", served
    )
    assert refused.startswith("POST /v1/completions 400") and "secret" not in server.log.read_text()


def test_the_next_turn_reuses_the_cache(server):
    chat = [{"role": "system", "content": "Otto the bear had a kite. " * 5}, CHAT[1]]
    first = server.client.chat.completions.create(model=NAME, messages=chat, n=3)
    before = server.metrics()["tidar_reused_tokens_total"]
    again = [*chat, first.choices[0].message.model_dump(), {"role": "user", "content": "And"}]
    usage = server.client.chat.completions.create(model=NAME, messages=again).usage
    cached = usage.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert 0 < first.usage.prompt_tokens - 20 < cached < usage.prompt_tokens
    server.wait_until(lambda: server.metrics()["tidar_reused_tokens_total"] >= before + cached)


def test_the_benchmark_of_a_server(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "in.txt").write_text("One day\nMina had")
    command = f"bench serve --url http://127.0.0.1:{server.port}/v1 --prompts {tmp_path}/in.txt"
    command += f" --clients 1 4 --requests 6 --max-new-tokens 20 --json {tmp_path}/out.json"
    assert main(command.split()) == 2 and "401" in capsys.readouterr().err
    before = server.metrics()["tidar_generated_tokens_total"]
    assert main([*command.split(), "--api-key", KEY]) == 0
    assert server.metrics()["tidar_generated_tokens_total"] == before + 2 * 6 * 20
    rows = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["clients"] for row in rows] == [1, 4]
    assert all(
        0 < row[n][0] <= row[n][1] for row in rows for n in ("first_token_s", "ms_per_token")
    )


def test_models_and_the_key(server):
    assert [card.id for card in server.client.models.list()] == [NAME]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").completions.create(model=NAME, prompt="One")


def test_a_base_url_without_v1_gets_a_hint(server):
    status, text = server.ask("/chat/completions", {"messages": CHAT})
    assert status == 404 and "must end in /v1" in json.loads(text)["error"]["message"]
    status, text = server.ask("/v1/embeddings", {"input": "a"})
    assert status == 404 and "/v1/embeddings is unknown" in text and "must end" not in text


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "not valid JSON"),
        ("[" * 19000, 400, "not valid JSON"),
        ({}, 400, "prompt"),
        ({"prompt": "a", "model": "other"}, 404, "'other'"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of: not supported"),
        ({"prompt": "a", "layout": "spiral"}, 400, "layout"),
        ({"messages": CHAT, "echo": True}, 400, "echo"),
        ({"prompt": "a", "temprature": 1}, 400, "temprature"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "a", "n": 10**9}, 400, "more than the 64"),
        ({"prompt": "a", "mode": "diffusion", "ar_mix": 0}, 400, "ar_mix"),
        ({"prompt": "\ud800"}, 400, "Unicode"),
        ({"prompt": [10**6]}, 400, "token ids"),
        ({"prompt": [1] * 300}, 400, "maximum context length is 256"),
        ({"prompt": "a" * 20000}, 413, "20000 bytes"),
        (iter([b" " * 15000] * 2), 413, "20000 bytes"),  # with no length declared
        ({"messages": [{"role": "judge", "content": "a"}]}, 400, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        ({"messages": CHAT, "tools": [{"type": "function"}]}, 400, "tools"),
        ({"messages": CHAT, "response_format": {"type": "yaml"}}, 400, "response_format"),
        ({"prompt": "a", "json_schema": {"$ref": "#/nowhere"}}, 400, "nowhere"),
        ({"prompt": "a", "logit_bias": {"512": 1}}, 400, "logit_bias"),
        ({"input": "a", "previous_response_id": "resp_1"}, 404, "previous_response_id"),
        ({"input": "a", "tools": [{"type": "web_search"}]}, 400, "web_search"),
        ({"input": [{"type": "item_reference"}]}, 400, "input[0]"),
    ],
    ids=range(25),
)
def test_unsupported_features_are_refused_in_openai_s_error_format(server, body, status, cause):
    keys = body if isinstance(body, dict) else ()
    route = "chat/completions" if "messages" in keys else "completions"
    answer, text = server.ask(f"/v1/{'responses' if 'input' in keys else route}", body)
    error = json.loads(text)["error"]
    assert answer == status and cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_until_its_client_hangs_up(server, stream):
    cancelled = "tidar_replies_total cancelled"
    before = server.metrics().get(cancelled, 0)
    with server.connect() as connection:
        lasting = {"prompt": "One", "n": 64, "max_tokens": 250, "stream": stream}
        server.send(connection, "/v1/completions", lasting)
        server.wait_until(lambda: server.metrics()["tidar_rows_in_use"] == 4)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model=NAME, prompt="One")
    server.wait_until(server.idle)
    assert server.metrics()[cancelled] > before + 32
    assert server.client.completions.create(model=NAME, prompt="One").choices[0].text


@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_many_requests_from_32_clients_of_which_a_tenth_hang_up(server, model, count):
    prompts, sampling = story_prompts(model, 50), {"temperature": 0.8, "top_k": 20}
    expected = decode(model, prompts, mode="ar", max_new_tokens=12, seed=0, **sampling)

    def visit(index):
        which, stream, rude = index % 50, index % 3 == 0, index % 10 == 9
        body = {"prompt": prompts[which], "seed": which, "stream": stream, **sampling}
        with server.connect() as connection:
            server.send(connection, "/v1/completions", body | {"max_tokens": 200 if rude else 12})
            if rude:
                return connection.getresponse().readline() if stream else time.sleep(0.05)
            text = connection.getresponse().read().decode()
        parts = re.findall(r"data: (\{.*)\n\n", text) if stream else [text]
        assert "".join(json.loads(p)["choices"][0]["text"] for p in parts) == expected[which].text

    memory = []
    with concurrent.futures.ThreadPoolExecutor(32) as clients:
        for indices in (range(3 * count // 10), range(3 * count // 10, count)):
            list(clients.map(visit, indices))
            server.wait_until(server.idle)
            metrics = server.metrics()
            memory.append(metrics.get("process_resident_memory_bytes", 1))  # Linux reports it
    assert memory[1] < (1.03 if count == 1000 else 1.2) * memory[0]
    assert metrics["tidar_replies_total cancelled"] >= count // 20
    full = server.client.completions.create(model=NAME, prompt="One", n=64, max_tokens=1)
    assert len(full.choices) == 64  # so no place in the queue has leaked


def test_a_signal_lets_a_reply_finish(server, model):
    """It ends the server, and so is the last test."""
    events = server.client.completions.create(model=NAME, prompt="One", max_tokens=250, stream=True)
    text = next(events).choices[0].text
    server.process.send_signal(signal.SIGTERM)
    text += "".join(event.choices[0].text for event in events)
    assert text == decode(model, "One", mode="ar", max_new_tokens=250)[0].text
    assert server.process.wait(60) == 0
