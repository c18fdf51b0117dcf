"""Each family learns a drafter, and trains jointly on a mesh, on texts past its window."""

import shutil

import numpy as np
import pytest
import tokenizers

import tidar_jax
from tests.families import FOLDER, MAIN, recorded
from tests.support import REFERENCES, losses
from tests.training.test_devices import finish, start
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.files import write_log
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.train import train


def with_tokenizer(source, folder):
    """Its tokens are characters."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({chr(48 + i): i for i in range(64)}, []))
    Tokenizer(backend).save(shutil.copytree(source, folder))
    return str(folder)


def as_text(tokens):
    return "".join(chr(48 + token) for token in tokens)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN, "gpt_oss"])
def test_a_drafter_learns_the_answers(name, tmp_path):
    prompt, reply = (recorded(name)[key].tolist() for key in ("prompt", "after_long"))
    write_log(tmp_path / "prompts.jsonl", [{"prompt": as_text(prompt)}])
    overrides = {
        "model.pretrained": with_tokenizer(FOLDER / name, tmp_path / "model"),
        "drafter": {"layers": 1, "head_width": 64, "shortlist_size": 0, "copy_match": 0},
        "data": {"train": str(tmp_path / "prompts.jsonl"), "seq_len": 96},
        "answers": {"count": 1, "max_new_tokens": 24},
        "stages.draft": {"steps": 200, "learning_rate": 1e-2, "loss": {"greedy_temperature": 0}},
    }
    train(read_config("drafter", overrides), tmp_path / "run")
    model = tidar_jax.load(tmp_path / "run", dtype="float32")
    [fast] = tidar_jax.decode(model, [prompt], max_new_tokens=24, layout="linear", draft_len=4)
    assert fast.token_ids == reply and fast.steps <= 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4"])
def test_it_trains_jointly_with_sinks_and_with_shared_keys(name, tmp_path):
    texts = np.random.default_rng(0).integers(64, size=(4, 63))
    write_log(tmp_path / "texts.jsonl", [{"text": as_text(text)} for text in texts])
    config = tmp_path / "config.yaml"
    config.write_text(
        f"model: {{pretrained: {with_tokenizer(FOLDER / name, tmp_path / 'model')}}}\n"
        f"data: {{train: {tmp_path / 'texts.jsonl'}, seq_len: 64}}\n"
        "stages: {tidar: {steps: 12, learning_rate: 0.01}}\n"
        "log_every: 1\n"
    )
    train(read_config(config), tmp_path / "run")
    first, *_, last = losses(tmp_path / "run")
    assert last < 0.8 * first
    exported = export(tmp_path / "run", tmp_path / "export")
    assert read_model(exported).config == read_model(FOLDER / name).config


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [*(FOLDER / name for name in MAIN), REFERENCES / "nemotron"],
    ids=lambda path: path.name,
)
def test_it_trains_jointly_on_four_devices_as_on_one(source, tmp_path):
    texts = np.random.default_rng(0).integers(64, size=(4, 63))
    write_log(tmp_path / "texts.jsonl", [{"text": as_text(text)} for text in texts])
    config = tmp_path / "config.yaml"
    config.write_text(
        f"model: {{pretrained: {with_tokenizer(source, tmp_path / 'model')}}}\n"
        f"data: {{train: {tmp_path / 'texts.jsonl'}, seq_len: 64}}\n"
        "stages: {tidar: {steps: 12, learning_rate: 0.01}}\n"
        "log_every: 1\n"
    )
    mesh = ["--mesh.fsdp", "2", "--mesh.tensor", "2", "--remat", "true"]
    job = start(4, "--config", config, "--run-dir", tmp_path / "four", *mesh)
    train(read_config(config), tmp_path / "one")
    [([shards], _)] = finish(job)
    layer = read_model(source).backbone["layer_0"]
    if "up" in layer:
        assert shards[0] == [16, 16]
    else:  # both axes split an expert's inner width
        assert shards[0] == [layer["expert_up"].shape[1] // 4, 32]
    ours, alone = (losses(tmp_path / name) for name in ("four", "one"))
    np.testing.assert_allclose(ours, alone, rtol=2e-3)
    assert ours[-1] < 0.8 * ours[0]
    assert read_model(tmp_path / "four").config == read_model(source).config
