import dataclasses
import io
import re
import signal

import pytest

from tests.chats import TEMPLATES, with_template
from tidar_jax import Engine, decode
from tidar_jax.cli.main import main
from tidar_jax.cli.trace import printable
from tidar_jax.errors import UsageError

SYSTEM = {"role": "system", "content": "Otto"}


@pytest.fixture(scope="module")
def model(joint_model):
    model = with_template(joint_model, TEMPLATES["qwen"])
    return dataclasses.replace(model, sampling_defaults={"temperature": 1.5})


@pytest.fixture
def talk(model, monkeypatch, capsys):
    def run(typed, model=model):
        monkeypatch.setattr("tidar_jax.cli.flags.load_model", lambda args: model)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        flags = "--system Otto --seed 1 --max-new-tokens 12 --draft-len 3 --ignore-eos"
        return main(["chat", "tiny", *flags.split()]), *capsys.readouterr()

    return run


def answer(model, *texts, limit=12):
    turns = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]
    options = {"temperature": 1.5, "seed": 1, "max_new_tokens": limit, "ignore_eos": True}
    return decode(model, [[SYSTEM, *turns]], mode="ar", **options)[0].text


def test_a_conversation_keeps_its_turns_until_it_is_cleared(talk, model):
    status, out, err = talk(f"One\\\nday\n\n{'long ' * 999}\nAnd\n/clear\nAnd\n/exit\nUnread\n")
    first = answer(model, "One\nday")
    replies = [first, answer(model, "One\nday", first, "And"), answer(model, "And")]
    assert status == 0 and out == "".join(f"{printable(text)}\n" for text in replies)
    assert len(re.findall(r"\[12 tokens, [\d.]+ tokens/s, [\d.]+ tokens per step", err)) == 3
    assert "left out: the prompt has" in err


def test_ctrl_c_interrupts_a_reply_and_the_conversation_continues(talk, model, monkeypatch):
    step, pressed = Engine.step, []

    def interrupted(engine):
        chunks = step(engine)
        if any(request.max_reply_len == 12 for request, _ in chunks) and not pressed:
            pressed.append(signal.raise_signal(signal.SIGINT))
        return chunks

    monkeypatch.setattr(Engine, "step", interrupted)
    status, out, err = talk("One\nAnd\n")
    cut = answer(model, "One", limit=1)
    assert (status, out) == (0, printable(f"{cut}\n{answer(model, 'One', cut, 'And')}\n"))
    assert "[1 tokens, interrupted]" in err


def test_help_is_not_sent_to_the_model(talk):
    status, out, err = talk("/help\n")
    assert (status, out) == (0, "") and err.count("/clear starts again") == 2


def test_a_model_with_no_template_is_refused(talk, joint_model):
    status, _, err = talk("One\n", joint_model)
    assert status == 2 and "no chat template" in err


def fail_the_first_reply(monkeypatch, error):
    step, errors = Engine.step, [error]

    def failing(engine):
        chunks = step(engine)
        for at, (request, chunk) in enumerate(chunks):
            if chunk.completion and request.max_reply_len == 12 and errors:
                failed = dataclasses.replace(
                    chunk.completion, finish_reason="error", error=errors.pop()
                )
                chunks[at] = request, dataclasses.replace(chunk, completion=failed)
        return chunks

    monkeypatch.setattr(Engine, "step", failing)


def test_a_failed_reply_is_reported_and_not_kept(talk, model, monkeypatch):
    without_history = printable(answer(model, "And"))
    fail_the_first_reply(monkeypatch, UsageError("the grammar is too hard"))
    status, out, err = talk("One\nAnd\n")
    assert status == 0 and out.endswith(f"\n{without_history}\n")
    assert "That message was left out: the grammar is too hard" in err
