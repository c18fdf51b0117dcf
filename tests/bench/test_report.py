import shutil

import matplotlib.image
import numpy as np
import pytest
import scipy.stats

from tidar_jax.bench.report import Run, compare, read_runs
from tidar_jax.cli.main import main
from tidar_jax.files import read_json, write_json, write_log
from tidar_jax.training.config.loading import dump_config, read_config

HARDNESS = np.random.default_rng(0).integers(20, 60, 80)


def make_run(folder, steps_by_prompt, prompts="the same", changes=None):
    folder.mkdir()
    (folder / "config.yaml").write_text(dump_config(read_config("smoke", changes)))
    rows = [{"step": s, "loss": 1 / s, "ar": 2 / s, "agreement": [0.6, 0.3]} for s in range(1, 500)]
    rows = [row | {"stage": "ar"} for row in rows[:99]] + rows[99:]
    write_log(folder / "metrics.jsonl", [*rows, {"step": 500, "loss": None, "ar": None}])
    scores = {
        "format_version": 1,
        "tokens_per_step": 63 / np.mean(steps_by_prompt),
        "acceptance": [0.5, 0.2],
        "draft_len": 3,
        "max_new_tokens": 64,
        "prompts_digest": prompts,
        "tokens_by_prompt": [63] * 80,
        "steps_by_prompt": steps_by_prompt.tolist(),
    }
    write_json(folder / "eval.json", scores)
    return folder


def test_pairing_finds_a_gain_that_the_separate_intervals_hide(tmp_path):
    better = HARDNESS - np.random.default_rng(1).integers(-1, 4, 80)
    runs = [make_run(tmp_path / "base", HARDNESS), make_run(tmp_path / "better", better)]
    base, new, other = compare(read_runs([*runs, make_run(tmp_path / "other", better, "others")]))
    assert base["interval"][0] < new["tokens_per_step"] < base["interval"][1]
    expected = scipy.stats.bootstrap(
        (better, HARDNESS),
        lambda a, b, axis: 63 / a.mean(axis) - 63 / b.mean(axis),
        paired=True,
        method="percentile",
        rng=np.random.default_rng(2),
    )
    assert new["paired_interval"] == pytest.approx(expected.confidence_interval, abs=2e-3)
    assert 0 < new["paired_interval"][0] < new["over_baseline"] < new["paired_interval"][1]
    assert other["paired_interval"] is None and other["interval"] == new["interval"]


def test_the_report_is_a_table_and_four_plots_for_any_run_names(tmp_path, capsys):
    runs = [make_run(tmp_path / name, HARDNESS) for name in ("_base", r"$\bad{$")]
    assert main(["report", *map(str, runs), "--out", str(tmp_path / "out")]) == 0
    assert r"$\bad{$" in capsys.readouterr().out
    for name in ("scores", "curves", "difference", "acceptance"):
        assert matplotlib.image.imread(tmp_path / "out" / f"{name}.png").std() > 0


def test_evaluations_compare_without_their_runs(tmp_path):
    runs = [make_run(tmp_path / "a", HARDNESS), make_run(tmp_path / "b", HARDNESS - 1)]
    alone = [str(shutil.copy(run / "eval.json", run.with_suffix(".json"))) for run in runs]
    assert main(["report", *alone]) == 0
    expected = [row | {"step": None} for row in compare(read_runs(runs))]
    assert read_json(tmp_path / "report/table.json")["runs"] == expected


def changed(run, **values):
    write_json(run / "eval.json", read_json(run / "eval.json") | values)


def test_different_layouts_are_never_averaged_and_are_compared_with_a_warning(tmp_path, capsys):
    runs = [make_run(tmp_path / str(seed), HARDNESS, changes={"seed": seed}) for seed in (0, 1)]
    runs.append(make_run(tmp_path / "tree", HARDNESS - 2, changes={"seed": 0}))
    changed(runs[1], format_version=2, layout="quadratic")
    changed(runs[2], format_version=2, layout="tree")
    assert main(["report", *map(str, runs), "--out", str(tmp_path), "--format", "svg"]) == 0
    rows = read_json(tmp_path / "table.json")["runs"]
    assert [(r["seeds"], r["decoding"]) for r in rows] == [(2, "quadratic, K=3"), (1, "tree, K=3")]
    assert "decoded as (tree, K=3) and the baseline as (quadratic, K=3)" in capsys.readouterr().err
    assert "tree (tree, K=3)" in (tmp_path / "scores.svg").read_text()


def test_an_old_evaluation_of_nemotron_gets_its_passes_of_masks_counted(tmp_path):
    origin = {"model": {"fingerprint": None}, "drafter": {"shift": 0, "reveals_anchor": True}}
    changed(run := make_run(tmp_path / "run", HARDNESS), origin=origin | {"data": {}})
    [row] = compare(read_runs([run]))
    assert row["tokens_per_step"] == pytest.approx(63 / HARDNESS.mean() / 2)
    assert row["decoding"] == "linear, K=3"
    assert row["interval"][0] < row["tokens_per_step"] < row["interval"][1]


def test_seeds_are_grouped_and_paired_and_a_single_seed_is_flagged(tmp_path):
    runs = [
        make_run(
            tmp_path / f"{name},seed={seed}", HARDNESS + 9 * seed - gain, "", keys | {"seed": seed}
        )
        for name, keys, gain, seeds in [
            ("plain", {}, 0, [0, 1, 2]),
            ("better", {"stages.tidar.loss.greedy": 1}, 2, [2, 0, 1]),
            ("lone", {"stages.tidar.loss.greedy": 2}, 0, [1]),
        ]
        for seed in seeds
    ]
    assert main(["report", *map(str, runs), "--out", str(tmp_path), "--format", "SVG", "pdf"]) == 0
    plain, better, lone = read_json(tmp_path / "table.json")["runs"]
    assert [(row["run"], row["seeds"]) for row in (plain, better)] == [("plain", 3), ("better", 3)]
    assert plain["interval"][1] > better["tokens_per_step"] and better["paired_interval"][0] > 0
    assert lone["over_baseline"] == 0 and "one seed" in lone["intervals_cover"]
    assert all(gid in (tmp_path / "curves.svg").read_text() for gid in ("seed-band", "stage-end"))
    assert (tmp_path / "scores.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("drafter", "warns"),
    [({"shift": 0}, True), ({"shift": 1, "joint": True}, True), ({"shift": 1}, False)],
)
def test_seeds_of_a_joint_run_that_used_different_data_get_a_warning(
    drafter, warns, tmp_path, caplog
):
    runs = [make_run(tmp_path / str(seed), HARDNESS, changes={"seed": seed}) for seed in (0, 1)]
    for run in runs:
        origin = {"model": {"fingerprint": None}, "drafter": drafter, "data": {"a": run.name}}
        write_json(run / "eval.json", read_json(run / "eval.json") | {"origin": origin})
    compare(read_runs(runs))
    assert ("used different data" in caplog.text) == warns


@pytest.mark.parametrize(
    ("seeds", "by_prompt", "lone"),
    [(2, 0, False), (3, 0, False), (5, 0, False), (5, 0.3, False), (5, 0, True)],
)
@pytest.mark.thorough
def test_where_only_seeds_differ_one_interval_in_twenty_excludes_zero(seeds, by_prompt, lone):
    """With `by_prompt`, each setting is better on some prompts but not on average. A `lone` run has
    an unknown seed."""
    rng, excluded = np.random.default_rng(0), []

    def runs_of(setting):
        suited = rng.normal(0, by_prompt, 80)
        for seed in range(seeds):
            steps = HARDNESS * np.exp(suited + rng.normal(0, 0.04) + rng.normal(0, 0.05, 80))
            scores = {"tokens_by_prompt": [63] * 80, "steps_by_prompt": steps}
            scores |= {
                "tokens_per_step": 63 / steps.mean(),
                "prompts_digest": "",
                "max_new_tokens": 64,
                "layout": "linear",
                "draft_len": 3,
            }
            yield Run(f"{setting}{seed}", [], scores, seed, setting)

    for _ in range(600):
        baseline, others = list(runs_of("a")), runs_of("b")
        others = [next(others)._replace(seed=None)] if lone else others
        low, high = compare([*baseline, *others])[1]["paired_interval"]
        excluded.append(not low < 0 < high)
    assert 0.025 < np.mean(excluded) < 0.075
