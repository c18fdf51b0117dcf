"""Third-party clients, against a server of SmolLM2-135M-Instruct."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.chats import turn
from tests.serving.live import KEY, running
from tests.support import SMOLLM2
from tidar_jax.files import write_log

pytestmark = pytest.mark.slow
QUESTIONS = [
    {"question": "The sky on a clear day is", "choices": ["blue", "made of cheese"], "answer": 0},
    {"question": "Paris is the capital of", "choices": ["Peru", "France", "a café"], "answer": 1},
    {
        "question": "Count on: " + ", ".join(map(str, range(60))) + ",",
        "choices": ["7", "60"],
        "answer": 1,
    },
]


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=30)
    born: int = pydantic.Field(ge=1000, le=2100)


@pytest.fixture(scope="module")
def server(smollm2, tmp_path_factory):
    flags = f"--model {smollm2} --served-name {SMOLLM2} --max-context 1024 --max-new-tokens 80"
    with running(flags, tmp_path_factory.mktemp("clients")) as server:
        yield server


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.mark.parametrize("responses", [False, True])
def test_langchain(server, responses):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(
        model=SMOLLM2, base_url=str(server.client.base_url), use_responses_api=responses
    )
    asked = "Ada Lovelace was born in 1815. Give her name and year of birth."
    assert chat.with_structured_output(Person).invoke(asked).name == "Ada Lovelace"
    assert isinstance(
        chat.with_structured_output(Person, method="function_calling").invoke(asked), Person
    )

    with_tools = chat.bind_tools([Person], tool_choice="required", parallel_tool_calls=False)
    [call], (first, *later) = with_tools.invoke(asked).tool_calls, with_tools.stream(asked)
    assert call["name"] == "Person" and Person(**call["args"])
    assert sum(later, first).tool_calls == [call]


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_a_tool_loop_of_the_agents_sdk(server, api):
    agents, cities = pytest.importorskip("agents"), []
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def get_weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return "It is snowing."

    client = openai.AsyncOpenAI(base_url=server.client.base_url)
    agent = agents.Agent(
        name="Forecaster",
        instructions="Answer briefly.",
        model=getattr(agents, api)(SMOLLM2, client),
        tools=[get_weather],
        model_settings=agents.ModelSettings(tool_choice="get_weather"),
    )
    result = agents.Runner.run_sync(agent, "What is the weather in Oslo?")
    first, *_, last = result.raw_responses
    assert "Oslo" in cities[0] and result.final_output
    assert last.usage.input_tokens > first.usage.input_tokens + first.usage.output_tokens


def test_anthropics_sdk(server):
    client = anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key=KEY)
    assert [model.id for model in client.models.list()] == [SMOLLM2]
    chat = [turn("user", "Ada Lovelace was born in 1815. Give her name and year of birth.")]
    asked = {"model": SMOLLM2, "max_tokens": 60, "messages": chat}
    [same] = server.client.chat.completions.create(**asked).choices
    assert client.messages.create(**asked).content[0].text == same.message.content
    shape = {"format": {"type": "json_schema", "schema": Person.model_json_schema()}}
    [answer] = client.messages.create(**asked, output_config=shape).content
    assert Person.model_validate_json(answer.text).name == "Ada Lovelace"

    prefilled = [*chat, turn("assistant", "Her name is Ada")]
    rest = client.messages.create(**asked | {"messages": prefilled})
    assert rest.content[0].text.startswith(" Lovelace")

    asked["tools"] = [{"name": "save", "input_schema": Person.model_json_schema()}]
    with client.messages.stream(**asked, tool_choice={"type": "tool", "name": "save"}) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert first.stop_reason == "tool_use" and Person(**call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Saved."}
    chat += [turn("assistant", first.content), turn("user", [result])]
    second = client.messages.create(**asked)
    assert second.content and second.usage.cache_read_input_tokens > 0


def test_lm_evaluation_harness_finds_transformers_log_likelihoods(server, smollm2, tmp_path):
    lm_eval, torch = pytest.importorskip("lm_eval"), pytest.importorskip("torch")
    transformers, tasks = pytest.importorskip("transformers"), pytest.importorskip("lm_eval.tasks")
    write_log(tmp_path / "questions.jsonl", QUESTIONS)
    data = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path)}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    url = f"{server.client.base_url}completions"
    samples = lm_eval.simple_evaluate(
        "local-completions",
        {"model": SMOLLM2, "base_url": url, "tokenizer": str(smollm2), "batch_size": 4},
        tasks=["local"],
        task_manager=tasks.TaskManager(include_path=str(tmp_path), include_defaults=False),
    )["samples"]["local"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    gaps = []
    for sample in samples:
        for (context, choice), (ours, _) in zip(
            sample["arguments"], sample["filtered_resps"], strict=True
        ):
            tokens, start = tokenizer.encode(context + choice), len(tokenizer.encode(context))
            scores = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
            gaps.append(
                abs(
                    ours
                    - sum(scores[at - 1, tokens[at]].item() for at in range(start, len(tokens)))
                )
            )
    print(f"the largest gap is {max(gaps):.1e}")
    assert len(gaps) == 7 and max(gaps) < 1e-3
