"""The H100's attention kernels, in the interpreter. `interpreting` also fails on a race."""

import jax.numpy as jnp
import pytest

from tests.kernels.gpu_interpreter import interpreting, needs_interpreter
from tests.kernels.paged_passes import Segment, Text, assert_same_bits, chain
from tidar_jax.kernels import paged_kernels

pytestmark = [needs_interpreter, pytest.mark.thorough]
SLOW = pytest.mark.slow


@pytest.fixture
def kernel():
    with interpreting():
        yield paged_kernels.kernel_for("gpu")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "listed"),
    [
        (6, 2, 64, 150, True),
        pytest.param(16, 1, 128, None, True, marks=SLOW),
        pytest.param(7, 1, 256, 20, False, marks=SLOW),
        pytest.param(1, 1, 64, None, False, marks=SLOW),
    ],
)
def test_scattered_pages_among_nan_equal_dense_attention(
    kernel, heads, kv_heads, head_dim, window, listed
):
    text = Text(kernel, "bfloat16", heads, kv_heads, head_dim, window)
    text.run([chain(0, 1), Segment(600, (0, 0, 2))], spare=2, block_len=3, listed=listed)
