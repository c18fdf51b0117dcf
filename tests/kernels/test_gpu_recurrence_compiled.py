"""The recurrence, compiled to a binary for an H100 with no card: spills, waits and copies."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the extra `compile`"
)

PROGRAM = """
import json, re, sys
from tidar_jax.bench.compiled import card, hlo, needs
where = card.connect(card.CARDS["h100"])
import jax
from tidar_jax.kernels.gpu.recurrence_check import kernels, random_case
from tidar_jax.kernels.recurrence import Recurrence, Walk, advance

tokens, on_kernels, *sizes = json.loads(sys.argv[1])
recurrence = Recurrence(*sizes)

def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

*given, slots = random_case(recurrence, tokens)
weights, inputs = jax.tree.map(lambda x: array(x.dtype, *x.shape), given)
states = jax.tree.map(lambda x: array(x.dtype, 24, 400, *x.shape[2:]), slots)
walk = Walk(array("bool", tokens), *[array("int32", tokens)] * 3)

def layers(weights, inputs, walk, states):  # as in a commit, none waits for another's outputs
    version, outputs = kernels() if on_kernels else None, []
    for layer, own in enumerate(inputs):
        output, states = advance(recurrence, weights, own, walk, states, layer, version)
        outputs.append(output)
    return outputs, states

with card.tracing_for(where):
    lowered = jax.jit(layers, donate_argnums=3).lower(weights, [inputs] * 2, walk, states)
    compiled, launches = card.compile_step(lowered)
text = compiled.as_text()
copies = re.findall(r"= f32\\[24,400,\\S+ copy\\(", text)
kept = compiled.memory_analysis().alias_size_in_bytes / needs.size_in_bytes(states)
print(json.dumps([launches, hlo.count(text).host_waits.total(), len(copies), kept]))
"""


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((512, True, "delta", 8192, 4, 32, 16, 128, 128), marks=pytest.mark.thorough),
        pytest.param((1, True, "mamba", 4352, 4, 64, 1, 128, 64), marks=pytest.mark.slow),
        pytest.param((16, True, "mamba", 1024, 2, 8, 8, 16, 96), marks=pytest.mark.slow),
        pytest.param((16, True, "convolution", 2048, 3), marks=pytest.mark.slow),
        pytest.param((16, False, "convolution", 2048, 3), marks=pytest.mark.slow),
    ],
)
def test_the_matrix_fits_in_registers_and_the_slots_are_updated_in_place(case):
    environment = {**os.environ, "XLA_FLAGS": "", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    command = [sys.executable, "-c", PROGRAM, json.dumps(case)]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    assert json.loads(re.search(r"^\[.*\]$", run.stdout, re.MULTILINE)[0]) == [1, 0, 0, 1]
    spills = re.findall(r"frame, (\d+) bytes spill stores", run.stdout + run.stderr)
    assert set(spills) == ({"0"} if case[1] else set())
