"""The decode and train steps at an 8B shape on eight devices, from shapes alone. They are lowered
for accelerators, and compiled for the CPU, whose partitioner is the same.

The test runs this file as a script, in a process that has the devices.
"""

import contextlib
import dataclasses
import functools
import json
import math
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
from tidar_jax.decoding.penalties import Penalties
from tidar_jax.decoding.settings import AR, Features, Plan
from tidar_jax.decoding.state import DecodeState
from tidar_jax.decoding.work import Constrained, Work
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.engine.grammars.constraint import mask_words
from tidar_jax.engine.options import EngineOptions
from tidar_jax.engine.references import no_references
from tidar_jax.engine.running import programs as engine_programs
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.engine.scheduling.memory import PAGES_PER_STEP
from tidar_jax.kernels import attention, paged_kernels, spans
from tidar_jax.kernels.checking import Check
from tidar_jax.model import sharding, stacking
from tidar_jax.model.config import MAX_DRAFT_LEN, BackboneConfig
from tidar_jax.model.layer import Attention, GatedDeltaNet, LayerSpec
from tidar_jax.model.params import Params, weight_shapes
from tidar_jax.model.transformer import Transformer
from tidar_jax.training import placement
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.optimizer import state_shapes
from tidar_jax.training.recipes.recipe import build_module, module_at
from tidar_jax.training.step import train_step

LLAMA_8B = BackboneConfig(128256, 4096, 32, 32, 8, 128, 14336, 8192, tied_embeddings=False)
PAGES, PASSED = 2 * 10007, Check("", 0.0, 0.0, None)
"""No other array has an axis of this length. The pool's two groups each have half."""
BACKENDS = {"cuda": "gpu", "tpu": "tpu"}
WINDOWED = Attention(1024)
RECURRENT = GatedDeltaNet(heads=32, key_heads=16, key_dim=128, value_dim=128)


def exported(function, platform, *arguments):
    return jax.export.export(function, platforms=[platform])(*arguments)


def decode_programs(layers, kernel, first_mixer=WINDOWED):
    """Verifying, with masks in the pass or not, and drafting. Each comes with its arguments."""
    mesh, specs = (
        sharding.make_mesh(1, 8),
        (LayerSpec(first_mixer), LayerSpec(Attention(rotary=False))) * (layers // 2),
    )
    config = dataclasses.replace(LLAMA_8B, layers=layers, layer_specs=specs)
    drafter = Adapters(
        8,
        mask_embeddings=7,
        entry_layer=layers - (4 if first_mixer == WINDOWED else 1),
        adapter_rank=16,
        head_width=512,
        lookup_match=3,
    )
    module = Transformer(config, drafter, jnp.bfloat16, attention_kernel=kernel)
    with sharding.on_mesh(mesh, module):
        weights = sharding.sharded_shapes(weight_shapes(module), mesh)
    weights = jax.tree.map(lambda w: w.update(dtype=jnp.bfloat16) if w.ndim == 2 else w, weights)
    stacks = stacking.stacks_of(config, weights["backbone"], drafter.entry_layer, decoding=False)
    params = Params(module, stacking.stack(weights, stacks, stacking.stacked_shape), mesh)
    sizes = EngineSizes(params, EngineOptions(max_rows=16))
    pool = params.pool_shapes(PAGES // 2)  # for a group of windowed layers and one of full layers
    state = DecodeState.idle(params, pool, 16, sizes.table_len, MAX_DRAFT_LEN)
    state = state.replace(penalties=Penalties.create(16), reference=no_references(16))

    def whole(x):
        return (
            x
            if hasattr(x, "sharding")
            else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=params.sharding_of())
        )

    def ints(*shape):
        return np.zeros(shape, np.int32)

    for plan in (AR, Plan(8)):
        shape, rows, chunks = sizes.step(32, Features.SAMPLING, 8, plan)
        work = Work(
            ints(rows),
            ints(rows),
            ints(rows) > 0,
            ints(chunks, 3),
            ints(rows + chunks, 1 + len(params.cache_spec.groups) * PAGES_PER_STEP),
        )
        if plan != AR:  # this one has all that a server's step has
            drafts, masks = (
                ints(rows, shape.width - 1),
                ints(shape.tokens, mask_words(config.vocab_size)),
            )
            work = work._replace(
                constrained=Constrained(ints(rows), drafts, drafts, masks.view("u4"))
            )
            shape = shape._replace(features=Features.ALL)
        step = functools.partial(engine_programs.verify.__wrapped__, shape=shape)
        yield (
            jax.jit(step, donate_argnums=1),
            (engine_programs.FlatParams.of(params), *jax.tree.map(whole, (state, work))),
        )
    draft = functools.partial(
        engine_programs.draft.__wrapped__, plan=Plan(16, "tree"), features=Features.ALL
    )
    yield (
        jax.jit(draft, donate_argnums=1),
        (engine_programs.FlatParams.of(params), *jax.tree.map(whole, (state, ints(2)))),
    )


def train_program(layers, platform):
    changes = {
        "mesh": {"fsdp": 4, "tensor": 2},
        "remat": True,
        "dtype": "bfloat16",
        "data.seq_len": 2048,
    }
    config = read_config(
        "smollm/135m", changes | {"stages.tidar.batch_size": 8, "stages.tidar.microbatches": 1}
    )
    mesh, [phase] = placement.mesh_for(config), config.timeline()
    module = module_at(
        config, build_module(config, dataclasses.replace(LLAMA_8B, layers=layers)), phase.end
    )
    with sharding.on_mesh(mesh, module):
        trained, frozen = placement.shapes_on(mesh, module)
        state, frozen, _ = placement.stacked(
            state_shapes(trained, mesh, config.optimizer), frozen, module
        )
        step = jax.jit(functools.partial(train_step, config, phase.stage, module), donate_argnums=0)
        batch = placement.batch_shapes(mesh, module, phase)
        program = exported(step, platform, state, frozen, batch, np.int32(0), np.float32(0))
    return program.mlir_module(), len(jax.tree.leaves(state))


def operations(text):
    return len(re.findall(r"\bstablehlo\.\w+", text))


def donated(text):
    arguments = re.search(r"func.func public @main\((.*?)\) ->", text, re.DOTALL)[1].split("%arg")
    return [own for own in arguments if re.search("tf.aliasing_output|jax.buffer_donor", own)]


def lowered_for(platform):
    too_old = platform == "cuda" and jax.__version_info__ < (0, 11)  # for the GPU's kernel
    kernel = None if too_old else paged_kernels.kernel_for(BACKENDS[platform])
    texts = {
        layers: [
            exported(f, platform, *args).mlir_module()
            for f, args in decode_programs(layers, kernel)
        ]
        for layers in (8, 32)
    }
    (shallow, _), (deep, arrays) = (train_program(layers, platform) for layers in (8, 32))
    verify, arguments = next(decode_programs(2, kernel, RECURRENT))
    hybrid = exported(verify, platform, *arguments).mlir_module()
    return {
        "donated matrices": sum("x4096x128xf32" in own for own in donated(hybrid)),
        "operations": [
            [operations(text) for text in own] for own in ([*texts[8], shallow], [*texts[32], deep])
        ],
        "donated pools": [sum(f"x{PAGES}x" in own for own in donated(text)) for text in texts[32]],
        "has the kernel": too_old or all("paged_attention" in text for text in texts[32]),
        "state donated": len(donated(deep)) == arrays,
    }


def compiled_for_the_cpu():
    """With the reference implementation. The pool holds bits, as for any 16-bit model on a CPU."""
    for function, arguments in decode_programs(32, None):
        compiled = function.lower(*arguments).compile()
        lines = [
            line
            for line in compiled.as_text().splitlines()
            if re.search(rf"= \w+\[\d+,{PAGES},", line)
        ]
        keys, _ = arguments[1].pool["attention"].arrays
        pool = 2 * math.prod(keys.sharding.shard_shape(keys.shape))
        yield {
            "shapes": sorted({re.search(r"\[[\d,]+\]", line)[0] for line in lines}),
            "moved": [
                line[:200] for line in lines if re.search(r" (copy|all-gather|all-to-all)\(", line)
            ],
            "aliased pools": compiled.memory_analysis().alias_size_in_bytes // pool,
        }


def in_a_process(argument):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.engine.test_lowering", argument]
    return json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))


@pytest.mark.thorough
@pytest.mark.parametrize("platform", [pytest.param("cuda", marks=pytest.mark.slow), "tpu"])
def test_the_steps_lower_with_their_state_donated_and_do_not_grow_with_depth(platform):
    report = in_a_process(platform)
    shallow, deep = report["operations"]
    # JAX shares a few small functions in one trace and not in another. 24 more layers add more.
    assert max(np.subtract(deep, shallow)) < 24 and min(deep) > 100
    assert (
        report["donated pools"] == [2, 2, 2]
        and report["donated matrices"] == 1
        and report["state donated"]
        and report["has the kernel"]
    )


@pytest.mark.slow
def test_the_pool_is_split_by_heads_and_never_copied_or_gathered():
    expected = {"shapes": [f"[16,{PAGES},16,128]"], "moved": [], "aliased pools": 2}
    assert in_a_process("cpu") == [expected] * 3


if __name__ == "__main__":
    if (platform := sys.argv[1]) == "cpu":
        with patch.object(stacking, "wanted", lambda _: True):
            print(json.dumps(list(compiled_for_the_cpu())))
    else:
        with contextlib.suppress(ImportError):  # a later JAX asks the card what it can do
            from jax._src import gpu_info

            card = gpu_info.get_gpu_info_from_version(gpu_info.GpuVersion.H100)
            gpu_info.get_gpu_info = lambda: card
        with (
            patch.object(jax, "default_backend", lambda: BACKENDS[platform]),
            patch.object(spans, "check", lambda: PASSED),
            patch.object(attention, "has_cudnn", lambda: False),
        ):
            print(json.dumps(lowered_for(platform)))
