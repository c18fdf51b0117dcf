import dataclasses

import pytest

import tidar_jax
from tests.support import REFERENCES
from tidar_jax.checkpoints.drafters import drafter_file, matching
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.text.tokenizer import train_tokenizer


def test_a_drafter_loads_by_its_file_or_its_run(joint_run, drafter_run, drafter_model):
    for drafter in (drafter_run, drafter_run / "drafter.safetensors"):
        model = tidar_jax.load(joint_run, drafter=drafter, dtype="float32")
        assert tidar_jax.decode(model, "One day") == tidar_jax.decode(drafter_model, "One day")


def test_a_wrong_drafter_is_refused(drafter_run, joint_run):
    with pytest.raises(ValueError, match="another backbone"):
        tidar_jax.load(REFERENCES / "qwen2", drafter=drafter_run)
    with pytest.raises(ValueError, match="not a drafter"):
        tidar_jax.load(joint_run, drafter=REFERENCES / "qwen2" / "model.safetensors")


def test_a_drafter_that_is_not_finite_is_refused(drafter_run, tmp_path):
    """In a quadratic step its keys would reach the clean tokens, as 0 times NaN."""
    contents = drafter_file.read(drafter_run)
    contents.drafter.weights["masks"] = contents.drafter.weights["masks"] * float("nan")
    drafter_file.write(tmp_path / "drafter.safetensors", contents)
    with pytest.raises(ValueError, match="not finite"):
        tidar_jax.load(tmp_path)


def test_a_drafter_fits_a_fine_tuned_copy_with_a_notice_but_no_other_tokenizer(
    drafter_run, joint_run
):
    tuned, own = read_model(joint_run), drafter_file.read(drafter_run)
    tuned.backbone["final_norm"] = tuned.backbone["final_norm"] * 1.01
    with pytest.warns(UserWarning, match="with other weights than these"):
        assert matching.attach(tuned, own).drafter is own.drafter
    other = dataclasses.replace(tuned, tokenizer=train_tokenizer(["Other words"], 512))
    with pytest.raises(ValueError, match="another tokenizer"):
        matching.attach(other, own)
    wider = dataclasses.replace(tuned, config=dataclasses.replace(tuned.config, mlp_width=96))
    with pytest.raises(ValueError, match="other shapes"):
        matching.attach(wider, own)
