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
import json, sys
from tidar_jax.bench.compiled import card, hlo
where = card.connect(card.CARDS["h100"])
import jax
from tidar_jax.kernels.gpu.recurrence import update_matrices
from tidar_jax.kernels.recurrence import Recurrence, Updates, Walk

rule, tokens, *sizes = json.loads(sys.argv[1])
heads, key_heads, key_dim, value_dim = sizes

def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

keys, gate = array("float32", tokens, key_heads, key_dim), array("float32", tokens, heads)
updates = Updates(keys, keys, array("float32", tokens, heads, value_dim), gate, gate)
walk = Walk(array("bool", tokens), *[array("int32", tokens)] * 3)
matrices = array("float32", 24, 400, heads * key_dim, value_dim)

def two_layers(updates, walk, matrices):
    for layer in range(2):
        values, matrices = update_matrices(
            Recurrence(rule, 0, 4, *sizes), updates, walk, matrices, layer
        )
        updates = updates._replace(values=values)
    return values, matrices

with card.tracing_for(where):
    lowered = jax.jit(two_layers, donate_argnums=2).lower(updates, walk, matrices)
    compiled, launches = card.compile_step(lowered)
memory, waits = compiled.memory_analysis(), hlo.count(compiled.as_text()).host_waits.total()
aliased = memory.alias_size_in_bytes / (4 * matrices.size)
print(json.dumps([launches, waits, aliased, memory.temp_size_in_bytes]))
"""


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("delta", 512, 32, 16, 128, 128), marks=pytest.mark.thorough),
        pytest.param(("mamba", 1, 64, 1, 128, 64), marks=pytest.mark.slow),
        pytest.param(("delta", 16, 3, 1, 16, 96), marks=pytest.mark.slow),
    ],
)
def test_the_matrix_fits_in_registers_and_the_slots_are_updated_in_place(case):
    environment = {**os.environ, "XLA_FLAGS": "", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    command = [sys.executable, "-c", PROGRAM, json.dumps(case)]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    *found, scratch = json.loads(re.search(r"^\[.*\]$", run.stdout, re.MULTILINE)[0])
    assert found == [1, 0, 1] and scratch < 20e6
    assert set(re.findall(r"frame, (\d+) bytes spill stores", run.stdout + run.stderr)) == {"0"}
