import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from tidar_jax.training.config import MASK_TERMS, Loss
from tidar_jax.training.losses import mask_losses, total

rng = np.random.default_rng(0)
P = 2 * rng.normal(size=(2, 5, 3, 11)).astype(np.float32)
Q = P + rng.normal(size=P.shape).astype(np.float32)
TARGET = rng.integers(0, 11, P.shape[:3]).astype(np.int32)
COUNTS = np.arange(3) < rng.integers(0, 5, (2, 5, 1))
ARRAYS = [jnp.asarray(x) for x in (P, Q, TARGET, COUNTS)]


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
}


def slow_mean(one_mask, until_first_miss=False):
    values, weights = [], []
    for block in np.ndindex(P.shape[:2]):
        for slot in np.flatnonzero(COUNTS[block]):
            p, q = P[block][slot], Q[block][slot]
            values.append(one_mask(p, q, TARGET[block][slot]))
            weights.append(0.5**slot)
            if until_first_miss and p.argmax() != q.argmax():
                break
    return np.average(values, weights=weights)


@pytest.mark.parametrize("term", MASK_TERMS)
def test_each_term_equals_a_loop_in_numpy(term):
    loss = Loss(**{term: 2}, distill_temperature=3, top_k_tokens=4, slot_decay=0.5)
    metrics = mask_losses(*ARRAYS, loss)
    assert set(metrics) == {term, "agreement"}
    expected = slow_mean(ONE_MASK[term], until_first_miss=term == "greedy_prefix")
    assert total(metrics, loss) == pytest.approx(2 * expected, rel=1e-4)


def test_greedy_with_a_temperature_learns_the_sharpened_teacher():
    metrics = mask_losses(*ARRAYS, Loss(greedy=1, greedy_temperature=0.5, slot_decay=0.5))
    expected = slow_mean(lambda p, q, _: -softmax(2 * p) @ log_softmax(q))
    assert metrics["greedy"] == pytest.approx(expected, rel=1e-4)


def test_the_teacher_gets_no_gradient_and_an_empty_batch_gives_no_nan():
    loss = Loss(**dict.fromkeys(MASK_TERMS, 1))
    gradients = jax.jit(jax.value_and_grad(lambda *x: total(mask_losses(*x, loss), loss), (0, 1)))
    _, (for_p, for_q) = gradients(*ARRAYS)
    assert not for_p.any() and for_q.any()
    value, (_, for_q) = gradients(*ARRAYS[:3], jnp.zeros_like(COUNTS))
    assert value == 0 and not for_q.any()
