from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

from tidar_jax.kernels.matmul import pack, pack_rounded, project, take_rows

pytestmark = pytest.mark.usefixtures("each_kernel_build")
rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 12, 17, 21])
def test_kernel_equals_its_plain_twin(rows):
    x = jnp.asarray(normal(1, rows, 131))
    matrices = [normal(1000, 131, dtype=jnp.bfloat16), normal(77, 131), normal(3, 131)]
    fast = project(x, [pack(matrix) for matrix in matrices])
    plain = project(x, [jnp.asarray(matrix) for matrix in matrices])
    for ours, theirs in zip(fast, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_row_gets_the_same_bits_alone_and_among_others():
    x, matrix = jnp.asarray(normal(11, 200)), pack(normal(96, 200, dtype=jnp.bfloat16))
    np.testing.assert_array_equal(project(x, [matrix])[0][7:8], project(x[7:8], [matrix])[0])


@pytest.mark.parametrize(
    ("dtype", "bytes_each"), [(jnp.bfloat16, 2), (np.float16, 4), (np.float32, 4)]
)
def test_packing_rounds_nothing(dtype, bytes_each):
    matrix = normal(64, 9, dtype=dtype).astype(np.float32)
    packed = pack(matrix)
    assert packed.panels.nbytes == matrix.size * bytes_each
    np.testing.assert_array_equal(take_rows(packed, jnp.arange(64)), matrix)
    np.testing.assert_array_equal(project(jnp.eye(9), [packed])[0], matrix.T)


def test_callers_on_several_threads_share_the_pool():
    matrix = normal(2048, 256)
    packed, inputs = pack(matrix), [normal(3, 256) for _ in range(200)]
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda x: np.asarray(project(jnp.asarray(x), [packed])[0]), inputs)
    np.testing.assert_allclose(list(results), np.array(inputs) @ matrix.T, atol=1e-3)


def test_a_wrong_width_never_reaches_the_kernel():
    with pytest.raises(ValueError, match="cannot project"):
        project(jnp.ones((1, 9)), [pack(normal(16, 8))])


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 13])
def test_eight_bits_round_each_weight_to_the_nearest_of_its_outputs_255_levels(rows):
    matrix = normal(77, 26) * np.geomspace(1e-3, 1e3, 77, dtype=np.float32)[:, None]
    matrix[5] = 0
    level = np.abs(matrix).max(1, keepdims=True).clip(1e-9) / 127
    x, rounded = normal(rows, 26), np.rint(matrix / level)
    [ours] = project(jnp.asarray(x), [pack_rounded(matrix)])
    np.testing.assert_allclose(ours / level.T, x @ rounded.T, atol=1e-2)
