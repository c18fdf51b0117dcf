import pytest

from tests.support import assert_same_run, losses
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json
from tidar_jax.training import loop
from tidar_jax.training.sweeps.variants import read_sweep


def sweep_file(tmp_path, section):
    (tmp_path / "sweep.yaml").write_text(f"base: smoke\nsweep: {section}")
    return tmp_path / "sweep.yaml"


@pytest.mark.thorough
def test_a_sweep_shares_its_first_stage_survives_a_failure_and_resumes(
    smoke_run, tmp_path, monkeypatch, capsys
):
    rate = "stages.tidar.learning_rate"
    variants = f"{{diverges: {{{rate}: 1e30}}, plain: , slow: {{{rate}: 1e-5}}}}"
    folder, stages, run_stage = tmp_path / "runs", [], loop.Trainer.run_stage
    command = ["sweep", "--config", str(sweep_file(tmp_path, f"{{variants: {variants}}}"))]
    command += ["--run-dir", str(folder)]

    def spy(trainer, phase):
        stages.append((trainer.records.folder.name, phase.name))
        run_stage(trainer, phase)

    monkeypatch.setattr(loop.Trainer, "run_stage", spy)
    assert main([*command, "--only", "diverges", "plain"]) == 1
    assert "Variant diverges failed: the loss or its gradient" in capsys.readouterr().err
    assert main([*command, "--only", "plain", "slow"]) == 0
    assert [stage for _, stage in stages] == ["ar", "tidar", "tidar", "tidar"]
    assert [name for name, _ in stages[1:]] == ["diverges", "plain", "slow"]
    assert_same_run(folder / "plain", smoke_run)
    assert losses(folder / "slow")[:31] == losses(smoke_run)[:31]
    assert losses(folder / "slow")[-1] > losses(smoke_run)[-1]

    assert main(["report", str(folder), "--baseline", "plain"]) == 0
    table = read_json(folder / "report" / "table.json")["runs"]
    assert [row["run"] for row in table] == ["plain", "diverges", "slow"]


def test_a_grid_crosses_the_variants_and_shares_within_each_model(tmp_path):
    section = "{variants: {a: , ../b: {model.layers: 1}}, grid: {stages.tidar.loss.greedy: [0, 2]}}"
    variants = read_sweep(sweep_file(tmp_path, section), {"checkpoint_dir": "gs://bucket/x"})
    assert [v.name for v in variants] == ["a,greedy=0", "a,greedy=2", "b,greedy=0", "b,greedy=2"]
    assert [v.config.stages["tidar"].loss.greedy for v in variants] == [0, 2, 0, 2]
    trunks = [variant.trunk for variant in variants]
    assert trunks[0] == trunks[1] != trunks[2] == trunks[3]
    assert list(trunks[2][1].stages) == ["ar"] and trunks[2][1].model.layers == 1
    folders = {c.checkpoint_dir for v in variants for c in (v.config, v.trunk[1])}
    assert len(folders) == 6 and "gs://bucket/x/a,greedy=0" in folders


@pytest.mark.parametrize(
    ("name", "variants", "trunks"),
    [("losses", 9, 1), ("losses_cpu", 9, 1), ("stable_vs_kl", 3, 1), ("heads_cpu", 4, 0)],
)
def test_the_shipped_sweeps_share_what_they_can(name, variants, trunks):
    read = read_sweep(f"tinystories/{name}")
    assert len({variant.config.model_dump_json() for variant in read}) == variants
    assert len({variant.trunk[0] for variant in read if variant.trunk}) == trunks


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ("{variants: {a: , b: {model.widht: 8}}}", "variant b: model.widht: unknown key"),
        ("{variants: {a: , A: }}", "two variants"),
        ("{grid: {seed: []}}", "from 1 to 1000"),
        ("{varaints: {}}", "varaints: unknown key"),
    ],
)
def test_mistakes_are_reported_before_any_variant_trains(tmp_path, section, cause):
    with pytest.raises(UsageError, match=cause):
        read_sweep(sweep_file(tmp_path, section))
