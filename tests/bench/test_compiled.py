"""The counts of `tidar check --compile-for`, on small programs whose costs are known."""

import dataclasses
import importlib.util
import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from tests.support import REFERENCES
from tidar_jax import device
from tidar_jax.bench.compiled import hlo, needs, report, steps
from tidar_jax.bench.compiled.shapes import SHAPES
from tidar_jax.checkpoints.sources import read_architecture
from tidar_jax.cli.main import main

STACK, X = jax.ShapeDtypeStruct((10, 256, 256), "f4"), jax.ShapeDtypeStruct((256, 256), "f4")
INDEX, MATRIX_BYTES = jax.ShapeDtypeStruct((), "i4"), 4 * 256 * 256
QWEN3 = (SHAPES["qwen3-8b"], SHAPES["qwen3-30b-a3b"])


def costs_of(function, *shapes, **options):
    return hlo.count(jax.jit(function, **options).lower(*shapes).compile().as_text())


def matrices_moved(costs):
    return pytest.approx(costs.bytes_by_source.total() / MATRIX_BYTES, abs=0.05)


def test_a_fusion_counts_its_operands_and_its_result_once():
    costs = costs_of(lambda x, y: jnp.sin(x) * y + x, X, X)
    assert matrices_moved(costs) == 3 and not costs.host_waits.total()


def test_a_slice_reads_only_its_part_and_an_update_in_place_writes_only_its_part():
    assert matrices_moved(costs_of(lambda stack, i: jnp.sin(stack)[i], STACK, INDEX)) == 2

    def update(stack, x, i):
        return jax.lax.dynamic_update_index_in_dim(stack, x, i, 0)

    assert matrices_moved(costs_of(update, STACK, X, INDEX, donate_argnums=0)) == 2
    assert matrices_moved(costs_of(update, STACK, X, INDEX)) == 2 + 2 * 10  # it must copy first


def test_a_loop_counts_each_turn_and_only_one_of_unknown_length_waits():
    def loop(x, turns):
        return jax.lax.fori_loop(0, turns, lambda _, x: jnp.sin(x), x)

    fixed = costs_of(lambda x: loop(x, 7), X, donate_argnums=0)
    assert matrices_moved(fixed) == 7 * 2 and not fixed.host_waits.total()
    assert costs_of(loop, X, INDEX).host_waits.total() == 1


def test_a_condition_waits_and_counts_as_its_costlier_branch():
    def branch(stack, i):
        return jax.lax.cond(i > 0, lambda: jnp.sin(stack[0]), lambda: stack.max(0))

    costs = costs_of(branch, STACK, INDEX)
    assert costs.host_waits.total() == 1 and costs.bytes_by_source.total() >= 11 * MATRIX_BYTES


def test_a_custom_kernel_counts_what_it_declares_or_else_all_of_its_arrays():
    text = (
        "ENTRY %main (x: s4[64,64]) -> bf16[8] {\n"
        "  %x = s4[64,64]{1,0:E(4)} parameter(0)\n"
        '  ROOT %y = (bf16[8]{0}, pred[]) custom-call(%x), custom_call_target="mine"\n'
        "}\n"
    )
    assert hlo.count(text).bytes_by_source.total() == 64 * 64 // 2 + 2 * 8 + 1
    assert hlo.count(text, lambda call, operands: 5).bytes_by_source.total() == 5


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"bytes_moved": 111}, "1.11 times the bytes"),
        ({"host_waits": 2, "launches": 5}, "waits for the host 2 times"),
        ({"launches": 3}, "not one CUDA graph"),
    ],
)
def test_each_fault_of_a_step_is_a_problem(change, problem):
    good = report.StepReport("AR", "", 110, 100, 1.1, 0, 9, 1, 0, 0, {}, {})
    [found] = good._replace(**change).problems
    assert problem in found and not good.problems


def read_published(name, folder):
    (folder / "config.json").write_bytes((REFERENCES / "published" / f"{name}.json").read_bytes())
    without_effect = {"rope_theta": 1e4, "norm_eps": 1e-5}
    return dataclasses.replace(read_architecture(str(folder)), **without_effect)


@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-30b-a3b", "lfm2-1.2b"])
def test_a_built_in_shape_is_the_published_one(name, tmp_path):
    assert read_published(name, tmp_path) == SHAPES[name]


def test_qwen35_9b_is_the_published_4b_with_wider_layers(tmp_path):
    published = read_published("qwen3.5-4b", tmp_path)
    wider = {"width": 4096, "mlp_width": 12288, "tied_embeddings": False}
    assert dataclasses.replace(published, **wider) == SHAPES["qwen3.5-9b"]


@pytest.mark.thorough
def test_a_hybrid_needs_its_states_twice_and_has_no_masks_in_its_recurrent_layers():
    """granite-4.0-h-micro has 3.19B weights, 36 layers of Mamba-2 and 4 of attention."""
    config = SHAPES["granite-4.0-h-micro"]
    with device.tracing_for("gpu"):
        kinds, ending_in_attention = map(steps.step_kinds, (config, SHAPES["qwen3.5-9b"]))
        weights = steps.unread_weights(config, kinds["ar"].drafter, None)
    states, pages = 36 * 4 * (64 * 128 * 64 + 3 * 4352), 4 * 1024 * 2 * 2 * 512
    needed = needs.bytes_needed(config, weights, kinds["ar"])
    assert needed == pytest.approx(2 * 3.19e9 + 2 * states + pages, rel=1e-3)
    assert list(kinds) == ["ar", "tree", "prefill"] and "quadratic" not in ending_in_attention
    assert ending_in_attention["drafting"].drafter.entry_layer == 31


def weights_needed(config, step):
    with device.tracing_for("gpu"):
        kind = steps.step_kinds(config)[step]
        weights = steps.unread_weights(config, kind.drafter, None)
    layers = config.layers - kind.is_drafting * kind.drafter.entry_layer
    cache = layers * 2 * config.kv_heads * config.head_dim * steps.CONTEXT_LEN
    return needs.bytes_needed(config, weights, kind) / 2 - cache


@pytest.mark.thorough
def test_more_tokens_need_more_experts_and_drafting_needs_only_its_layers():
    dense, experts = QWEN3
    assert [needs.experts_chosen(experts, n) for n in (1, 16, 272)] == [8, 82, 128]
    assert needs.experts_chosen(dense, 1) is None
    assert weights_needed(experts, "quadratic") == pytest.approx(30.5e9 - 151936 * 2048, rel=0.01)
    assert weights_needed(dense, "drafting") == pytest.approx(6.95e9 * 8 / 36 + 2**27, rel=0.03)


def test_a_few_layers_keep_the_output_matrixs_share_of_a_step():
    whole = SHAPES["qwen3-8b"]
    few = weights_needed(report.with_layers(whole, 6), "ar")
    assert few == pytest.approx(weights_needed(whole, "ar") / 6, rel=1e-3)


@pytest.mark.thorough
def test_a_token_needs_the_active_weights_that_the_models_are_named_for():
    """Qwen3-8B has 6.95B weights in its layers, and Qwen3-30B-A3B uses 3.3B of its 30.5B."""
    dense, experts = (weights_needed(config, "ar") for config in QWEN3)
    assert dense == pytest.approx(6.95e9 + 151936 * 4096, rel=0.002)
    assert experts + 151936 * 2048 == pytest.approx(3.3e9, rel=0.02)  # with its embedding


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape qwen3-8b", "--shape needs --compile-for"),
        ("--training", "--training needs --compile-for"),
        ("--compile-for h100 --training --quantize int4", "takes no --quantize"),
        ("--compile-for a100", "invalid choice"),
        ("--compile-for h100 --model m --shape qwen3-8b", "not both"),
        ("--compile-for h100 --dtype float32", "takes no --dtype"),
        ("--compile-for h100 --quantize int3", "int8"),
        ("--compile-for h100 --output no/such/folder.json", "does not exist"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, capsys):
    assert main(["check", *flags.split()]) and message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("jax_cuda12_plugin"), reason="no extra `compile`")
def test_the_command_compiles_for_an_h100_and_fails_exactly_when_over_budget(tmp_path):
    """A Python before 3.12 has no JAX for the kernels, and its plain path is over budget."""
    arguments = ["check", "--compile-for", "H100", "--layers", "6", "--steps", "ar", "quadratic"]
    code = "import sys; from tidar_jax.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *arguments, "--output", tmp_path / "r.json"]
    status = subprocess.run(command, check=False).returncode
    found = json.loads((tmp_path / "r.json").read_text(encoding="utf-8"))["steps"]
    assert len(found) == 2 and all(s["bytes_moved"] > s["bytes_needed"] > 2e9 for s in found)
    assert status == any(
        s["launches"] > 1 or s["bytes_moved"] > s["budget"] * s["bytes_needed"] for s in found
    )
