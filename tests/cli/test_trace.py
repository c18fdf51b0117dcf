import re

from tidar_jax import Chunk, decode, stream
from tidar_jax.cli.main import main
from tidar_jax.cli.trace import Trace

PROMPT = "Mina had a red kite. One windy day she"


def test_a_stream_has_a_chunk_for_each_step_and_adds_up_to_the_completion(joint_model):
    options = {"draft_len": 3, "max_new_tokens": 40, "reuse_cache": False}
    chunks, [whole] = (
        list(stream(joint_model, PROMPT, **options)),
        decode(joint_model, PROMPT, **options),
    )
    assert [chunk.completion for chunk in chunks] == [None] * whole.steps + [whole]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids


def test_a_step_shows_accepted_drafts_then_rejected_ones_then_the_anchor(joint_model, monkeypatch):
    a, b, c, d, escape = (joint_model.tokenizer.encode(letter)[0] for letter in "abcd\033")
    step = Chunk("", [a, escape], None, drafts=[a, c, d], completion=None)
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = Trace(joint_model.tokenizer).show(step)
    assert coloured == "\033[32ma\033[0m\033[9;31mcd\033[0m\033[34m\\x1b\033[0m"
    monkeypatch.setenv("NO_COLOR", "1")
    step = Chunk("", [a, b], None, drafts=[a, c, d], completion=None)
    assert Trace(joint_model.tokenizer).show(step) == "[+a+][-cd-]b"


def test_a_trace_without_its_marks_is_the_reply(joint_run, joint_model, capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    flags = ["--draft-len", "3", "--max-new-tokens", "40", "--dtype", "float32", "--trace"]
    flags += ["--temperature", "2", "--top-k", "3", "--seed", "0"]
    assert main(["serve", "--model", str(joint_run), "--prompt", PROMPT, *flags]) == 0
    shown = capsys.readouterr().out
    assert "[+" in shown and "[-" in shown
    [reply] = decode(
        joint_model, PROMPT, mode="ar", max_new_tokens=40, temperature=2, top_k=3, seed=0
    )
    assert re.sub(r"\[-.*?-\]|\[\+|\+\]", "", shown) == reply.text + "\n"
