"""Training a mixture of experts. The mesh test runs this file as a script, on eight devices."""

import dataclasses
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.support import ROOT, TINY, losses, random_params, story_prompts
from tidar_jax.cli.main import main
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, read_log
from tidar_jax.model import layout as layouts
from tidar_jax.model.layer import Experts, LayerSpec
from tidar_jax.model.params import Params
from tidar_jax.model.parts.part import Routing
from tidar_jax.training import loop
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.stages import Loss, Stage
from tidar_jax.training.dry_run import dry_run
from tidar_jax.training.objectives.balancing import balancing_metrics
from tidar_jax.training.objectives.objective import batch_loss
from tidar_jax.training.objectives.targets import choose_targets
from tidar_jax.training.run_folder.origin import setting_of
from tidar_jax.training.train import train

MIXTURE = {
    "model": {"experts": 6, "mlp_width": 96, "shared_expert_width": 16},
    "stages.ar.steps": 0,
    "stages.tidar": {"steps": 12, "learning_rate": 5e-3, "loss": {"balance": 0.1}},
}
MESH = {"expert": 2, "fsdp": 2, "tensor": 2}


def routing_of(logits, per_token=2):
    return Routing(jax.nn.softmax(logits), jax.lax.top_k(logits, per_token)[1])


@pytest.mark.slow
def test_the_balancing_loss_and_its_gradient_equal_transformers_in_each_layer():
    torch = pytest.importorskip("torch")
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    logits = np.random.default_rng(0).normal(size=(3, 2, 9, 5)).astype("f4")
    real = np.arange(9) < np.array([[9], [4]])
    theirs, mask = torch.tensor(logits, requires_grad=True), torch.tensor(real)
    expected = sum(load_balancing_loss_func((x.reshape(-1, 5),), 5, 2, mask) for x in theirs) / 3
    expected.backward()
    weight = jnp.asarray(real / real.sum())
    value, gradient = jax.value_and_grad(
        lambda logits: balancing_metrics(routing_of(logits), weight)["balance"]
    )(logits)
    assert value == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, theirs.grad, atol=1e-6)


def test_layers_that_collapse_onto_different_experts_do_not_count_as_balanced():
    weight = jnp.full((1, 4), 0.25)
    even = 50 * np.eye(4, dtype="f4")[None, None].repeat(4, 0)  # token i chooses expert i
    metrics = jax.jit(lambda logits: balancing_metrics(routing_of(logits, 1), weight))
    assert metrics(even) == {"balance": 1, "busiest_expert": 1}
    assert metrics(even.swapaxes(0, 2)) == {"balance": 4, "busiest_expert": 4}


@pytest.mark.thorough
def test_padding_and_mask_tokens_do_not_count_in_the_balancing_loss():
    specs = (LayerSpec(feed_forward=Experts(4, 2, 16)),) * TINY.layers
    drafter = JointMasks(3)
    params = random_params(drafter, dataclasses.replace(TINY, layer_specs=specs))
    tokens = jnp.asarray(np.random.default_rng(0).integers(50, size=(2, 12)))
    document = jnp.array([[1] * 7 + [0] * 5] * 2)
    batch = {"tokens": tokens, "document": document, "scored": document > 0}
    stage = Stage(steps=1, loss=Loss(ar=1, diffusion=1, balance=0.5))

    @jax.jit
    def run(params):
        targets = choose_targets(batch, drafter, stage, jax.random.key(0))
        alone = params.forward(tokens[:, :7], layouts.causal(jnp.zeros(2, int), 7))
        return batch_loss(params, batch, targets, stage.loss, 100), alone.routing

    (total, metrics), routing = jax.device_get(run(params))
    by_layer = [
        4 * np.bincount(chosen.ravel(), minlength=4) / 14 @ probabilities.mean((0, 1))
        for probabilities, chosen in zip(*routing, strict=True)
    ]
    assert metrics["balance"] == pytest.approx(np.mean(by_layer), rel=1e-5)
    assert total == pytest.approx(metrics["ar"] + metrics["diffusion"] + np.mean(by_layer) / 2)


@pytest.fixture(scope="module")
def mixture_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("mixture") / "run"
    train(read_config("smoke", MIXTURE), run)
    return run


def replies(model, **options):
    batch = tidar_jax.decode(model, story_prompts(model, 3), max_new_tokens=12, **options)
    return [reply.token_ids for reply in batch]


@pytest.mark.thorough
def test_a_new_mixture_learns_decodes_and_exports(mixture_run, tmp_path):
    rows = read_log(mixture_run / "metrics.jsonl")
    assert rows[-1]["ar"] < 0.9 * rows[0]["ar"]
    for row in rows:
        assert row["loss"] == pytest.approx(
            (row["ar"] + row["diffusion"]) / 2 + 0.1 * row["balance"], rel=1e-5
        )
        assert 1 <= row["busiest_expert"] <= 3
    model = tidar_jax.load(mixture_run, dtype="float32")
    expected = replies(model, mode="ar")
    assert replies(model, layout="quadratic", draft_len=3) == expected
    assert main(["export", str(mixture_run), str(tmp_path / "export")]) == 0
    assert replies(tidar_jax.load(tmp_path / "export", dtype="float32"), mode="ar") == expected


@pytest.mark.slow
def test_the_balancing_loss_evens_out_the_experts(tmp_path):
    def final_load(weight):
        changes = {"model.experts": 8, "stages.tidar.steps": 0, "stages.ar.loss.balance": weight}
        train(read_config("smoke", changes), tmp_path / str(weight))
        rows = read_log(tmp_path / str(weight) / "metrics.jsonl")
        return np.mean([row["busiest_expert"] for row in rows[-5:]])

    assert final_load(0.1) < 0.7 * final_load(0)


@pytest.mark.slow
def test_a_dry_run_counts_all_experts_in_memory_and_the_chosen_ones_in_flops():
    one_short_row = {"stages.tidar.steps": 0, "stages.ar.batch_size": 1, "data.seq_len": 8}
    [dense], [mixture] = (
        dry_run(read_config("smoke", one_short_row | {"model": model}))
        for model in ({"mlp_width": 128}, {"mlp_width": 64, "experts": 8})
    )
    layers, routers, tokens = 2, 8 * 64, 8
    added = layers * (6 * 3 * 64 * 64 + routers)
    assert mixture["parameters"] - dense["parameters"] == added
    assert mixture["FLOPs_per_step"] - dense["FLOPs_per_step"] == 6 * tokens * layers * routers
    assert mixture["memory_per_device_GB"] - dense["memory_per_device_GB"] > 12 * added / 1e9


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("smoke", {"model.experts_per_token": 4}, "experts_per_token needs experts"),
        ("smoke", {"model.experts": 1}, "cannot be more than the 1 experts"),
        ("smoke", {"model.experts": 4096}, "model.experts"),
        ("drafter", {"model.experts": 4}, "cannot be set for a pretrained model"),
        ("drafter", {"stages.draft.loss.balance": 0.1}, "routers are frozen"),
    ],
)
def test_settings_that_cannot_work_are_reported(name, changes, message):
    with pytest.raises(UsageError, match=message):
        read_config(name, changes)


def test_a_dense_run_keeps_the_setting_that_an_earlier_release_recorded():
    run = ROOT / "tests/formats/278f0c2/run"
    assert setting_of(run)["setting"] == read_json(run / "eval.json")["origin"]["setting"]


@pytest.mark.slow
def test_eight_devices_train_and_decode_as_one_and_each_has_only_its_experts(mixture_run, tmp_path):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.training.test_experts", tmp_path / "run", mixture_run]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(mixture_run), rtol=2e-3)
    assert report == {
        # Of the gate's stack, [6, 96, 64]. Training gathers FSDP's half of a device's 3 experts.
        "trained shard": [3, 24, 64],
        "stacks in training": ["3,24,64", "3,48,64"],
        "decoding shard": [3, 24, 64],
        "stacks in decoding": ["3,24,64"],
        "replies": replies(tidar_jax.load(mixture_run, dtype="float32"), mode="ar"),
    }


def gate_stacks_in(program):
    """The shapes in which a device holds the gate's stack of experts, or a part of it."""
    return sorted(set(re.findall(r"[\[,]([36],(?:24|48|96),(?:32|64))\]", program.as_text())))


def gate_shard(weights):
    return weights["backbone"]["layer_0"]["expert_gate"].addressable_shards[0].data.shape[-3:]


if __name__ == "__main__":
    report = {}

    def compile_and_report(*arguments, compile_step=loop.compile_step):
        step = compile_step(*arguments)
        report["trained shard"] = gate_shard(arguments[-3].optimizer.mu)
        report["stacks in training"] = gate_stacks_in(step)
        return step

    loop.compile_step = compile_and_report
    train(read_config("smoke", MIXTURE | {"mesh": MESH, "remat": True}), Path(sys.argv[1]))
    model = tidar_jax.load(sys.argv[2], dtype="float32", mesh=MESH)
    tokens, layout = jnp.zeros((1, 5), int), layouts.causal(jnp.zeros(1, int), 5)
    forward = jax.jit(Params.forward).lower(model.params, tokens, layout).compile()
    report["decoding shard"] = gate_shard(model.params.weights)
    report["stacks in decoding"] = gate_stacks_in(forward)
    print(json.dumps(report | {"replies": replies(model, layout="tree", draft_len=4)}))
