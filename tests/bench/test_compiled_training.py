"""The report on the training steps. Tests that need devices run this file as a script."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from tests.support import ROOT
from tidar_jax.bench.compiled import card, training, training_collectives
from tidar_jax.bench.compiled.shapes import SHAPES
from tidar_jax.bench.compiled.training_collectives import Traffic
from tidar_jax.kernels.attention import plain_attention
from tidar_jax.model.config import BackboneConfig
from tidar_jax.training.config.loading import read_config

PROGRAM = """\
%fused (a: f32[100]) -> f32[100] {
  %a = f32[100]{0} parameter(0)
  ROOT %sum = f32[100]{0} all-reduce(%a), channel_id=1
}

%layer (w: bf16[25,10]) -> bf16[25,10] {
  %w = bf16[25,10]{1,0} parameter(0)
  %start = ((bf16[25,10]{1,0}), bf16[100,10]{1,0}) all-gather-start(%w), dimensions={0}
  %whole = bf16[100,10]{1,0} all-gather-done(%start)
  ROOT %part = bf16[25,10]{1,0} reduce-scatter(%whole), dimensions={0}
}

%microbatch (v: bf16[25,10]) -> bf16[25,10] {
  %v = bf16[25,10]{1,0} parameter(0)
  ROOT %l = bf16[25,10]{1,0} while(%v), body=%layer, backend_config={"known_trip_count":{"n":"3"}}
}

ENTRY %main (x: bf16[25,10], y: f32[100]) -> f32[100] {
  %x = bf16[25,10]{1,0} parameter(0)
  %y = f32[100]{0} parameter(1)
  %m = bf16[25,10] while(%x), body=%microbatch, backend_config={"known_trip_count":{"n":"5"}}
  %exchanged = f32[100]{0} all-to-all(%y), dimensions={0}
  ROOT %total = f32[100]{0} fusion(%exchanged), kind=kCustom, calls=%fused
}
"""


def in_a_process(function):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    command = [sys.executable, "-m", "tests.bench.test_compiled_training", function.__name__]
    return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))


def test_collectives_count_each_turn_of_nested_loops_and_the_bytes_of_a_ring():
    assert training_collectives.count(PROGRAM, 4) == {
        "all-gather": Traffic(15, 15 * 1500),
        "reduce-scatter": Traffic(15, 15 * 1500),
        "all-reduce": Traffic(1, 600),
        "all-to-all": Traffic(1, 300),
    }


def test_one_plain_attention_beside_cudnns_is_noticed():
    heads, mask = jnp.ones((1, 2, 1, 8)), jnp.ones((1, 2, 2), bool)
    step = jax.jit(jax.grad(lambda x: plain_attention(x, x, x, mask).sum()))
    plain, cudnn = step.lower(heads).as_text(debug_info=True), "@__cudnn$fmhaScaleBiasSoftmax"
    assert training.attention_is_fused(cudnn)
    assert not training.attention_is_fused(plain + cudnn) and not training.attention_is_fused("")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"memory_bytes": 70e9}, "it needs 70.0 GB on each card"),
        ({"attention_is_fused": False}, "not a fused kernel"),
        ({"fsdp_bytes": 50}, "2.00 times FSDP's bytes"),
        ({"host_waits": 3}, "waits for the host 3 times"),
    ],
)
def test_each_fault_is_a_problem(change, problem):
    sent = {"all-gather": Traffic(1, 60), "all-reduce": Traffic(1, 40)}
    good = training.TrainingReport("joint", "", 1, 1, 1, 2, 60e9, sent, 100, 1, 0, True, True)
    [found] = good._replace(**change).problems
    assert problem in found and not good.problems


def fsdp_bytes_at_8b():
    found = []
    for config in map(read_config, training.CONFIGS.values()):
        config = config.model_copy(update={"dtype": "bfloat16"})
        with training.last_step(config, SHAPES["qwen3-8b"]) as shapes:
            found.append(training.fsdp_bytes(config, shapes))
    return found


@pytest.mark.thorough
def test_fsdps_bytes_follow_from_the_published_number_of_weights():
    """Qwen3-8B has 6.95B weights in its 36 layers. The drafter runs the last 8 of them."""
    layers, embedding = (2 * 7 / 8 * weights for weights in (6.95e9, 151936 * 4096))
    joint, drafter = in_a_process(fsdp_bytes_at_8b)
    assert joint == pytest.approx(32 * (3 * layers + 4 * embedding), rel=0.002)
    assert drafter == pytest.approx(layers * (1 + 2 * 8 / 36) + embedding, rel=0.01)


def small_steps():
    gpu = card.CARDS["h100"]
    devices, backbone = card.devices(gpu, 8), BackboneConfig(256, 512, 2, 2, 1, 256, 2048, 64)
    changes = {"data.seq_len": 32, "stages.tidar": {"batch_size": 8, "microbatches": 1}}
    config = read_config("paper/8b", changes)
    backbones = (backbone, dataclasses.replace(backbone, head_dim=264))
    return [training.report("joint", "", config, b, gpu, devices).problems for b in backbones]


def steps_at_8b():
    steps = training.reports(SHAPES["qwen3-8b"], card.CARDS["h100"])
    return [step._asdict() | {"ratio": step.ratio, "problems": step.problems} for step in steps]


needs_cuda = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="no extra `compile`"
)


@pytest.mark.slow
@needs_cuda
def test_an_h100_fuses_heads_of_256_and_the_report_fails_on_larger_ones():
    assert in_a_process(small_steps) == [[], ["its attention is not a fused kernel"]]


@pytest.mark.slow
@needs_cuda
def test_both_recipes_fit_on_eight_h100s_and_send_about_what_fsdp_does():
    joint, drafter = in_a_process(steps_at_8b)
    assert joint["problems"] == drafter["problems"] == []
    assert min(joint["ratio"], drafter["ratio"]) > 0.9
    # Float32 weights and Adam's two moments, over eight devices.
    assert joint["argument_bytes"] == pytest.approx(3 * 4 * 8.19e9 / 8, rel=0.01)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
