"""Which checkpoints stay, and how one is reached."""

import jax
import numpy as np
import pytest

from tests.support import cut_back
from tidar_jax.checkpoints.sources import read_architecture, read_model
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.train import train


def assert_same(weights, other):
    jax.tree.map(np.testing.assert_array_equal, weights, other)


@pytest.mark.thorough
def test_a_finished_stage_keeps_its_checkpoint_and_exports_by_its_name(smoke_run, tmp_path):
    baseline = read_model(run := cut_back(smoke_run, tmp_path / "run", 30))
    far = (run / "checkpoints").rename(tmp_path / "far")
    train(read_config("smoke", {"keep_checkpoints": 1, "checkpoint_dir": str(far)}), run)
    assert sorted(path.name for path in far.glob("*/")) == ["30", "60"]
    assert main(["export", f"{run}/checkpoints/ar", str(tmp_path / "baseline")]) == 0
    exported = read_model(tmp_path / "baseline")
    assert_same(exported.backbone, baseline.backbone)
    assert exported.drafter is None and read_model(run).drafter


def test_any_kept_checkpoint_loads_by_its_step(smoke_run, tmp_path):
    model, then = read_model(smoke_run / "checkpoints/40"), cut_back(smoke_run, tmp_path / "a", 40)
    assert_same(model.backbone, read_model(then).backbone)
    assert_same(model.drafter.weights, read_model(then).drafter.weights)
    assert read_architecture(f"{smoke_run}/checkpoints/tidar") == model.config
    with pytest.raises(UsageError, match="no checkpoint tidar; it has ar, 10, 20, 30, 40"):
        read_model(then / "checkpoints/tidar")


def test_a_drafters_earlier_checkpoint_loads_alone_or_as_the_drafter(drafter_run, joint_run):
    newest, path = read_model(drafter_run).drafter, drafter_run / "checkpoints/200"
    last, earlier = read_model(path.with_name("draft")).drafter, read_model(path).drafter
    assert_same(read_model(joint_run, path).drafter.weights, earlier.weights)
    assert_same(earlier.shortlist, newest.shortlist)

    def distance(drafter):
        pairs = zip(*map(jax.tree.leaves, (drafter.weights, newest.weights)), strict=True)
        return sum(np.abs(np.float32(a) - np.float32(b)).sum() for a, b in pairs)

    assert 0 < 5 * distance(last) < distance(earlier)  # the run's file is rounded to bfloat16
