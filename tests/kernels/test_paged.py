import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu

from tidar_jax.kernels import paged, paged_kernels
from tidar_jax.kernels.attention import plain_attention
from tidar_jax.kernels.paged import PAGE_SIZE

LENGTHS, TOKENS, TABLE_LEN = np.array([0, 1, 16, 131, 300], np.int32), 5, 19
PLAIN = functools.partial(paged.plain_prefix_attention, stored_as=None)


def interpreted(platform):
    """The TPU's interpreter copies only when told to wait, and fills fresh memory with NaN."""
    try:
        kernel = paged_kernels.kernel_for(platform)
    except ImportError as error:
        pytest.skip(f"this JAX lacks that part of Pallas: {error}")
    return functools.partial(kernel, interpret=tpu.InterpretParams() if platform == "tpu" else True)


@pytest.mark.parametrize(
    ("version", "heads", "dtype"),
    [
        ("plain", 6, "float32"),
        ("gpu", 6, "float32"),
        ("gpu", 32, "bfloat16"),
        ("tpu", 6, "float32"),
        pytest.param("tpu", 64, "bfloat16", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("window", [None, 40])
def test_scattered_pages_among_nan_equal_dense_attention(version, heads, dtype, window):
    rng, rows = np.random.default_rng(0), len(LENGTHS)
    queries = 2 * rng.normal(size=(rows, TOKENS, heads, 64)).astype(dtype)
    in_step = rng.normal(size=(2, rows, TOKENS, 2, 64)).astype(dtype)
    earlier = rng.normal(size=(2, rows, TABLE_LEN * PAGE_SIZE, 2, 64)).astype(dtype)
    attention_mask = (rng.random((rows, TOKENS, TOKENS)) < 0.5) | np.eye(TOKENS, dtype=bool)
    cached = np.arange(TABLE_LEN * PAGE_SIZE) < LENGTHS[:, None]
    earliest = (LENGTHS[:, None] + rng.integers(45, size=(rows, TOKENS)) - (window or 999)).clip(0)
    in_window = np.arange(cached.shape[1]) >= earliest[..., None]
    visible = np.dstack([cached[:, None] & in_window, attention_mask])
    keys, values = jnp.asarray(np.concatenate([earlier, in_step], axis=2), "f4")
    expected = jax.jit(plain_attention)(queries.astype("f4"), keys, values, visible)

    tables = rng.permutation(rows * TABLE_LEN).astype(np.int32).reshape(rows, -1)
    pool = np.full((2, 3, tables.size, PAGE_SIZE, 128), np.nan, dtype)
    earlier[:, ~cached] = np.nan
    freed = np.arange(cached.shape[1]) < np.minimum(earliest.min(1), LENGTHS - 1)[:, None]
    earlier[:, freed] = np.nan
    pool[:, 1, tables] = earlier.reshape(2, *tables.shape, PAGE_SIZE, 128)
    tables[~cached[:, ::PAGE_SIZE]] = 2**26
    query_counts = np.array([TOKENS] * 4 + [2], np.int32)
    attend = functools.partial(
        paged.paged_attention, attend_prefixes=PLAIN if version == "plain" else interpreted(version)
    )
    prefixes = jax.device_put(
        [*pool, np.int32(1), tables, LENGTHS, window and earliest.astype(np.int32)]
    )
    ours = np.asarray(
        jax.jit(attend)(queries, *in_step, attention_mask, paged.Prefixes(*prefixes), query_counts),
        "f4",
    )
    used = np.arange(TOKENS) < query_counts[:, None]
    assert np.isfinite(ours).all()
    np.testing.assert_allclose(
        ours[used], expected[used], atol=2e-5 if dtype == "float32" else 0.04
    )


def test_the_check_at_start_up_passes_a_right_kernel_and_fails_a_wrong_one(monkeypatch):
    right = interpreted("gpu")
    for kernel, passes in [
        (right, True),
        (lambda q, p, w: right(q, p._replace(layer=p.layer - 1), w), False),
    ]:
        monkeypatch.setattr(paged_kernels, "kernel_for", lambda _, kernel=kernel: kernel)
        check = paged_kernels.check.__wrapped__("gpu", 2, 1, 16, jnp.float32)
        assert (check.problem is None) == passes, check
