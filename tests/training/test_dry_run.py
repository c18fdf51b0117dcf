import shutil

import pytest

from tests.support import REFERENCES
from tidar_jax.cli.main import main
from tidar_jax.files import read_json, read_log, write_json
from tidar_jax.training.config.loading import SHIPPED, read_config, read_values
from tidar_jax.training.dry_run import answers_cost, dry_run
from tidar_jax.training.sweeps.variants import read_sweep

NAMES = sorted(str(path.relative_to(SHIPPED).with_suffix("")) for path in SHIPPED.rglob("*.yaml"))
QUICK = ("smollm/sweep", "drafter_quick")


@pytest.fixture(scope="module")
def no_weights(tmp_path_factory):
    """Stands in for the pretrained models: a config.json of one small layer, and nothing else."""
    folder = tmp_path_factory.mktemp("model")
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 2048}
    write_json(folder / "config.json", read_json(REFERENCES / "llama" / "config.json") | sizes)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_every_shipped_config_is_valid(name):
    read = read_sweep if "sweep" in read_values(name) else read_config
    assert read(name, {"data.train": "not read"})


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
def test_every_shipped_config_passes(name, no_weights, tmp_path, monkeypatch, capsys):
    """Cut to one layer and to short rows."""
    values = read_values(name)
    pretrained = "pretrained" in values["model"]
    flags = ["--model.pretrained", str(no_weights)] if pretrained else ["--model.layers", "1"]
    flags += ["--data.seq_len", "32", "--answers.max_new_tokens", "8", "--data.train", "not read"]
    flags += ["--mesh.fsdp", "1"]
    expected = list(values["stages"])
    if "sweep" in values:  # every variant is checked; those of other shapes, and the last, compile
        variants = [variant.name for variant in read_sweep(name)]
        expected += (chosen := variants if name == "tinystories/heads" else variants[-1:])
        flags += ["--only", *chosen]
    monkeypatch.chdir(tmp_path)
    assert (
        main(["sweep" if "sweep" in values else "train", "--config", name, "--dry-run", *flags])
        == 0
    )
    printed, said = capsys.readouterr()
    assert "memory per device" in printed and set(expected) <= set(printed.split())
    assert "Compiling" in said
    assert not list(tmp_path.iterdir())


def test_it_gives_the_cost_of_an_8b_models_distillation_data(tmp_path):
    shutil.copy(REFERENCES / "published/qwen3-8b.json", tmp_path / "config.json")
    cost = answers_cost(read_config("drafter_8b", {"model.pretrained": str(tmp_path)}))
    tokens = 100_000 * 1024
    assert cost["all_states_GB"] == tokens * 2 * (2 * 4096 + 8 * 2 * 1024) / 1e9
    assert cost["stored_states_GB"] == 0 < cost["answers_GB"] < 1
    assert cost["FLOPs_to_write"] == pytest.approx(2 * 7.57e9 * tokens, rel=0.01)


@pytest.mark.slow
def test_remat_saves_memory():
    sizes = {"model.layers": 4, "data.seq_len": 128, "stages.tidar.steps": 0}
    [plain], [remat] = (
        dry_run(read_config("smoke", sizes | {"remat": on})) for on in (False, True)
    )
    assert remat["memory_per_device_GB"] < 0.7 * plain["memory_per_device_GB"]


@pytest.mark.slow
def test_its_figures_are_those_of_the_real_run(smoke_run):
    ar, tidar = dry_run(read_config("smoke"))
    layer = 2 * 64 * 64 + 2 * 32 * 64 + 3 * 128 * 64 + 2 * 64
    assert ar["parameters"] == ar["trained"] == 2 * layer + 512 * 64 + 64 + 64
    assert (
        12 * ar["parameters"]
        < 1e9 * ar["memory_per_device_GB"]
        < 1e9 * tidar["memory_per_device_GB"]
    )
    last = read_log(smoke_run / "metrics.jsonl")[-1]
    flops = last["mfu"] * last["peak_flops"] * last["seconds_per_step"]
    assert 0.8 < flops / tidar["FLOPs_per_step"] <= 1
