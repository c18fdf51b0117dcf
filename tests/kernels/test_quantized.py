"""The block formats against the `gguf` package, and the integer kernels against NumPy."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import rounded_to_8_bits
from tidar_jax.kernels.matmul import project, take_rows
from tidar_jax.kernels.packing import pack
from tidar_jax.kernels.quantized import BLOCK_FORMATS, Quantized
from tidar_jax.kernels.quantizer import CHUNK, quantize

rng = np.random.default_rng(0)
each_format = pytest.mark.parametrize("format", BLOCK_FORMATS)


def random_blocks(format, outputs=45, inputs=512):
    """Any bytes make a valid block. The first outputs have the largest and smallest codes."""
    block = BLOCK_FORMATS[format]
    words = rng.integers(2**32, size=(outputs, inputs // block.weights, block.words), dtype="u4")
    words[:4] = np.array([0xFFFFFFFF, 0, 0x7F7F7F7F, 0x80808080], "u4")[:, None, None]
    scales = (
        rng.normal(size=(*words.shape[:2], block.scales))
        * np.geomspace(1, 1e-6, outputs)[:, None, None]
    )
    return Quantized(words, block.stored_scales(scales), format)


def by_gguf(matrix):
    return gguf.dequantize(matrix.to_bytes(), gguf.GGMLQuantizationType[matrix.format])


@each_format
def test_dequantising_gives_the_weights_that_gguf_gives(format):
    matrix = random_blocks(format)
    again = Quantized.from_bytes(matrix.to_bytes(), format)
    np.testing.assert_allclose(again.dequantize(), by_gguf(matrix), rtol=1e-5)
    rows = jnp.array([[44, 0], [17, 8]])
    for stored in (jax.device_put(matrix), pack(matrix)):
        np.testing.assert_array_equal(jax.jit(take_rows)(stored, rows), again.dequantize()[rows])


@pytest.mark.usefixtures("each_kernel_build")
def test_the_kernel_equals_the_product_with_quantised_inputs_and_rows_are_independent():
    x = rng.normal(size=(19, 512)).astype("f4") * np.geomspace(1e-3, 1e3, 19, dtype="f4")[:, None]
    x[:3] = np.array([1, -1, 0])[:, None]  # the sums nearest to an overflow, and no scale at all
    matrices = [random_blocks(format) for format in BLOCK_FORMATS]
    packed, starts = [pack(matrix) for matrix in matrices], np.cumsum(range(9))

    @jax.jit
    def in_steps_of_each_height(x, packed):
        return [
            project(jnp.resize(jnp.roll(x, -at, 0), (h, 512)), packed)
            for h, at in enumerate(starts[:-1].tolist(), 1)
        ]

    together = jax.device_get(project(jnp.asarray(x), packed))
    for matrix, ours in zip(matrices, together, strict=True):
        inputs_8bit, weights = (
            rounded_to_8_bits(x, BLOCK_FORMATS[matrix.format].weights),
            by_gguf(matrix),
        )
        size = np.abs(inputs_8bit) @ np.abs(weights).T
        assert (np.abs(ours - inputs_8bit.astype("f8") @ weights.T) <= 2e-6 * size).all(), (
            matrix.format
        )
    for at, step in zip(starts, jax.device_get(in_steps_of_each_height(x, packed)), strict=False):
        for ours, whole in zip(step, together, strict=True):
            np.testing.assert_array_equal(ours, np.roll(whole, -at, 0)[: len(ours)])


def test_xla_keeps_the_weights_packed_through_a_loop():
    matrices = [jax.device_put(random_blocks("Q4_K", 512)) for _ in range(6)]

    def steps(matrices, x, count):
        def through_all(_, x):
            for matrix in matrices:
                [x] = project(x, [matrix])
            return x

        return jax.lax.fori_loop(0, count, through_all, x)

    memory = jax.jit(steps).lower(matrices, jnp.ones((2, 512)), 3).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 3 * 4 * 512 * 512


@pytest.mark.parametrize("format", ["Q8_0", "Q5_0", "Q4_K", "Q6_K"])
def test_quantising_is_as_accurate_as_an_even_grid_over_each_group(format):
    matrix = rng.standard_t(5, (CHUNK // 512 + 3, 512)).astype("f4") * 0.05
    matrix[0], matrix[1], matrix[2] = 0, np.abs(matrix[1]), -0.25
    ours = by_gguf(quantize(matrix, format))
    assert not ours[0].any()
    np.testing.assert_allclose(ours[2], -0.25, rtol=0.01)

    groups = matrix[3:].reshape(-1, 16 if format == "Q6_K" else 32)
    span = np.ptp(groups, axis=1) if format == "Q4_K" else 2 * np.abs(groups).max(1)
    even_grid = np.mean((span / (2 ** BLOCK_FORMATS[format].bits - 1)) ** 2) / 12
    assert np.mean((ours - matrix)[3:] ** 2) < 1.02 * even_grid
    assert np.abs(ours[1] - matrix[1]).max() < matrix[1].max() / 15
