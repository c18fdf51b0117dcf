"""The H100's products: their layout of weights, and the kernel in the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.gpu_interpreter import interpreting, needs_interpreter
from tests.support import causal_logits, random_params
from tidar_jax.drafters.lookup import LookupOnly
from tidar_jax.kernels.checking import random_arrays
from tidar_jax.kernels.gating import ClampedSwiglu
from tidar_jax.kernels.gpu import product, product_check, tiling
from tidar_jax.kernels.gpu.product_check import random_weights
from tidar_jax.kernels.grouped import apply_experts
from tidar_jax.kernels.matmul import project, take_rows


@pytest.fixture
def small_card(monkeypatch):
    """With one multiprocessor, small matrices take the paths that large ones take on an H100."""
    monkeypatch.setattr("tidar_jax.kernels.gpu.product_kernel.MULTIPROCESSORS", 1)


def shapes(tree):
    return jax.tree.map(lambda array: (array.shape, array.dtype), tree)


def assert_close(ours, expected, tolerance=product_check.TOLERANCE):
    expected = np.asarray(expected, np.float32)
    atol = tolerance * abs(expected).max()
    np.testing.assert_allclose(np.asarray(ours, np.float32), expected, rtol=0, atol=atol)


def random_inputs(*shape):
    return jnp.asarray(random_arrays(jnp.bfloat16, shape)[0])


def width_for(format):
    """Where the format allows it, one that needs padding."""
    return 512 if format.endswith(("_K", "_XS")) else 288


@pytest.mark.parametrize("format", tiling.FORMATS)
def test_packing_loses_nothing_and_has_the_shapes_that_abstract_gives(format):
    matrix, weights = random_weights((70, width_for(format)), format)
    tiled, rows = tiling.pack(matrix), np.array([[69, 0, 5], [64, 63, 5]])
    taken = jax.jit(take_rows)(tiled, rows).astype(jnp.bfloat16)
    np.testing.assert_array_equal(np.asarray(taken, np.float32), weights[rows])
    assert shapes(tiled) == shapes(tiling.abstract(matrix.shape, format))


@pytest.mark.parametrize("format, gguf_bytes", [("Q4_K", 144), ("Q6_K", 210), ("Q8_0", 272)])
def test_the_layout_is_within_three_percent_of_the_size_in_a_gguf_file(format, gguf_bytes):
    arrays = tiling.abstract((4, 128, 1024), format).arrays
    size = sum(array.size * array.dtype.itemsize for array in arrays)
    assert 1 <= size / (4 * 128 * 4 * gguf_bytes) < 1.03


def test_inputs_in_float32_are_refused():
    matrix = tiling.pack(np.ones((8, 8), np.float32))
    with pytest.raises(ValueError, match="takes bfloat16 inputs"):
        project(jnp.ones((1, 8)), [matrix])


@needs_interpreter
@pytest.mark.parametrize("format", tiling.FORMATS)
def test_each_format_multiplies_as_its_dequantised_weights_do(format):
    matrix, weights = random_weights((70, width_for(format)), format)
    x = random_inputs(1, 3, matrix.shape[1])
    with interpreting():
        [result] = jax.block_until_ready(project(x, [tiling.pack(matrix)], jnp.float32))
    assert_close(result, np.asarray(x, np.float32) @ weights.T)


@needs_interpreter
@pytest.mark.thorough
@pytest.mark.parametrize(
    "check, format",
    [
        (product_check.check, "bfloat16"),
        (product_check.check, "Q4_K"),
        (product_check.check_experts, "Q5_0"),
    ],
)
def test_the_checks_at_load_pass(check, format, small_card):
    with interpreting():
        assert check.__wrapped__(format).problem is None


def test_a_check_reports_a_kernel_that_cannot_run(small_card):
    if jax.default_backend() == "gpu":
        pytest.skip("the kernel may run here")
    assert product_check.check.__wrapped__("bfloat16").problem


@needs_interpreter
def test_the_interpreter_finds_the_race_when_a_fence_is_left_out(monkeypatch):
    monkeypatch.setattr("jax.experimental.pallas.mosaic_gpu.commit_smem", lambda: None)
    monkeypatch.setattr("tidar_jax.kernels.gpu.product_kernel.MAX_STAGES", 1)
    matrix = tiling.pack(random_weights((7, 512), "Q4_0")[0])
    with pytest.raises(AssertionError, match="found a race"), interpreting():
        jax.block_until_ready(project(random_inputs(1, 512), [matrix]))


@needs_interpreter
@pytest.mark.thorough
def test_a_result_depends_on_neither_the_other_rows_nor_the_other_matrices(monkeypatch):
    monkeypatch.setitem(product.SHORTEST_SPLIT, "bfloat16", 256)
    formats = [(70, "bfloat16"), (64, "Q8_0"), (10, "bfloat16"), (24, "bfloat16")]
    cases = [random_weights((n, 768), format, seed=n) for n, format in formats]
    matrices = [*(tiling.pack(matrix) for matrix, _ in cases[:-1]), jnp.asarray(cases[-1][0])]
    assert product.count_splits(matrices[2]) == 3
    x = random_inputs(300, 768)
    with interpreting():
        together = jax.device_get(project(x, matrices, jnp.float32))
        [alone] = jax.device_get(project(x[290:291], matrices[2:3], jnp.float32))
    np.testing.assert_array_equal(alone, together[2][290:291])
    for result, (_, weights) in zip(together, cases, strict=True):
        assert_close(result, np.asarray(x, np.float32) @ weights.T)


@needs_interpreter
@pytest.mark.thorough
def test_experts_match_the_plain_path_and_padding_and_unchosen_experts_do_no_harm(small_card):
    """With this many pairs, two warpgroups share a tile, and a program makes several visits."""
    experts, rng = 6, np.random.default_rng(0)
    sizes = [(experts, 40, 96), (experts, 40, 96), (experts, 96, 40)]
    stacks = [random_weights(size, "bfloat16", seed)[0] for seed, size in enumerate(sizes)]
    for stack in stacks:
        stack[5] = np.nan
    chosen = rng.random((2, 30, 5)).argsort()[..., :3].astype(np.int32)
    chosen[1, 4:] = experts
    x = random_inputs(2, 30, 96)
    chosen, weights = jax.device_put((chosen, rng.random(chosen.shape, np.float32)))
    expected = apply_experts(x, chosen, weights, *map(jnp.asarray, stacks), jax.nn.silu)
    tiled = [tiling.pack(stack) for stack in stacks]
    with interpreting():
        result = np.asarray(apply_experts(x, chosen, weights, *tiled, jax.nn.silu))
        idle = np.asarray(apply_experts(x, 0 * chosen + experts, weights, *tiled, jax.nn.silu))
    assert_close(result, expected, product_check.EXPERTS_TOLERANCE)
    assert not result[1, 4:].any() and not idle.any()


@needs_interpreter
@pytest.mark.slow
def test_clamped_experts_with_biases_match_the_plain_path(small_card):
    rng, sizes = np.random.default_rng(0), [(3, 40, 96), (3, 40, 96), (3, 96, 40)]
    stacks = [random_weights(size, "bfloat16", seed)[0] for seed, size in enumerate(sizes)]
    chosen = jnp.asarray(rng.random((1, 5, 4)).argsort()[..., :2])  # 3 is padding
    tokens = (random_inputs(1, 5, 96), chosen, jnp.asarray(rng.random(chosen.shape), "f4"))
    biases = tuple(jnp.asarray(rng.normal(size=(2, 3, 40)), jnp.bfloat16))
    clamped = ClampedSwiglu(1.0, 1.702)
    expected = apply_experts(*tokens, *map(jnp.asarray, stacks), clamped, biases=biases)
    tiled = [tiling.pack(stack) for stack in stacks]
    with interpreting():
        result = np.asarray(apply_experts(*tokens, *tiled, clamped, biases=biases))
    assert_close(result, expected, product_check.EXPERTS_TOLERANCE)


@needs_interpreter
@pytest.mark.thorough
def test_a_whole_model_gives_the_logits_of_the_plain_path():
    params, tokens = random_params(LookupOnly(draft_len=2)), jnp.arange(7)
    plain = params.replace(module=params.module.clone(dtype=jnp.bfloat16))
    weights = jax.tree.map(lambda w: tiling.pack(w) if w.ndim == 2 else w, params.weights)
    with interpreting():
        logits = np.asarray(causal_logits(plain.replace(weights=weights), tokens))
    assert_close(logits, causal_logits(plain, tokens), tolerance=0.03)


def test_layers_that_are_alike_lower_one_kernel():
    def layers(x, matrices):
        return functools.reduce(lambda x, matrix: project(x, [matrix])[0], matrices, x)

    matrices = 3 * [tiling.abstract((64, 64), "bfloat16")]
    traced = jax.jit(layers).trace(random_inputs(8, 64), matrices)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 1


@pytest.mark.parametrize("tokens, per_token, experts", [(16, 8, 128), (1, 2, 4), (200, 2, 8)])
def test_each_pair_is_in_a_visit_to_its_expert(tokens, per_token, experts):
    from tidar_jax.kernels.gpu.experts import _plan_visits, _tile_rows

    tile_rows, rng = _tile_rows(tokens, per_token, experts), np.random.default_rng(0)
    plan = jax.jit(_plan_visits, static_argnums=(1, 2))
    for skew in (0, 1, 3, 100):
        scores = rng.random((tokens, experts)) + skew * np.arange(experts) / experts
        chosen = np.sort(scores.argsort()[:, :per_token].ravel())
        visits, places = jax.device_get(plan(chosen, experts, tile_rows))
        visit, row = np.divmod(places, tile_rows)
        assert set(visit) == set(range(visits.count[0]))
        np.testing.assert_array_equal(visits.experts[visit], chosen)
        np.testing.assert_array_equal(visits.first_rows[visit] + row, np.arange(chosen.size))
        assert not (visits.first_rows[visit] % 8).any()
