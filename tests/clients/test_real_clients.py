"""Each client, set up as docs/clients.md says, finishes two turns with a tool call."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.clients.request_shapes import CITY
from tests.clients.script import ANSWER, QUESTION, RESULT, scripted_server
from tests.support import ROOT, require

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]  # LiteLLM's
PAGE = (ROOT / "docs/clients.md").read_text()
NODE_MODULES = ROOT / "tests/clients/node_modules"
CONTEXT = 65536

OFFLINE = {
    "no_proxy": "127.0.0.1",
    "LITELLM_MODE": "PRODUCTION",  # or it reads any .env file above the working folder
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "PYDANTIC_AI_NO_BANNER": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
CODEX_OFFLINE = (
    *("analytics.enabled", "feedback.enabled", "check_for_update_on_startup"),
    *("features.plugins", "features.apps"),
)
each_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def served(joint_model):
    model = joint_model.with_config(context_len=CONTEXT)
    with scripted_server(model, f"--cache-tokens {CONTEXT}") as served:
        yield served


@pytest.fixture
def script(served, monkeypatch):
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    script = served[1]
    script.prompts.clear()
    script.calls()
    return script


@pytest.fixture
def set_up(served):
    def under(heading):
        """The first block of code under the heading, for our server's port."""
        code = re.search(rf"### {heading}\n.*?```\w+\n(.*?)```", PAGE, re.DOTALL)[1]
        assert len(list(filter(None, code.splitlines()))) <= 3
        return code.replace("127.0.0.1:8000", f"127.0.0.1:{served[0].port}")

    return under


@pytest.fixture
def run(tmp_path):
    """Runs a program in a home of its own, with none of the user's settings or keys."""
    require(NODE_MODULES.exists(), "the clients from npm are missing; `make test-all` adds them")
    (tmp_path / "weather.txt").write_text(RESULT)
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **OFFLINE}

    def output_of(*command):
        done = subprocess.run(
            command,
            input="",
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        print(done.stderr, file=sys.stderr)
        assert done.returncode == 0, done.stdout
        return done.stdout.strip()

    return output_of


def names_of(code):
    exec(code, names := {})
    return names


def get_weather(city: str) -> str:
    """The weather in a city."""
    return RESULT if city == "Oslo" else "unknown"


@each_way
def test_the_tool_runner_of_anthropics_sdk(script, set_up, stream):
    names = names_of(set_up("Anthropic's SDK"))
    runner = names["client"].beta.messages.tool_runner(
        model="local",
        max_tokens=1024,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[names["anthropic"].beta_tool(get_weather)],
        stream=stream,
    )
    assert [block.text for block in runner.until_done().content] == [ANSWER]
    script.assert_the_model_read_both_turns()


@each_way
@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_litellm(script, set_up, api, stream):
    litellm = pytest.importorskip("litellm")
    code = set_up("LiteLLM")
    if api == "anthropic":
        code = code.replace("openai/", "anthropic/").replace("/v1", "")
    script.says(ANSWER)
    names = names_of(code)
    assert names["reply"].choices[0].message.content == ANSWER
    chat = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]

    def ask():
        reply = litellm.completion(messages=chat, tools=tools, stream=stream, **names["local"])
        return (litellm.stream_chunk_builder(list(reply)) if stream else reply).choices[0].message

    script.calls()
    [call] = (first := ask()).tool_calls
    result = get_weather(**json.loads(call.function.arguments))
    chat += [first, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert ask().content == ANSWER
    script.assert_the_model_read_both_turns()


@each_way
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_pydantic_ai(script, set_up, api, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    code = set_up("pydantic-ai")
    if api == "responses":
        code = code.replace("OpenAIChat", "OpenAIResponses")
    elif api == "messages":
        code = re.sub("OpenAI(Chat)?", "Anthropic", code).replace(".openai", ".anthropic")
        code = re.sub(r'\(("http.*)/v1", ', r'(base_url=\1", api_key=', code)

    async def read_events(_, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(
        names_of(code)["model"], instructions="Be brief.", tools=[get_weather]
    )
    result = agent.run_sync(QUESTION, event_stream_handler=read_events if stream else None)
    assert result.output == ANSWER
    script.assert_the_model_read_both_turns()


@pytest.mark.parametrize("function", ["generateText", "streamText"])
@pytest.mark.parametrize("api", ["responses", "chat", "messages"])
def test_the_vercel_ai_sdk(script, set_up, run, tmp_path, api, function):
    code = set_up("Vercel AI SDK")
    if api == "chat":
        code = code.replace("provider(", "provider.chat(")
    elif api == "messages":
        code = code.replace("OpenAI", "Anthropic").replace("/openai", "/anthropic")
    (tmp_path / "node_modules").symlink_to(NODE_MODULES)
    (tmp_path / "agent.mjs").write_text(f"""{code}
        import {{ {function}, tool }} from "ai";
        import {{ z }} from "zod";
        globalThis.AI_SDK_LOG_WARNINGS = false;
        const get_weather = tool({{
          inputSchema: z.object({{ city: z.string() }}),
          execute: async ({{ city }}) => (city === "Oslo" ? "{RESULT}" : "unknown"),
        }});
        const stopWhen = ({{ steps }}) => steps.length === 2;
        const asked = {{ model, prompt: "{QUESTION}", tools: {{ get_weather }}, stopWhen }};
        const reply = await {function}(asked);
        console.log(await reply.text);
    """)
    assert run("node", "agent.mjs") == ANSWER
    script.assert_the_model_read_both_turns(with_thought=api != "chat")  # that client drops it


def test_codex(script, set_up, run, tmp_path):
    (tmp_path / ".codex").mkdir()
    offline = "".join(f"{name} = false\n" for name in CODEX_OFFLINE)
    (tmp_path / ".codex/config.toml").write_text(set_up("Codex") + offline)
    script.calls("exec_command", cmd="cat weather.txt")
    codex = (NODE_MODULES / ".bin/codex", "exec", "--skip-git-repo-check")
    assert run(*codex, "--model", "local", QUESTION) == ANSWER
    script.assert_the_model_read_both_turns()


def test_claude_code(script, set_up, run, tmp_path):
    script.calls("Read", file_path=str(tmp_path / "weather.txt"))
    # The package's launcher for an installation that ran no scripts.
    claude = NODE_MODULES / "@anthropic-ai/claude-code/cli-wrapper.cjs"
    command = set_up("Claude Code") + 'exec node "$@"'
    assert run("sh", "-c", command, "sh", claude, "--print", QUESTION).endswith(ANSWER)
    script.assert_the_model_read_both_turns()
