from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tidar_jax.kernels.matmul import project, take_rows
from tidar_jax.kernels.packing import pack

pytestmark = pytest.mark.usefixtures("each_kernel_build")
rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.normal(size=shape).astype(dtype)


def test_the_kernel_equals_the_reference():
    inputs = [normal(1, rows, 131) for rows in (1, 2, 3, 4, 5, 6, 7, 12, 17, 21)]
    matrices = [normal(1000, 131, dtype=jnp.bfloat16), normal(77, 131), normal(3, 131)]
    matrices.append(normal(40, 131, dtype=np.float16))
    each = jax.jit(lambda inputs, matrices: [project(x, matrices) for x in inputs])
    fast, plain = each(inputs, [pack(matrix) for matrix in matrices]), each(inputs, matrices)
    for ours, theirs in zip(jax.tree.leaves(fast), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_row_gets_the_same_bits_alone_and_among_others():
    x, matrix = jnp.asarray(normal(11, 200)), pack(normal(96, 200, dtype=jnp.bfloat16))
    np.testing.assert_array_equal(project(x, [matrix])[0][7:8], project(x[7:8], [matrix])[0])


@pytest.mark.parametrize(
    ("dtype", "bytes_each"), [(jnp.bfloat16, 2), (np.float16, 2), (np.float32, 4)]
)
def test_packing_is_lossless(dtype, bytes_each):
    matrix = normal(64, 9, dtype=dtype)
    matrix[0, 0] = 1e-6  # a subnormal float16
    packed = pack(matrix if dtype == np.float16 else matrix.astype(np.float32))
    assert packed.arrays[0].nbytes == matrix.size * bytes_each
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
