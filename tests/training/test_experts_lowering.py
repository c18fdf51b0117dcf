"""A mixture at Qwen3-30B-A3B's shape, lowered for accelerators on eight devices from shapes alone.

The test runs this file as a script, in a process that has the devices.
"""

import functools
import json
import os
import re
import subprocess
import sys
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import ROOT
from tidar_jax.bench.compiled.training import last_step
from tidar_jax.kernels import spans
from tidar_jax.kernels.checking import Check
from tidar_jax.model import layout as layouts
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Experts, LayerSpec
from tidar_jax.model.params import Params
from tidar_jax.training import placement
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.step import train_step

BACKENDS = {"cuda": "gpu", "tpu": "tpu"}
LAYERS = (LayerSpec(feed_forward=Experts(count=128, per_token=8, width=768)),) * 48
BACKBONE = BackboneConfig(151936, 2048, 48, 32, 4, 128, 6144, 8192, layer_specs=LAYERS)
CHANGES = {
    "mesh": {"expert": 4, "fsdp": 2},
    "remat": True,
    "dtype": "bfloat16",
    "data.seq_len": 2048,
    "stages.tidar": {"batch_size": 8, "microbatches": 1},
}


def programs(platform):
    """A training step, and a forward pass over one row, which cannot be split by batch."""
    config = read_config("smollm/135m", CHANGES)
    with last_step(config, BACKBONE) as (module, state, frozen, batch):
        step = jax.jit(functools.partial(train_step, config, config.timeline()[-1].stage, module))
        arguments = (state, frozen, batch, np.int32(0), np.float32(0))
        training = jax.export.export(step, platforms=[platform])(*arguments)

    mesh = placement.mesh_for(config)

    @jax.jit
    def forward(weights):
        layout = layouts.causal(jnp.zeros(1, int), 16)
        return Params(module, weights, mesh).forward(layout.position, layout).hidden

    return training, jax.export.export(forward, platforms=[platform])(state.weights)


def summary(program):
    text = program.mlir_module()
    return {
        "stack an expert is read from": sorted(
            set(re.findall(r"dynamic_slice .*\(tensor<(\d+x(?:384|768)x2048)x\w+>,", text))
        ),
        "collectives": sorted(set(re.findall(r"stablehlo\.(all_\w+|reduce_scatter)", text))),
    }


@pytest.mark.slow
@pytest.mark.parametrize("platform", BACKENDS)
def test_the_steps_lower_and_a_device_reads_only_its_quarter_of_the_experts(platform):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.training.test_experts_lowering", platform]
    training, decoding = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    assert training["stack an expert is read from"] == ["32x768x2048"]
    assert {"all_gather", "reduce_scatter"} <= set(training["collectives"])
    assert decoding == {
        "stack an expert is read from": ["32x384x2048"],
        "collectives": ["all_reduce"],
    }


if __name__ == "__main__":
    with (
        patch.object(jax, "default_backend", lambda: BACKENDS[sys.argv[1]]),
        patch.object(spans, "check", lambda: Check("", 0.0, 0.0, None)),
    ):
        print(json.dumps([summary(program) for program in programs(sys.argv[1])]))
