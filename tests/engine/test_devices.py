"""`load(devices=...)`. One test runs this file as a script, in a process that has four devices."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

import tidar_jax
from tests.support import ROOT, story_prompts, traces
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.devices import copied_to
from tidar_jax.engine.shared import shared_engine
from tidar_jax.errors import UsageError


def replies(model):
    options = {"max_new_tokens": 12, "temperature": 0.8, "seed": 1, "mode": "ar"}
    batch = tidar_jax.decode(model, story_prompts(model, 2), reuse_cache=False, **options)
    return [reply.token_ids for reply in batch]


def devices_of(tree):
    return sorted({one.id for array in jax.tree.leaves(tree) for one in array.devices()})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": 99}, "there is no device 99"),
        ({"devices": [-1]}, "there is no device -1"),
        ({"devices": []}, "give at least one"),
        ({"devices": [0, 0]}, "device 0 is given twice"),
        ({"devices": "cpu"}, "'cpu' is neither"),
        ({"devices": [True]}, "True is neither"),
        ({"devices": 0, "mesh": {"tensor": 2}}, "needs a multiple of 2 devices, and there are 1"),
    ],
)
def test_bad_devices_are_refused_before_any_file_is_read(arguments, message):
    with pytest.raises(UsageError, match=message):
        tidar_jax.load("no/such/model", **arguments)


def test_the_fullest_device_sets_the_cache_budget():
    def card(used):
        return SimpleNamespace(memory_stats=lambda: {"bytes_limit": 80, "bytes_in_use": used})

    assert runtime.cache_budget([card(20)]) == 30
    assert runtime.cache_budget([card(20), card(60)]) == 10


@pytest.mark.slow
def test_a_model_lives_on_exactly_the_chosen_devices(joint_run, joint_model):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.engine.test_devices", joint_run]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    assert report["replies"] == [replies(joint_model)] * 2
    assert report["weights and state"] == [[1], [2, 3]]
    assert report["all arrays"] == [1, 2, 3]
    assert report["paths"][0] == joint_model.compute_path and "tensor 2" in report["paths"][1]
    assert report["compiled again"] == 0
    assert report["copy"] == {"devices": [0, 1], "gate shard": [64, 64]}


if __name__ == "__main__":
    choices = (1, jax.devices()[2:])
    models = [tidar_jax.load(sys.argv[1], dtype="float32", devices=given) for given in choices]
    first = [replies(model) for model in models]
    with traces() as compiled:
        assert [replies(model) for model in models] == first
    states = [(model.params, shared_engine(model).engine.runner.state) for model in models]
    report = {
        "replies": first,
        "weights and state": [devices_of(state) for state in states],
        "all arrays": devices_of(jax.live_arrays()),
        "paths": [model.compute_path for model in models],
        "compiled again": len(compiled),
    }
    copy = copied_to(models[1].params, jax.devices()[:2])
    shard = copy.weights["backbone"]["layer_0"]["gate"].addressable_shards[0].data.shape
    print(json.dumps(report | {"copy": {"devices": devices_of(copy), "gate shard": shard}}))
