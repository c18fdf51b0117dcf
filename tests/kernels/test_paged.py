import functools

import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu

from tests.kernels.paged_passes import Segment, Text, assert_same_bits, chain
from tidar_jax.kernels import paged, paged_kernels, paged_tokens
from tidar_jax.model.config import MAX_DRAFT_LEN

# The TPU's interpreter copies only when told to wait, and fills fresh memory with NaN.
TPU = functools.partial(paged_kernels.kernel_for("tpu"), interpret=tpu.InterpretParams())
THOROUGH = pytest.mark.thorough
DEEP_TREE = (0, 0, *range(2, 31))
BUSHY_TREE = tuple(index // 2 for index in range(31))


@pytest.mark.parametrize(
    ("kernel", "window", "listed"),
    [(None, None, True), (None, 40, False), (None, 3, True), (TPU, 150, True)],
)
@pytest.mark.thorough
def test_scattered_pages_among_nan_equal_dense_attention(kernel, window, listed):
    segments = [chain(0, 5), Segment(1, (0, 0, 1, 2)), chain(16, 2), chain(131, 1), chain(300, 19)]
    Text(kernel, "float32", window=window).run(segments, spare=2, block_len=3, listed=listed)


@pytest.mark.parametrize(
    ("kernel", "dtype", "heads", "window"),
    [
        (None, "bfloat16", 6, None),
        # Rounding to bfloat16 hides most changes in the order of a sum. float32 shows them all.
        (None, "float32", 6, 150),
        pytest.param(None, "float32", 2, 20, marks=THOROUGH),
        pytest.param(None, "bfloat16", 32, 150, marks=pytest.mark.slow),
        pytest.param(TPU, "float32", 6, 150, marks=THOROUGH),
        pytest.param(TPU, "bfloat16", 16, None, marks=pytest.mark.slow),
    ],
)
def test_a_real_token_has_the_same_bits_in_every_pass(kernel, dtype, heads, window):
    text = Text(kernel, dtype, heads, window=window)
    trees = [Segment(270, DEEP_TREE), Segment(254, BUSHY_TREE), Segment(3, DEEP_TREE)]
    assert_same_bits(
        text.run([chain(0, 301)], listed=False),
        text.run([chain(287, 1)]),
        text.run([*trees, chain(286, 1), chain(141, 27), chain(0, 1)], spare=5, block_len=2),
    )


@pytest.mark.parametrize("kernel", [None, pytest.param(TPU, marks=pytest.mark.slow)])
def test_a_sink_takes_its_share_of_each_softmax(kernel):
    Text(kernel, "float32", has_sinks=True).run([chain(0, 2), chain(131, 1)], block_len=2)


def test_no_draft_is_deeper_than_the_recent_keys():
    assert MAX_DRAFT_LEN <= paged_tokens.RECENT


@pytest.mark.thorough
def test_the_check_at_start_up_passes_a_right_kernel_and_fails_a_wrong_one(monkeypatch):
    def wrong_layer(queries, keys, values, prefixes, *rest):
        return paged.attention(queries, keys, values, prefixes._replace(layer=jnp.int32(0)), *rest)

    for kernel, passes in [(TPU, True), (wrong_layer, False)]:
        monkeypatch.setattr(paged_kernels, "kernel_for", lambda _, kernel=kernel: kernel)
        check = paged_kernels.check.__wrapped__("tpu", 2, 1, 128, jnp.float32)
        assert (check.problem is None) == passes, check
        assert check.difference is not None
