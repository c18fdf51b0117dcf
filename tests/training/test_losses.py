import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from tidar_jax.training.config.stages import MASK_TERMS, Loss
from tidar_jax.training.objectives.losses import mask_losses

rng = np.random.default_rng(0)
P = 2 * rng.normal(size=(2, 5, 3, 11)).astype(np.float32)
Q = P + rng.normal(size=P.shape).astype(np.float32)
TARGET = rng.integers(0, 11, P.shape[:3]).astype(np.int32)
COUNTS = np.arange(3) < rng.integers(0, 5, (2, 5, 1))
WEIGHT = COUNTS * rng.random(COUNTS.shape, np.float32)
ARRAYS = [jnp.asarray(x) for x in (P, Q, TARGET, WEIGHT, WEIGHT)]


def kl(p, q):
    return np.sum(softmax(p) * np.log(softmax(p) / softmax(q)))


ONE_MASK = {
    "diffusion": lambda p, q, target: -log_softmax(q)[target],
    "kl_forward": lambda p, q, _: kl(p, q),
    "kl_reverse": lambda p, q, _: kl(q, p),
    "greedy": lambda p, q, _: -log_softmax(q)[p.argmax()],
    "greedy_prefix": lambda p, q, _: -log_softmax(q)[p.argmax()],
    "distill": lambda p, q, _: 9 * kl(p / 3, q / 3),
    "top_k": lambda p, q, _: -np.log(softmax(q)[np.argsort(p)[-4:]].sum()),
    "l1_distance": lambda p, q, _: np.abs(softmax(p) - softmax(q)).sum(),
}


def slow_sum(one_mask, until_first_miss=False):
    total = 0
    for block in np.ndindex(P.shape[:2]):
        for slot in np.flatnonzero(COUNTS[block]):
            p, q = P[block][slot], Q[block][slot]
            total += WEIGHT[block][slot] * one_mask(p, q, TARGET[block][slot])
            if until_first_miss and p.argmax() != q.argmax():
                break
    return total


@pytest.mark.parametrize("term", MASK_TERMS)
def test_each_term_equals_a_loop_in_numpy(term):
    loss = Loss(**{term: 2}, distill_temperature=3, top_k_tokens=4)
    metrics = jax.jit(lambda: mask_losses(*ARRAYS, loss))()
    assert set(metrics) == {term, "agreement"}
    expected = slow_sum(ONE_MASK[term], until_first_miss=term == "greedy_prefix")
    assert metrics[term] == pytest.approx(expected, rel=1e-4)
    agreement = ((P.argmax(-1) == Q.argmax(-1)) * WEIGHT).sum((0, 1))
    np.testing.assert_allclose(metrics["agreement"], agreement, rtol=1e-5)


def test_greedy_with_a_temperature_learns_the_sharpened_teacher():
    metrics = jax.jit(lambda: mask_losses(*ARRAYS, Loss(greedy=1, greedy_temperature=0.5)))()
    expected = slow_sum(lambda p, q, _: -softmax(2 * p) @ log_softmax(q))
    assert metrics["greedy"] == pytest.approx(expected, rel=1e-4)


def test_the_teacher_gets_no_gradient():
    def total(p, q):
        metrics = mask_losses(p, q, *ARRAYS[2:], Loss(**dict.fromkeys(MASK_TERMS, 1)))
        return sum(metrics[term] for term in MASK_TERMS)

    for_p, for_q = jax.jit(jax.grad(total, (0, 1)))(*ARRAYS[:2])
    assert not for_p.any() and for_q.any()
