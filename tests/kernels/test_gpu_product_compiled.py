"""The products, compiled to a binary for an H100 with no card: spills, waits and bytes."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda12_plugin"), reason="needs the extra `compile`"
    ),
]

PROGRAM = """
import json
from tidar_jax.bench.compiled import card, hlo
where = card.connect(card.CARDS["h100"])
import jax
from tidar_jax.kernels.gpu import product, tiling
from tidar_jax.kernels.grouped import apply_experts
from tidar_jax.kernels.matmul import project

def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=where)

def costs(function, *arguments):
    with card.tracing_for(where):
        text = jax.jit(function).lower(*arguments).compile(card.OPTIONS_WITHOUT_CARD).as_text()
    counted = hlo.count(text, lambda call, read: product.bytes_moved(call.source, read, call, 8))
    return counted.bytes_by_source.total(), counted.host_waits.total()

def dense(format, rows, outputs, inputs):
    matrix = tiling.abstract((outputs, inputs), format, where)
    return costs(project, array("bfloat16", rows, inputs), [matrix])

def experts(format, tokens):
    shapes = [(128, 768, 2048), (128, 768, 2048), (128, 2048, 768)]
    return costs(
        lambda *arguments: apply_experts(*arguments, jax.nn.silu),
        array("bfloat16", 1, tokens, 2048), array("int32", 1, tokens, 8),
        array("float32", 1, tokens, 8), *(tiling.abstract(s, format, where) for s in shapes),
    )

print(json.dumps({
    "bfloat16": dense("bfloat16", 16, 4096, 12288),
    "272 rows": dense("bfloat16", 272, 12288, 4096),
    "512 rows": dense("bfloat16", 512, 12288, 4096),
    "Q4_K": dense("Q4_K", 16, 4096, 12288),
    "Q8_0, 288 rows": dense("Q8_0", 288, 12288, 4096),
    "IQ4_XS": dense("IQ4_XS", 16, 4096, 12288),
    "Q3_K": dense("Q3_K", 16, 4096, 12288),
    "MXFP4 experts": experts("MXFP4", 16),
    "experts": experts("bfloat16", 16),
    "Q6_K experts": experts("Q6_K", 1024),
}))
"""


def test_the_kernels_compile_without_spills_or_waits_and_read_the_weights_once():
    environment = {**os.environ, "XLA_FLAGS": "", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    command = [sys.executable, "-c", PROGRAM]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    log = run.stdout + run.stderr
    assert re.findall(r"(\d+) bytes spill stores", log) == ["0"] * 13  # a report for each kernel
    assert "serialized" not in log  # ptxas's warning that wgmma cannot run asynchronously
    costs = json.loads(re.search(r"^\{.*\}$", run.stdout, re.MULTILINE)[0])
    assert not any(waits for _, waits in costs.values())

    weights = 4096 * 12288
    for name, needed, limit in [
        ("bfloat16", 2 * weights, 1.03),
        ("272 rows", 2 * weights, 1.1),
        ("512 rows", 2 * 2 * weights, 1.1),
        ("Q4_K", 144 / 256 * weights, 1.15),
        ("IQ4_XS", 136 / 256 * weights, 1.15),
        ("Q3_K", 110 / 256 * weights, 1.2),
        ("MXFP4 experts", 8 * 3 * 17 / 32 * 768 * 2048, 1.4),
        ("experts", 8 * 3 * 2 * 768 * 2048, 1.1),
    ]:
        assert 1 < costs[name][0] / needed < limit, name
