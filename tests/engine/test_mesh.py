"""Decoding on four devices. The test runs this file as a script, in a process that has them."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import tidar_jax
from tests.support import ROOT, story_prompts, traces
from tidar_jax.engine.shared import shared_engine
from tidar_jax.model.params import Params

MESH = {"fsdp": 2, "tensor": 2}
OPTIONS = [
    {"draft_len": 3, "layout": "quadratic"},
    {"draft_len": 4, "layout": "tree", "temperature": 0.8, "top_p": 0.9, "guidance_scale": 1.5},
]
"""For the joint model, and for the drafter."""


def replies(model):
    options = OPTIONS[model.params.drafter.shift] | {"reuse_cache": False}
    batch = tidar_jax.decode(model, story_prompts(model, 3), max_new_tokens=20, seed=1, **options)
    return [[reply.token_ids, reply.steps] for reply in batch]


def report_from_four_devices(run):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.engine.test_mesh", run]
    return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))


@pytest.mark.parametrize("recipe", [pytest.param("joint", marks=pytest.mark.slow), "drafter"])
@pytest.mark.thorough
def test_four_devices_give_the_tokens_of_one(recipe, request):
    run, model = (request.getfixturevalue(f"{recipe}_{name}") for name in ("run", "model"))
    report = report_from_four_devices(run)
    assert report["replies"] == replies(model)
    assert report["gate shard"] == [64, 32] and report["kv heads a device"] == 1
    assert report["compiled again"] == 0
    assert report["quantised gate shard"] == [64, 1, 8]
    assert report["quantised error"] < 0.02


@pytest.mark.slow
def test_a_pointer_drafter_on_four_devices_gives_the_tokens_of_one(pointer_run):
    report = report_from_four_devices(pointer_run)
    alone = replies(tidar_jax.load(pointer_run, dtype="float32"))
    assert [tokens for tokens, _ in report["replies"]] == [tokens for tokens, _ in alone]
    # Alone it drafts with 8-bit weights, so its steps may differ.
    assert sum(steps for _, steps in report["replies"]) < 45 and report["compiled again"] == 0


if __name__ == "__main__":
    model = tidar_jax.load(sys.argv[1], dtype="float32", mesh=MESH)
    first = replies(model)
    with traces() as compiled:
        assert replies(model) == first
    gate = model.params.weights["backbone"]["layer_0"]["gate"]
    keys = shared_engine(model).engine.runner.state.pool["attention"].arrays[0]
    rounded = tidar_jax.load(sys.argv[1], dtype="float32", mesh=MESH, quantize="int8").params
    words = rounded.weights["backbone"]["layer_0"]["gate"].words
    states = np.random.default_rng(0).normal(size=(2, 64)).astype("f4")
    ours, exact = (jax.jit(Params.logits)(params, states) for params in (rounded, model.params))
    report = {
        "quantised gate shard": words.addressable_shards[0].data.shape,
        "quantised error": float(np.std(ours - exact) / np.std(exact)),
        "replies": first,
        "gate shard": gate.addressable_shards[0].data.shape,
        "kv heads a device": keys.addressable_shards[0].data.shape[3]
        // model.params.config.head_dim,
        "compiled again": len(compiled),
    }
    print(json.dumps(report))
