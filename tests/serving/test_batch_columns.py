"""A batch's input is the user's data, and is copied whole to the JSONL or table output."""

import csv
import json
from pathlib import Path

import pytest

from tests.chats import TEMPLATES, with_template
from tidar_jax import decode
from tidar_jax.cli.main import main
from tidar_jax.files import read_log, write_log

REVIEWS = "id,prompt,text,steps,error,reply_text\nr1,One day,Boils,3,none,a\nr2,Mina,Dim,5,hum,b\n"
WEATHER = "ID,prompt,temperature,mode,max_new_tokens\nw1,One day,31,car,2\nw2,Mina,-4,train,\n"


@pytest.fixture(scope="module")
def model(joint_model):
    return with_template(joint_model, TEMPLATES["qwen"])


@pytest.fixture(autouse=True)
def in_a_folder(model, tmp_path, monkeypatch):
    monkeypatch.setattr("tidar_jax.cli.flags.load_model", lambda args: model)
    monkeypatch.chdir(tmp_path)


def serve(source, output, *flags):
    command = f"serve --model tiny --max-new-tokens 5 --mode ar --input {source} --output {output}"
    return main([*command.split(), *flags])


def reply(model, prompt, length=5):
    return decode(model, [prompt], mode="ar", max_new_tokens=length)[0].text


def read_rows(name):
    if name.endswith(".jsonl"):
        return read_log(Path(name))
    with Path(name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter="\t" if name.endswith(".tsv") else ","))


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.tsv"])
def test_reply_fields_are_renamed_if_an_input_column_has_their_name(model, output):
    Path("in.csv").write_text(REVIEWS)
    assert serve("in.csv", output) == serve("in.csv", output) == 0  # "error" is not counted as one
    for given, row in zip(read_rows("in.csv"), read_rows(output), strict=True):
        assert list(row.items())[: len(given)] == list(given.items())
        assert row["reply_reply_text"] == reply(model, given["prompt"])
        assert (int(row["reply_steps"]), row["finish_reason"]) == (4, "length")


def test_a_column_is_an_option_only_if_it_is_listed(model, capsys):
    Path("in.csv").write_text(WEATHER)
    for output, flags, lengths, notice in [
        ("data.csv", [], (5, 5), "temperature mode max_new_tokens"),
        (
            "listed.csv",
            ["--option-columns", "Max_New_Tokens"],
            (2, 5),
            "temperature mode to use",
        ),
    ]:
        assert serve("in.csv", output, *flags) == 0
        log = capsys.readouterr().err
        assert log.count("--option-columns") == 1 and notice in log
        for given, row, length in zip(read_rows("in.csv"), read_rows(output), lengths, strict=True):
            assert row.items() >= given.items() and "id" not in row
            assert row["text"] == reply(model, given["prompt"], length)
    assert (
        serve("in.csv", "listed.csv") == 2 and "another option_columns" in capsys.readouterr().err
    )


def test_every_key_of_json_comes_back(model):
    rows = [
        {"id": 2**70, "prompt": "Mina", "max_new_tokens": 2, "text": {"a": [0.1, None]}},
        {"id": None, "prompt": "Mina", "top_p": 7, "error": "mine"},
        {"id": "c", "prompt": "Mina", "reasoning": "mine", "logprobs": 0},
    ]
    write_log(Path("lines.json"), rows)
    Path("array.json").write_text("\ufeff\n" + json.dumps([*rows, "One day", 7], indent=2))
    for source in ("lines.json", "array.json"):
        assert serve(source, f"{source}.jsonl") == serve(source, f"{source}.jsonl") == 1
        first, bad, scored, *others = read_rows(f"{source}.jsonl")
        assert first.items() >= (rows[0] | {"reply_text": reply(model, "Mina", 2)}).items()
        assert bad.items() >= rows[1].items() and "top_p" in bad["reply_error"]
        assert scored["reasoning"] == "mine" and len(scored["logprobs"]) == 5
    assert others[0]["text"] == reply(model, "One day")
    assert others[1] == {"id": 5, "error": "row 5 is not a JSON object"}

    assert serve("lines.json", "out.csv") == 1
    first, _, scored = read_rows("out.csv")
    assert json.loads(first["text"]) == rows[0]["text"] and first["id"] == str(2**70)
    assert scored["logprobs"] == "0" and len(json.loads(scored["reply_logprobs"])) == 5


def test_text_stays_text_in_a_spreadsheet():
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\tx", "\rx", "-2+3"]
    others = ["-4", "+1.5e-3", "-", "a;=1", 'a "b"\nc', "é🍵"]
    rows = [{"prompt": "One", "=note": note, "regex": "=A1"} for note in formulas + others]
    write_log(Path("in.jsonl"), rows)
    assert serve("in.jsonl", "out.csv") == 0
    rows = read_rows("out.csv")
    assert [row["'=note"] for row in rows] == [f"'{note}" for note in formulas] + others
    assert {row["text"] for row in rows} == {"'=A1"} and '"a;=1"' in Path("out.csv").read_text()


@pytest.mark.thorough
@pytest.mark.parametrize("output", ["out.csv", "out.tsv"])
def test_a_table_resumes_wherever_it_was_truncated(output, capsys):
    table = '\ufeffprompt,"a\nnote"\nOne,"x\n""y""\nz"\n,no prompt\nMina,é;=1\n'
    Path("in.csv").write_text(table)
    assert serve("in.csv", output) == 1
    whole = Path(output).read_bytes()
    assert [row["a\nnote"] for row in read_rows(output)] == ['x\n"y"\nz', "no prompt", "é;=1"]
    assert whole.startswith("\ufeffid".encode())  # as the input has it, for Excel
    breaks = [at + 1 for at, byte in enumerate(whole) if byte in b"\r\n\xc3"]
    for size in [1, *breaks, *range(10, len(whole), 40)]:
        Path(output).write_bytes(whole[:size])
        assert serve("in.csv", output) == 1 and Path(output).read_bytes() == whole
        assert "3 rows, 1 of them errors" in capsys.readouterr().err
    for edited in (whole.replace(b"One", b"Two"), whole + b"mine", b"my thesis"):
        Path(output).write_bytes(edited)
        assert serve("in.csv", output) == 2 and Path(output).read_bytes() == edited


def test_the_prompt_comes_from_a_named_column_or_a_template(model):
    Path("in.csv").write_text("Text;Said by;prompt\nOne {day};Otto;unused\n")
    assert serve("in.csv", "column.jsonl", "--prompt-column", "text") == 0
    assert read_rows("column.jsonl")[0]["text"] == reply(model, "One {day}")

    template = ["--template", "{{{Said by}}}: {text}"]
    chat = [{"role": "user", "content": "{Otto}: One {day}"}]
    write_log(Path("in.jsonl"), [{"Said by": "Otto", "Text": "One {day}"}, {"Text": "alone"}])
    assert serve("in.csv", "table.jsonl", *template) == 0
    assert serve("in.jsonl", "lines.jsonl", *template) == 1
    [from_table], [from_line, short] = read_rows("table.jsonl"), read_rows("lines.jsonl")
    expected = decode(model, [chat], mode="ar", max_new_tokens=5)[0].token_ids
    assert from_table["token_ids"] == from_line["token_ids"] == expected
    assert short == {"id": 2, "Text": "alone", "error": "the row has no 'Said by'"}


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("in.csv", ["--template", "{prompt} {prompt.__class__}"], "no column named 'prompt.__cl"),
        ("in.csv", ["--template", "{prompt} {prompt:>999999999}"], "no column named 'prompt:>"),
        ("in.csv", ["--template", "{prompt} }"], "lone brace"),
        ("in.csv", ["--template", "plain"], "needs a column in braces"),
        ("in.csv", ["--prompt-column", "story"], "a column named story"),
        ("in.csv", ["--option-columns", "seed"], "no column named 'seed'"),
        ("in.csv", ["--option-columns", "text"], "'text' is not an option"),
        ("in.jsonl", ["--option-columns", "seed"], "is for a table"),
        ("in.jsonl", ["--prompt-column", "promt"], "did you mean prompt?"),
        ("cut.json", [], "not a valid JSON array"),
        ("wrapped.json", [], "spreads JSON over several lines"),
    ],
)
def test_ambiguous_input_is_refused_before_any_output(source, flags, cause, capsys):
    Path("in.csv").write_text(REVIEWS)
    Path("in.jsonl").write_text('{"prompt": "One"}')
    Path("wrapped.json").write_text(json.dumps({"rows": [{"prompt": "One"}]}, indent=2))
    Path("cut.json").write_text('[{"prompt": "One"}, {"pro')
    assert serve(source, "out.jsonl", *flags) == 2 and cause in capsys.readouterr().err
    assert not Path("out.jsonl").exists()


def test_a_data_set_s_own_prediction_is_data(model):
    rows = [{"prompt": "One day", "prediction": value} for value in (1, {"label": "good"})]
    write_log(Path("in.jsonl"), rows)
    assert serve("in.jsonl", "out.jsonl") == 0
    for given, row in zip(rows, read_rows("out.jsonl"), strict=True):
        assert (row["prediction"], row["text"]) == (given["prediction"], reply(model, "One day"))


def test_openai_s_rows_follow_the_server_s_rule_for_fields(model, capsys):
    extras = [{"n_predict": 2, "origin": "ide", "store": True}, {"mirostat": 2}]
    extras.append({"prompt": [1] * (model.params.config.context_len + 1)})
    rows = [{"url": "/v1/completions", "body": {"prompt": "One day"} | more} for more in extras]
    write_log(Path("in.jsonl"), rows)
    assert serve("in.jsonl", "out.jsonl") == 1
    served, refused, overlong = read_rows("out.jsonl")
    assert served["response"]["body"]["choices"][0]["text"] == reply(model, "One day", 2)
    assert "'origin' is ignored" in capsys.readouterr().err
    assert refused["error"]["message"].startswith("mirostat: ")
    assert overlong["error"]["code"] == "context_length_exceeded"
