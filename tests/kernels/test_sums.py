import jax
import numpy as np
import pytest
from scipy import special

from tidar_jax.kernels import sums


@pytest.mark.parametrize("size", [1, 8, 4096, 262_208])
def test_a_sum_is_accurate_and_has_the_same_bits_in_any_order(size):
    rng = np.random.default_rng(0)
    row = rng.normal(0, 4, size).astype(np.float32)
    rows, exact = np.stack([row, rng.permutation(row), np.sort(row)]), row.astype(np.float64)
    pairs = [(sums.logsumexp, special.logsumexp(exact)), (sums.mean_square, np.mean(exact**2))]
    for function, expected in pairs:
        [result] = set(np.ravel(jax.jit(function)(rows)))
        assert result == pytest.approx(expected, rel=2e-6)


def test_the_largest_and_the_smallest_terms_fit():
    size = 2**18 - 1
    assert sums.sum_of_fractions(jax.numpy.ones(size)) == size
    beside_an_outlier = jax.numpy.full(size, 1e-8).at[0].set(1)
    assert sums.sum_of_fractions(beside_an_outlier)[0] == pytest.approx(1 + size * 1e-8, rel=2e-6)
    assert sums.mean_square(jax.numpy.zeros(4)) == 0
