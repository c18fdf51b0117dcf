"""`tidar serve --record`."""

import gzip
import json
import resource
import stat
import time
from unittest.mock import Mock

import pytest

from tests.chats import TEMPLATES, turn, with_template
from tests.serving.live import KEY, break_steps_of, in_a_thread
from tidar_jax import Engine, decode
from tidar_jax.cli.main import main
from tidar_jax.data import recorded, sources
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log
from tidar_jax.serving import recording

CHAT = [turn("user", "Zoë had")]


def row(text):
    return {recorded.VERSION_KEY: 1, "prompt": text}


def prompts_in(path):
    return [found["prompt"] for _, found in sources.read_rows(sources.Source(source=str(path)))]


def test_a_line_that_is_cut_anywhere_loses_no_other(tmp_path, caplog):
    recording.append(path := tmp_path / "chats.log", row("é"))
    line = path.read_bytes()
    for before in (b"", line):
        for size in range(1, len(line) - 1):
            path.write_bytes(before + line[:size])
            recording.append(path, row("next"))
            assert prompts_in(path) == ["é"] * bool(before) + ["next"]
    assert "line 2, which is damaged" in caplog.text
    (tmp_path / "old.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert prompts_in(tmp_path / "old.jsonl.gz") == ["é", "next"]


def test_a_write_that_fails_halfway_leaves_the_file_as_it_was(tmp_path):
    recording.append(path := tmp_path / "chats.jsonl", row("first"))
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 9, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            recording.append(path, row("second"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_a_later_version_is_refused(tmp_path):
    recording.append(path := tmp_path / "chats.jsonl", {recorded.VERSION_KEY: 2})
    with pytest.raises(UsageError, match=r"line 1 has format version 2.*upgrade"):
        prompts_in(path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt One --record {}/new.jsonl", "--record needs --http"),
        ("--http --record {}/no/folder.jsonl", "No such file"),
        ("--http --record {}", "Is a directory"),
        ("--http --record {}/notes.jsonl", "it holds something else"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_read(flags, message, tmp_path, capsys):
    (notes := tmp_path / "notes.jsonl").write_text('{"prompt": "mine"}\n')
    mode = notes.stat().st_mode
    assert main(f"serve --model no/such/model {flags.format(tmp_path)}".split()) == 2
    assert message in capsys.readouterr().err
    assert (notes.read_text(), notes.stat().st_mode) == ('{"prompt": "mine"}\n', mode)


@pytest.mark.thorough
def test_every_route_is_recorded_but_no_failed_or_aborted_reply(joint_model, tmp_path, monkeypatch):
    model = with_template(joint_model, TEMPLATES["qwen"] + "One")
    (path := tmp_path / "chats.jsonl").touch(0o644)
    flags = f"--record {path} --api-key {KEY} --mode ar --max-new-tokens 6 --ignore-eos"
    asked = [
        ("/v1/chat/completions", {"messages": CHAT, "user": "ada", "cache_salt": "pepper"}),
        ("/v1/chat/completions", {"messages": CHAT, "stream": True}),
        ("/v1/responses", {"input": CHAT[0]["content"]}),
        ("/v1/completions", {"prompt": "One day", "n": 2}),
        ("/v1/completions", {"prompt": [model.tokenizer.encode("One day")]}),
    ]
    monkeypatch.setattr(recording, "log", log := Mock())
    with in_a_thread(model, flags) as server:

        def wait_for(outcome, count):
            server.wait_until(
                lambda: server.metrics().get(f"tidar_recorded_total {outcome}") == count, 60
            )

        assert [server.ask(*request)[0] for request in asked] == [200] * len(asked)
        wait_for("written", 6)
        with monkeypatch.context() as patch:
            break_steps_of([7, 8, 9], patch, RuntimeError("broken"))
            assert server.ask("/v1/completions", {"prompt": [7, 8, 9]})[0] == 500
        with monkeypatch.context() as patch, server.connect() as connection:
            step = Engine.step
            patch.setattr(Engine, "step", lambda e: time.sleep(0.02) or step(e))
            server.send(connection, "/v1/completions", {"prompt": "Mina", "max_tokens": 500})
            server.wait_until(lambda: not server.idle(), 60)
            connection.close()
            server.wait_until(server.idle, 60)
        with monkeypatch.context() as patch:
            patch.setattr(recording, "append", Mock(side_effect=OSError(28, "full")))
            assert [server.ask(*asked[0])[0] for _ in range(2)] == [200, 200]
            wait_for("lost", 2)
        assert server.ask(*asked[0])[0] == 200

    assert log.error.call_count == log.warning.call_count == 1  # it fails, and it works again
    rows = read_log(path)
    prompts = [CHAT] * 3 + ["One day"] * 3 + [CHAT]
    assert [found.get("messages") or found["prompt"] for found in rows] == prompts
    expected = decode(model, prompts, mode="ar", max_new_tokens=6, ignore_eos=True)
    assert [(r["text"], r["token_ids"]) for r in rows] == [(e.text, e.token_ids) for e in expected]
    exact = (model.tokenizer.encode_chat(CHAT), expected[0].token_ids)
    assert recorded.exact_tokens(rows[0], model.tokenizer) == exact
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and "Zoë" in path.read_text()
    assert not [word for word in (KEY, "127.0", '"ada"', "pepper") if word in json.dumps(rows)]
