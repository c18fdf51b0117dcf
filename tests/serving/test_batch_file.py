import dataclasses
import fcntl
import json

import pytest

from tests.chats import TEMPLATES, with_template
from tests.serving.live import break_steps_of
from tidar_jax import Engine, decode
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log, write_log
from tidar_jax.serving import batch_file

SAMPLING = {"max_new_tokens": 12, "temperature": 1.5}


@pytest.fixture
def serve(joint_model, tmp_path, monkeypatch):
    monkeypatch.setattr("tidar_jax.cli.flags.load_model", lambda args: joint_model)
    monkeypatch.setattr(batch_file, "WINDOW", 4)

    def run(name, *flags):
        files = ["--input", str(tmp_path / name), "--output", str(tmp_path / "out.jsonl")]
        options = ["--max-new-tokens", "12", "--temperature", "1.5", "--seed", "100"]
        return main(["serve", "--model", "joint", *files, *options, *flags])

    return run


def alone(model, prompt, **options):
    """The expected output row. Its step count depends on the batch, but its text does not."""
    [completion] = decode(model, [prompt], **SAMPLING | options | {"mode": "ar"})
    return {key: getattr(completion, key) for key in ("text", "token_ids", "finish_reason")}


def test_rows_can_set_options_and_a_bad_row_does_not_affect_the_others(
    serve, joint_model, tmp_path, capsys
):
    lines = [
        b'\xef\xbb\xbf{"id": "a", "prompt": "One day", "max_new_tokens": 40, "note": [1]}',
        b"",
        b'\xef\xbb\xbf{"prompt": "One day", "mode": "ar", "Mode": "easy", "temperature": null}',
        b'{"prompt": ' + b"[" * 100_000,
        b'{"id": 9, "prompt": "One", "top_p": 2}',
        b'{"prompt": "caf\xe9"}',
        b'{"text": "no prompt"}',
        json.dumps({"prompt": "long " * 999}).encode(),
        b'{"Prompt": [5, 6], "seed": 7, "stop": " ", "temprature": 0}',
    ]
    (tmp_path / "in.JSONL").write_bytes(b"\r\n".join(lines))
    assert serve("in.JSONL") == 1
    first, second, *bad, last = rows = read_log(tmp_path / "out.jsonl")
    assert [row["id"] for row in rows] == ["a", 3, 4, 9, 6, 7, 8, 9]
    assert (
        first.items()
        >= (alone(joint_model, "One day", max_new_tokens=40, seed=100) | {"note": [1]}).items()
    )
    assert second.items() >= alone(joint_model, "One day", seed=101).items()
    assert second["Mode"] == "easy" and second["steps"] == len(second["token_ids"]) - 1
    assert last.items() >= alone(joint_model, [5, 6], seed=7, stop=" ").items()
    causes = ["not valid JSON", "top_p", "not UTF-8", "either 'prompt'", "context"]
    for row, cause in zip(bad, causes, strict=True):
        assert "steps" not in row and cause in row["error"]
    log = capsys.readouterr().err
    assert log.count("'note'") == log.count("'temprature'") == 1
    assert log.count("did you mean temperature?") == 1 and "8 rows, 5 of them errors" in log


@pytest.mark.parametrize("error", [RuntimeError("no memory"), UsageError("past a limit")])
def test_a_step_that_raises_fails_one_row_of_eight(
    serve, joint_model, tmp_path, monkeypatch, error
):
    prompts = [[10 + index, 5, 6] for index in range(8)]
    expected = [alone(joint_model, prompt, seed=100 + at) for at, prompt in enumerate(prompts)]
    rows = [{"prompt": prompt} for prompt in prompts]
    in_kind = {"url": "/v1/completions", "body": {"prompt": [prompts[0], prompts[3]], "seed": 102}}
    write_log(tmp_path / "in.jsonl", [*rows, in_kind])
    monkeypatch.setattr(batch_file, "WINDOW", 16)
    break_steps_of(prompts[3], monkeypatch, error)
    assert serve("in.jsonl") == 1
    *rows, in_kind = read_log(tmp_path / "out.jsonl")
    assert rows[3].keys() == {"id", "prompt", "error"} and str(error) in rows[3]["error"]
    assert all(rows[at].items() >= expected[at].items() for at in (0, 1, 2, 4, 5, 6, 7))
    code = "invalid_request" if isinstance(error, UsageError) else "server_error"
    assert in_kind["response"] is None and in_kind["error"]["code"] == code


def test_it_writes_as_it_goes_and_resumes_with_no_row_lost_or_doubled(
    serve, joint_model, tmp_path, monkeypatch
):
    prompts = [f"Mina had {number} red" for number in range(16)]
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    out, add, added = tmp_path / "out.jsonl", Engine.submit, []

    def add_until_interrupted(engine, request):
        added.append(request.seed - 100)
        assert added[-1] < len(read_log(out)) + 4  # it reads no further ahead than its window
        if len(added) == 10:
            raise KeyboardInterrupt
        return add(engine, request)

    with monkeypatch.context() as watched:
        watched.setattr(Engine, "submit", add_until_interrupted)
        assert serve("in.txt") == 130
        written = len(read_log(out))
        with out.open("a") as file:
            file.write(f'{{"id": {written + 1}, "te')
        assert serve("in.txt") == serve("in.txt") == 0
    assert 0 < written < 10 and added[10:] == list(range(written, 16))
    for index, (row, prompt) in enumerate(zip(read_log(out), prompts, strict=True)):
        assert (
            row.items()
            >= (alone(joint_model, prompt, seed=100 + index) | {"id": index + 1}).items()
        )


def test_other_files_and_other_jobs_results_are_never_overwritten(
    serve, joint_model, tmp_path, capsys, monkeypatch
):
    out = tmp_path / "out.jsonl"

    def refused(cause, *arguments):
        before = out.read_bytes()
        assert serve(*arguments) == 2 and cause in capsys.readouterr().err
        assert out.read_bytes() == before

    write_log(tmp_path / "in.jsonl", [{"prompt": "One day"}])
    out.write_text("my thesis")
    refused("not the output of a batch job", "in.jsonl")
    refused("a separate, regular file", "out.jsonl")
    refused("no input file", "missing.jsonl")
    out.unlink()
    assert serve("in.jsonl") == 0
    refused("another top_k", "in.jsonl", "--top-k", "3")
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        refused("another job is writing", "in.jsonl")
    for edited in (out.read_text() * 2, '{"id": 12, "text": ""}\n', "my thesis"):
        out.write_text(edited)
        refused("not the input's next row", "in.jsonl")
    retrained = dataclasses.replace(joint_model, fingerprint="other")
    monkeypatch.setattr("tidar_jax.cli.flags.load_model", lambda args: retrained)
    refused("another checkpoint", "in.jsonl")
    write_log(tmp_path / "in.jsonl", [{"prompt": "Two days"}])
    refused("another input", "in.jsonl")
    out.write_text("")
    refused("negative_prompt", "in.jsonl", "--negative-prompt", "long " * 999)
    (tmp_path / "out.jsonl.job").write_text("#!/bin/sh")
    refused("out.jsonl.job", "in.jsonl")


CLEAN = 'id,prompt,max_new_tokens,note\na,"One day, she",,=1+1\nb,"Mina\nhad ""a""",3,\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", CLEAN),
        ("in.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n").replace("prompt", " Prompt") + ",,,\r\n"),
        (
            "in.csv",
            'sep=;\nID;prompt;max_new_tokens;note\na;One day, she;;=1+1\n\nb;"Mina\nhad ""a""";3',
        ),
        ("in.tsv", CLEAN.replace(",", "\t").replace("\t she", ", she")),
    ],
    ids=["clean", "from Windows", "semicolons", "tabs"],
)
def test_common_variants_of_a_table_are_read(serve, joint_model, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    flags = ["--option-columns", "max_new_tokens"]
    assert serve(name, *flags) == serve(name, *flags) == 0
    first, second = read_log(tmp_path / "out.jsonl")
    expected = alone(joint_model, "One day, she", seed=100) | {"id": "a", "note": "=1+1"}
    assert first.items() >= expected.items()
    expected = alone(joint_model, 'Mina\nhad "a"', seed=101, max_new_tokens=3) | {"id": "b"}
    assert second.items() >= expected.items()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"One day\nMina had\n", "a column named prompt"),
        (b"prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        (b'prompt\nOne\n"Mina\nhad\n', "line 3 is badly quoted"),
        ("prompt\nOne\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_whole(serve, tmp_path, capsys, content, cause):
    (tmp_path / "in.csv").write_bytes(content)
    assert serve("in.csv") == 2 and cause in capsys.readouterr().err
    assert not (tmp_path / "out.jsonl").exists()


def test_a_bad_row_of_a_table_fails_only_that_row(serve, tmp_path):
    rows = [
        "prompt, regex, stop",
        "a, b, c, d",
        '"Hi," she said',
        'a, "x,[0-9]yz", "[""z"",""y""]"',
    ]
    (tmp_path / "in.csv").write_text("\n".join(rows))
    assert serve("in.csv", "--option-columns", "regex", "stop") == 1
    long, quoted, good = read_log(tmp_path / "out.jsonl")
    assert "more cells" in long["error"] and "badly quoted" in quoted["error"]
    assert good["id"] == 4 and good["text"][:-1] == "x,"


@pytest.fixture
def chat_model(joint_model, serve, monkeypatch):
    model = with_template(joint_model, TEMPLATES["qwen"])
    model = dataclasses.replace(model, sampling_defaults={"top_k": 2, "temperature": 9})
    monkeypatch.setattr("tidar_jax.cli.flags.load_model", lambda args: model)
    return model


def test_prompts_as_chats_and_the_model_s_defaults(serve, chat_model, tmp_path, capsys):
    (tmp_path / "in.txt").write_text("One day\nMina had\n")
    user, system = {"role": "user", "content": "One day"}, {"role": "system", "content": "Otto"}
    for flags, prompt, options in [
        ([], "One day", {}),
        (["--as-chat"], [user], {}),
        (["--system", "Otto", "--defaults", "model"], [system, user], {"top_k": 2}),
    ]:
        assert serve("in.txt", *flags) == 0
        assert capsys.readouterr().err.count("--as-chat") == (not flags)
        expected = alone(chat_model, prompt, seed=100, **options)
        assert read_log(tmp_path / "out.jsonl")[0].items() >= expected.items()
        (tmp_path / "out.jsonl").unlink()


def test_openai_batch_rows_get_openai_batch_results(serve, chat_model, tmp_path):
    chat = [{"role": "user", "content": "One day"}]
    bodies = [
        ("/v1/chat/completions", {"model": "gpt", "messages": chat, "n": 2, "seed": 7}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/responses", {"input": "One day"}),
        ("/v1/chat/completions", {"messages": chat, "logit_bias": {"0": 100}, "logprobs": True}),
    ]
    rows = [
        {"custom_id": f"r{at}", "method": "POST", "url": url, "body": body}
        for at, (url, body) in enumerate(bodies)
    ]
    write_log(tmp_path / "in.jsonl", rows)
    assert serve("in.jsonl") == serve("in.jsonl") == 1
    first, bad, second, ended = rows = read_log(tmp_path / "out.jsonl")
    assert [row["custom_id"] for row in rows] == ["r0", "r1", "r2", "r3"]
    texts = [choice["message"]["content"] for choice in first["response"]["body"]["choices"]]
    assert texts == [alone(chat_model, chat, seed=seed)["text"] for seed in (7, 8)]
    assert first["error"] is bad["response"] is None and "/v1/responses" in bad["error"]["message"]
    [message] = second["response"]["body"]["output"]
    assert message["content"][0]["text"] == alone(chat_model, chat, seed=102)["text"]
    [choice] = ended["response"]["body"]["choices"]
    assert choice["finish_reason"] == "stop" and choice["logprobs"]["content"] == []
