import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from tests.support import distribution
from tidar_jax import Settings
from tidar_jax.decoding.sampling import argmax, gumbel, keep_top, sample


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_filters_equal_sorting_with_settings_for_each_row(monkeypatch, backend):
    """Some cut-offs are among the highest scores, and some far past them."""
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    top_k = [0, 1, 40, 0, 40, 9999, 0, 64, 65, 700, 0, 500, 3]
    top_p = [1, 1, 1, 0.8, 0.5, 1, 1e-9, 1, 1, 1, 0.1, 0.9, 0.999]
    logits = np.random.default_rng(0).normal(size=(len(top_k), 1, 5000)).astype(np.float32)
    logits[2, 0, 100:132] += 9  # so that the top scores crowd into two blocks
    scores = jax.jit(lambda *x: keep_top(*x))(logits, np.array(top_k), np.array(top_p))
    for row, kept, k, p in zip(logits[:, 0], np.isfinite(scores[:, 0]), top_k, top_p, strict=True):
        np.testing.assert_array_equal(kept, distribution(row, 1, k, p) > 0)


def test_scores_that_tie_with_the_cut_off_stay():
    logits = jnp.tile(-(jnp.arange(300.0) // 100), (2, 1, 1))
    kept = np.isfinite(keep_top(logits, jnp.array([5, 101]), jnp.ones(2)))
    assert kept.sum((1, 2)).tolist() == [100, 200]


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 8, 0.9), (2, 5, 1)])
def test_successive_samples_follow_the_exact_joint_distribution(temperature, top_k, top_p):
    logits, rows = np.random.default_rng(1).normal(0, 0.7, 12).astype(np.float32), 60_000
    settings = Settings.create(rows, temperature=temperature, top_k=top_k, top_p=top_p)
    index = jnp.tile(jnp.arange(2), (rows, 1))
    first, second = jax.jit(sample)(
        jnp.tile(logits, (rows, 2, 1)), jnp.arange(12), index, settings
    ).T
    counts = np.bincount(first * 12 + second, minlength=144)
    one = distribution(logits, temperature, top_k, top_p)
    expected = rows * np.outer(one, one).ravel()
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_noise_is_gumbel_and_belongs_to_the_token_id():
    seed, index = jnp.array([7], jnp.uint32), jnp.array([[3]])
    whole = gumbel(seed, index, jnp.arange(50_000))[0, 0]
    assert stats.kstest(whole, "gumbel_r").pvalue > 1e-3
    shortlist = jnp.array([40_000, 5, 77])
    np.testing.assert_allclose(gumbel(seed, index, shortlist)[0, 0], whole[shortlist], rtol=1e-5)


def test_a_greedy_row_stays_greedy_beside_a_sampled_one():
    logits, index = (
        jnp.tile(jnp.array([0.0, 0.1, 0.1]), (2, 50, 1)),
        jnp.tile(jnp.arange(50), (2, 1)),
    )
    settings = jax.device_put(Settings.create(2, temperature=[0, 1]))
    tokens = sample(logits, jnp.array([7, 8, 9]), index, settings)
    assert set(tokens[0].tolist()) == {8} and set(tokens[1].tolist()) == {7, 8, 9}


@pytest.mark.parametrize("vocab", [5, 256, 1000])
def test_argmax_takes_the_first_of_the_best(vocab):
    scores = -1.0 - np.random.default_rng(0).integers(vocab // 2, size=(30, 3, vocab))
    np.testing.assert_array_equal(argmax(jnp.asarray(scores)), scores.argmax(-1))
