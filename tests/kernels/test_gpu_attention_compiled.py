"""Attention, compiled to a binary for an H100 with no card: spills, waits and bytes."""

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
from tidar_jax.kernels.gpu.attention import attention, bytes_moved
from tidar_jax.kernels.paged import Prefixes, Tokens

heads, kv_heads, head_dim, segments, real_len, real, masks = json.loads(sys.argv[1])

def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

entries, width = real_len + masks, 16 + masks
vectors = [array("bfloat16", entries, count, head_dim) for count in (heads, kv_heads, kv_heads)]
pool, by_entry = array("bfloat16", 36, 9999, 16, kv_heads * head_dim), array("int32", entries)
tables, lengths = array("int32", segments, 2562), array("int32", segments)
prefixes = Prefixes(pool, pool, array("int32"), tables, lengths)
tokens = Tokens(by_entry, by_entry, by_entry, array("bool", segments, width, width), real_len)
with card.tracing_for(where):
    compiled = attention.lower(*vectors, prefixes, tokens).compile(card.OPTIONS_WITHOUT_CARD)
costs = hlo.count(
    compiled.as_text(), lambda call, _: bytes_moved(call.source, call.dimensions, 1024, real, masks)
)
scratch = compiled.memory_analysis().temp_size_in_bytes
print(json.dumps([costs.bytes_by_source.total(), costs.host_waits.total(), scratch]))
"""
SLOW = pytest.mark.slow
FEW_SPILLS = 16
"""In bytes. Under jax 0.12.1, the masks' kernel spills one register."""


def compiled(*sizes):
    """Returns the bytes moved after 1,024 tokens, and ptxas's spills for each kernel."""
    environment = {**os.environ, "XLA_FLAGS": "", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    command = [sys.executable, "-c", PROGRAM, json.dumps(sizes)]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    log = run.stdout + run.stderr
    assert "serialized" not in log  # ptxas's warning that wgmma cannot run asynchronously
    moved, waits, scratch = json.loads(re.search(r"^\[.*\]$", run.stdout, re.MULTILINE)[0])
    assert not waits and scratch < 60e6 * max(sizes[2] / 256, 1)  # so the pool is not copied
    return moved, [int(size) for size in re.findall(r"frame, (\d+) bytes spill stores", log)]


@pytest.mark.parametrize(
    ("real", "masks", "budget"),
    [
        pytest.param(1, 0, 8e6, marks=SLOW),
        pytest.param(16, 0, 25e6, marks=SLOW),
        pytest.param(16, 256, 80e6, marks=pytest.mark.thorough),
    ],
)
def test_a_layer_of_qwen3_8b_keeps_to_its_budget(real, masks, budget):
    moved, spills = compiled(32, 8, 128, 25, 16, real, masks)
    assert 1024 * 2 * 8 * 128 * 2 < moved < budget
    assert len(spills) == (3 if masks else 2) and max(spills) <= FEW_SPILLS


@SLOW
@pytest.mark.parametrize(
    "heads", [(3, 1, 64), (14, 2, 256), (16, 1, 128), (8, 8, 128), (16, 2, 512)]
)
def test_the_largest_step_compiles_for_other_heads(heads):
    _, spills = compiled(*heads, 296, 512, 16, 512)
    assert len(spills) == 3 and max(spills) <= (1024 if heads[2] >= 256 else FEW_SPILLS)
