import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import tidar_jax
from tests.support import REFERENCES, ROOT, causal_logits
from tidar_jax.checkpoints.drafters import drafter_file, matching, taught
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, write_json


@pytest.mark.parametrize("run", ["joint_run", "drafter_run"])
def test_an_export_holds_the_whole_run_unrounded(run, request, tmp_path):
    run = request.getfixturevalue(run)
    assert main(["export", str(run), str(tmp_path)]) == 0
    ours, theirs = read_model(run), read_model(tmp_path)
    assert (ours.config, ours.drafter.config) == (theirs.config, theirs.drafter.config)
    arrays = ([m.backbone, m.drafter.weights, m.drafter.shortlist] for m in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, *arrays)
    assert ours.tokenizer.backend.to_str() == theirs.tokenizer.backend.to_str()
    assert len({path.stat().st_mode for path in tmp_path.glob("*.*")}) == 1
    assert str(run.parent) not in (tmp_path / "tidar/drafter.safetensors").read_text("latin-1")


@pytest.mark.parametrize(
    ("name", "quantize"), [("out", None), ("out.gguf", None), ("out", "int8")], ids=str
)
@pytest.mark.filterwarnings("ignore:matrices with 16 inputs")
def test_an_export_drafts_with_the_taught_drafter_on_another_machine(
    name, quantize, tmp_path, monkeypatch
):
    stored = ROOT / "tests/formats/v1"
    source = shutil.copytree(stored / "export", tmp_path / "source")
    shutil.rmtree(source / "tidar")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "here"))
    model, drafter = read_model(source), drafter_file.read(stored / "drafter_run").drafter
    taught.folder_for(model).mkdir(parents=True)
    taught.store(model, matching.file_for(model, drafter, str(source)))
    before = tidar_jax.load(source, dtype="float32")
    written = export(source, tmp_path / name, quantize)

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "elsewhere"))
    after = tidar_jax.load(written, dtype="float32")
    assert after.can_draft and after.params.drafter == drafter.config
    options = {"draft_len": 4, "layout": "linear", "max_new_tokens": 24}
    [then], [now] = (tidar_jax.decode(one, "One day", **options) for one in (before, after))
    assert (now.token_ids, now.steps) == (then.token_ids, then.steps) and now.steps < 20


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_it_writes_what_transformers_wrote(name, tmp_path):
    export(REFERENCES / name, tmp_path)
    shards = (REFERENCES / name).glob("*.safetensors")
    tensors = {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), tensors)
    ours, theirs = (read_json(folder / "config.json") for folder in (tmp_path, REFERENCES / name))
    shared = ours.keys() & theirs.keys() - {"eos_token_id"}
    assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
    assert read_model(tmp_path).config == read_model(REFERENCES / name).config


def test_it_keeps_what_the_makers_set(tmp_path):
    source = shutil.copytree(ROOT / "tests/formats/v1/export", tmp_path / "source")
    theirs = {
        "config.json": {"bos_token_id": 3, "pad_token_id": 4, "attention_dropout": 0.25},
        "generation_config.json": {
            "do_sample": True,
            "temperature": 0.5,
            "top_k": 9,
            "min_length": 2,
        },
        "tokenizer_config.json": {"padding_side": "left", "model_max_length": 99},
    }
    for name, values in theirs.items():
        write_json(source / name, read_json(source / name) | values)
    export(source, tmp_path / "model")
    for name in theirs:
        assert read_json(tmp_path / "model" / name) == read_json(source / name)
    export(export(source, tmp_path / "a.gguf"), tmp_path / "back")
    assert read_model(tmp_path / "back").sampling_defaults == {"temperature": 0.5, "top_k": 9}
    for_a_run = read_model(tmp_path / "a.gguf").published["generation_config.json"]
    assert for_a_run == {"do_sample": True, "temperature": 0.5, "top_k": 9}


def test_it_overwrites_nothing_and_a_newer_format_is_refused(tmp_path):
    export(REFERENCES / "qwen2", tmp_path)
    with pytest.raises(UsageError, match="already holds"):
        export(REFERENCES / "qwen3", tmp_path)
    config = read_json(tmp_path / "config.json")
    write_json(tmp_path / "config.json", config | {"tidar_format_version": 2})
    with pytest.raises(UsageError, match="format version 2"):
        tidar_jax.load(tmp_path)


@pytest.mark.slow
def test_transformers_gives_the_same_tokens_and_logits(joint_run, joint_model, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    export(joint_run, tmp_path)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("Mina had a naïve kite.")
    assert ids == joint_model.tokenizer.encode("Mina had a naïve kite.")
    expected = model(torch.tensor([ids])).logits[0].detach().numpy()
    np.testing.assert_allclose(
        causal_logits(joint_model.params, np.array(ids)), expected, atol=1e-3
    )
