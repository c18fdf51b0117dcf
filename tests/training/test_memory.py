"""What the compiled step holds on each of eight devices, at Llama 3 8B's widths and two layers.

The tests run this file as a script, in a process that has the devices.
"""

import dataclasses
import json
import math
import os
import re
import subprocess
import sys

import pytest

from tests.engine.test_lowering import LLAMA_8B
from tests.support import REFERENCES, ROOT
from tidar_jax.bench.compiled.training import last_step
from tidar_jax.checkpoints.huggingface.hf_config import backbone_of, settings_of
from tidar_jax.files import read_json
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.step import compile_step, memory_needed

BACKBONE = dataclasses.replace(LLAMA_8B, layers=2)
QWEN3_8B = backbone_of(settings_of(read_json(REFERENCES / "published/qwen3-8b.json"), ""), "")


def compiled(fsdp=None, tensor=None, microbatches=None):
    """By default the shipped config as it is, with every layer."""
    changes = {"mesh": {"fsdp": fsdp, "tensor": tensor}, "data.seq_len": 512}
    changes["stages.tidar"] = {"batch_size": 32, "microbatches": microbatches}
    config, backbone = read_config("paper/8b", fsdp and changes), BACKBONE if fsdp else QWEN3_8B
    with last_step(config, backbone) as arguments:
        step = compile_step(config, config.timeline()[-1].stage, *arguments)
    shapes = set(re.findall(r"= \w+\[([\d,]+)\]", step.as_text()))
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    return {"bytes": memory_needed(step), "largest": largest}


def in_a_process(*cases):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.training.test_memory", json.dumps(cases)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert not result.returncode and "Involuntary" not in result.stderr, result.stderr
    return json.loads(result.stdout)


@pytest.mark.thorough
def test_under_fsdp_no_array_is_larger_than_a_share_of_the_embedding():
    """So the embedding and the head are never gathered, and the layers only one at a time."""
    [step] = in_a_process([8, 1, 4])
    assert step["largest"] == BACKBONE.vocab_size * BACKBONE.width // 8
    assert step["bytes"] < 7e9


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [(8, 1), (1, 1), (1, 8), (2, 2), (4, 2)], ids=str)
def test_four_microbatches_need_less_memory_than_one(mesh):
    one, four = in_a_process([*mesh, 1], [*mesh, 4])
    assert four["bytes"] < one["bytes"]


@pytest.mark.slow
def test_the_papers_8b_config_needs_under_60_gb_on_each_of_eight_devices():
    [step] = in_a_process([])
    assert read_config("paper/8b").data.seq_len == 4096 and step["bytes"] < 60e9


if __name__ == "__main__":
    print(json.dumps([compiled(*case) for case in json.loads(sys.argv[1])]))
