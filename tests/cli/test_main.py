import os
import subprocess
import sys

import pytest

from tests.support import ROOT, traces
from tidar_jax import decode
from tidar_jax.cli.main import main
from tidar_jax.cli.train import parse_overrides


@pytest.mark.slow
def test_serve_prints_text_and_path_and_keeps_compilations(joint_run, joint_model, tmp_path):
    ours = ("JAX_COMPILATION_CACHE_DIR", "XLA_FLAGS")
    environment = {k: v for k, v in os.environ.items() if k not in ours}
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    flags = ["--max-new-tokens", "12", "--temperature", "1", "--seed", "3", "--dtype", "float32"]
    command = [
        sys.executable,
        "serve/serve.py",
        "--model",
        joint_run,
        "--prompt",
        "One day",
        *flags,
    ]
    result = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    )
    [expected] = decode(joint_model, "One day", max_new_tokens=12, temperature=1, seed=3)
    assert result.stdout == expected.text + "\n"
    assert joint_model.compute_path in result.stderr
    assert list(tmp_path.rglob("tidar-jax/xla/jit_verify-*"))


def test_decoding_imports_no_training_library():
    code = "import sys, tidar_jax.cli.main as cli; cli.make_parser();"
    code += "print({'grain', 'orbax.checkpoint', 'tensorflow_datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def test_the_train_launcher_reports_a_mistake_in_one_line():
    command = [sys.executable, "train/train.py", "--config", "smoke", "--model.widht", "8"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2
    line = "tidar: error: smoke: model.widht: unknown key (did you mean width?)\n"
    assert result.stderr.endswith(line)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "command"),
        ("train --config smoke --data.train missing.txt", "missing.txt"),
        ("train --config smoke --mesh.fsdp 4096", "devices"),
        ("train --config smoke --data.seq_len 9999", "context"),
        ("train --config smoke --seed", "--seed needs a value"),
        ("train --config smoke --stages.ar.warmup_steps 99", "warmup_steps 99"),
        ("train --config smoke --stages.ar.microbatches 3", "does not divide"),
        ("train --config smoke --data.train {inputs}/empty.txt", "empty.txt is empty"),
        ("train --config smoke --data.train {inputs}/bad.jsonl", "bad.jsonl line 3"),
        ("train --config smoke --stages.tidar.data.train {inputs}/bad.jsonl", "bad.jsonl line 3"),
        ("train --config smoke --data.valid missing.txt", "missing.txt"),
        ("train --config smoke --processes 2", "--coordinator"),
        ("sweep --config smoke", "no sweep section"),
        ("sweep --config tinystories/heads_cpu --data.train missing.txt", "missing.txt"),
        ("sweep --config tinystories/heads_cpu --only wide", "there are heads_6"),
        ("report .", "neither a run nor a sweep"),
        ("export missing out", "no model or run at missing"),
        ("eval --model . --data missing.txt", "missing.txt"),
        ("serve --model . --prompt a", "no config.json"),
        ("serve --model . --prompt a --top-p 2", "top_p"),
        ("serve --model . --prompt a --dtype int8", "dtype"),
        ("serve --model . --prompt a --temprature 1", "temprature"),
        ("serve --model . --prompt a --port 80", "--port needs --http"),
        ("serve --model . --http --cache-tokens 5", "cache_tokens"),
        ("serve --model . --prompt a --token-budget 64", "needs --http or --input"),
        ("check --quantize int4", "needs --model"),
        ("bench serve --url localhost", "http://"),
        ("serve --model . --http --trace", "--trace needs"),
        ("bench decode --limit 0", "--limit"),
        ("bench decode --json missing/out.json", "the folder for"),
        ("bench ceiling --acceptance 2", "--acceptance"),
    ],
)
def test_a_usage_error_is_one_line_comes_before_compiling_and_leaves_no_files(
    arguments, cause, capsys, tmp_path, tmp_path_factory, monkeypatch
):
    inputs = tmp_path_factory.mktemp("inputs")
    (inputs / "empty.txt").write_text("\n")
    (inputs / "bad.jsonl").write_text('{"text": "a"}\n\n{"text": "b')
    monkeypatch.chdir(tmp_path)
    with traces() as compiled:
        assert main(arguments.format(inputs=inputs).split()) == 2
    assert not compiled
    out, error = capsys.readouterr()
    assert cause in error and error.count("\n") == 1 and not out
    assert not list(tmp_path.iterdir())


def test_overrides():
    arguments = ["--a.b-c", "1e-3", "--d=--e", "--f", "null"]
    assert parse_overrides(arguments) == {"a.b_c": "1e-3", "d": "--e", "f": None}
    assert parse_overrides(["--a", '["x"]', "--b", "[xy].txt"]) == {"a": ["x"], "b": "[xy].txt"}
