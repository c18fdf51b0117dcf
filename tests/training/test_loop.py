import shutil

import jax
import numpy as np
import pytest

import tidar_jax
from tests.support import ROOT, losses
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.errors import validated
from tidar_jax.files import read_json, read_log, write_json, write_log
from tidar_jax.training import loop
from tidar_jax.training.config.loading import override, read_config
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.train import train


def test_smoke_logs_every_step_and_learns_in_both_stages(smoke_run):
    rows = read_log(smoke_run / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[29]["ar"] < rows[0]["ar"] - 1
    assert rows[59]["diffusion"] < rows[30]["diffusion"] - 0.5
    assert len(rows[59]["agreement"]) == 4 and rows[59]["gradient_norm"] > 0
    tokens = rows[59]["tokens"] - rows[58]["tokens"]
    assert rows[59]["tokens_per_second"] * rows[59]["seconds_per_step"] == pytest.approx(tokens)
    assert 400 < tokens <= 8 * 64 and rows[59]["mfu"] > 0
    saved = sorted(int(path.name) for path in smoke_run.glob("checkpoints/*"))
    assert saved == [*range(10, 61, 10)]


@pytest.mark.slow
def test_a_pretrained_model_trains_on_in_bfloat16_with_other_data_in_its_second_stage(
    joint_run, tmp_path
):
    chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Otto."}]
    write_log(tmp_path / "chat.jsonl", [{"messages": chat}] * 9)
    (tmp_path / "more.yaml").write_text(
        f"""
        dtype: bfloat16
        model: {{pretrained: {joint_run}}}
        data: {{train: "builtin:stories", seq_len: 64}}
        stages:
          tidar: {{steps: 20, learning_rate: 3e-3, reveal: 0.1, loss: {{ar: 0.5, diffusion: 0.5}}}}
          chat:
            steps: 30
            learning_rate: 3e-3
            loss: {{ar: 1}}
            data:
              seq_len: 32
              train: [{{source: {tmp_path}/chat.jsonl, weight: 3}}, "builtin:stories"]
        log_every: 1
        """
    )
    train(read_config(tmp_path / "more.yaml"), tmp_path / "run")
    rows = read_log(tmp_path / "run" / "metrics.jsonl")
    assert rows[0]["ar"] < 1 and rows[19]["loss"] < rows[0]["loss"]
    assert rows[0]["diffusion"] < 4  # it kept its trained mask: a new one scores over 6
    assert rows[-1]["tokens"] - rows[-2]["tokens"] <= 8 * 32
    stored = read_model(tmp_path / "run")
    assert stored.backbone["embedding"].dtype == np.float32
    assert stored.drafter.config.revealed_blocks and stored.drafter.config.draft_len == 4
    [reply] = tidar_jax.decode(tidar_jax.load(tmp_path / "run"), [chat[:1]], mode="ar")
    assert (reply.text, reply.finish_reason) == ("Otto.", "stop")


def test_data_can_be_packed_ahead_of_training(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDAR_DATA_CACHE", str(tmp_path / "cache"))
    for run in ("one", "another"):  # each trains its tokenizer, and they must come out alike
        assert main(f"train --config smoke --run-dir {tmp_path}/{run} --prepare-only".split()) == 0
    assert len(list(tmp_path.glob("cache/*/tidar.json"))) == 1
    assert not list(tmp_path.glob("*/metrics.jsonl"))


def test_a_second_stage_on_the_same_data_continues_with_the_next_rows(tmp_path, monkeypatch):
    starts, batches = [], loop.batches
    monkeypatch.setattr(loop, "batches", lambda r, s, rows: starts.extend(s) or batches(r, s, rows))
    stage = {"steps": 2, "warmup_steps": 0, "loss": {"ar": 1, "diffusion": 0}}
    train(read_config("smoke", {"stages": {"ar": stage, "tidar": stage}}), tmp_path)
    assert starts == [0, 8, 16, 24]


@pytest.mark.slow
def test_tensorboard_a_profile_a_borrowed_tokenizer_and_checkpoints_kept_elsewhere(
    smoke_run, tmp_path
):
    from tensorboardX.proto.event_pb2 import Event

    overrides = {"stages.tidar.steps": 0, "model.tokenizer": str(smoke_run)}
    overrides |= {"tensorboard": True, "profile_steps": 1, "checkpoint_dir": str(tmp_path / "far")}
    overrides |= {"checkpoint_every": 5, "keep_checkpoints": 1, "keep_every": 20}
    run = tmp_path / "run"
    train(read_config("smoke", overrides), run)
    assert losses(run) == losses(smoke_run)[:30]
    assert sorted(path.name for path in (tmp_path / "far").glob("*/")) == ["20", "30"]
    assert not tidar_jax.load(run).can_draft
    assert list(run.glob("profile/**/*.xplane.pb"))

    [events], logged = run.glob("tensorboard/*"), []
    records = events.read_bytes()
    while records:  # a length and its checksum, the event, and its checksum
        size = int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12 : 12 + size]), records[16 + size :]
        logged += [value.simple_value for value in event.summary.value if value.tag == "loss"]
    assert logged == losses(run)


def test_show_data_marks_the_scored_tokens_and_writes_no_run(tmp_path, capsys):
    write_log(tmp_path / "a.jsonl", [{"prompt": "Hot is", "completion": " not cold."}])
    flags = ["--data.train", str(tmp_path / "a.jsonl"), "--run-dir", str(tmp_path / "run")]
    assert main(["train", "--config", "smoke", "--show-data", *flags]) == 0
    assert "Hot is⟦ not cold.<|endoftext|>⟧" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_a_run_records_its_provenance(smoke_run):
    made_by = read_json(smoke_run / "origin.json")
    assert made_by["code"]["jax"] == jax.__version__ and made_by["drafter"]["draft_len"] == 4
    [digest] = made_by["data"].values()
    assert digest in (smoke_run / "checkpoints/60/description/metadata").read_text()


@pytest.mark.thorough
def test_a_base_model_learns_to_stop_and_its_export_keeps_the_rest(tmp_path):
    base = shutil.copytree(ROOT / "tests/formats/v1/export", tmp_path / "base")
    generation = {"eos_token_id": 5, "pad_token_id": 7, "do_sample": True, "top_k": 3}
    write_json(base / "generation_config.json", generation)
    write_log(tmp_path / "a.jsonl", [{"instruction": "Hi", "output": "Bye"}])
    changes = {"model.pretrained": str(base), "data.train": str(tmp_path / "a.jsonl")}
    changes |= {"data": {"seq_len": 32}, "optimizer.name": "lion", "stages.ar": {"steps": 40}}
    changes["stages.ar"] |= {"learning_rate": 1e-2, "loss": {"ar": 1}}
    train(validated(TrainConfig, override({}, changes)), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "model")
    kept = read_json(tmp_path / "model/generation_config.json")
    assert kept == generation | {"eos_token_id": [5, 0]}
    chat = [{"role": "user", "content": "Hi"}]
    [reply] = tidar_jax.decode(tidar_jax.load(tmp_path / "model"), [chat], mode="ar")
    assert (reply.text, reply.finish_reason) == ("Bye", "stop")


@pytest.mark.slow
def test_an_untied_model_with_sgd_resumes_and_logs_to_weights_and_biases(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    changes = {"model.tied_embeddings": False, "optimizer.name": "sgd", "wandb": "trial"}
    for steps in (0, 3):
        train(read_config("smoke", changes | {"stages.tidar.steps": steps}), tmp_path)
    backbone = read_model(tmp_path).backbone
    assert len(losses(tmp_path)) == 33 and (backbone["readout"] != backbone["embedding"]).any()
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{read_json(tmp_path / 'origin.json')['id']}.wandb"}
    assert b"agreement/1" in logs[-1].read_bytes()
