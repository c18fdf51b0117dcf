"""However a step is cut up to save memory, it is the same step."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import TINY, random_params
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.schema import OptimizerSection
from tidar_jax.training.config.stages import MASK_TERMS, Loss, Stage
from tidar_jax.training.flops import needed_flops
from tidar_jax.training.objectives.targets import choose_targets
from tidar_jax.training.optimizer import TrainState, direction, learning_rate, update
from tidar_jax.training.step import train_step

PARAMS = random_params(JointMasks(3, head_width=16))
EVERY_TERM = Loss(ar=0.7, **dict.fromkeys(MASK_TERMS, 0.3), slot_decay=0.8)
ADAM = direction(OptimizerSection())
ROWS, SEQ_LEN = 4, 21


def make_batch(scored_from=(0, 15, 99, 3)):
    """Rows with unequal numbers of scored tokens, and one with none."""
    index = np.broadcast_to(np.arange(SEQ_LEN), (ROWS, SEQ_LEN))
    batch = {
        "tokens": np.random.default_rng(0).integers(TINY.vocab_size, size=index.shape),
        "document": 1 + (index > 8),
        "scored": index >= np.array(scored_from)[:, None],
        "stop": np.zeros(ROWS, bool),
    }
    return jax.tree.map(jnp.asarray, batch)


@functools.cache
def stepper(loss_chunk=10**6, microbatches=1, remat=False):
    config = read_config("smoke", {"loss_chunk": loss_chunk})
    stage = Stage(
        steps=1, loss=EVERY_TERM, blocks=7, reveal=0.5, microbatches=microbatches, clip_norm=1e9
    )
    step = functools.partial(train_step, config, stage, PARAMS.module.clone(remat=remat))
    state = TrainState(PARAMS.weights, ADAM.init(PARAMS.weights))
    traced = jax.jit(step).trace(state, {}, make_batch(), 1, 0.01)
    compiled = traced.lower().compile()
    return str(traced.jaxpr), lambda batch, weights=state.weights: compiled(
        state._replace(weights=weights), {}, batch, 1, 0.01
    )


@pytest.mark.thorough
def test_chunks_microbatches_and_remat_give_the_plain_gradients():
    plain_program, plain = stepper()
    program, frugal = stepper(loss_chunk=12, microbatches=2, remat=True)
    (expected, expected_metrics), (state, metrics) = plain(make_batch()), frugal(make_batch())
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6)
    jax.tree.map(close, metrics, expected_metrics)
    jax.tree.map(close, state.optimizer.mu, expected.optimizer.mu)  # a tenth of the gradient
    assert all(np.any(gradient) for gradient in jax.tree.leaves(state.optimizer.mu))

    def most_logits(program):
        shapes = re.findall(rf"f32\[([\d,]+,[\d,]+),{TINY.vocab_size}\]", program)
        return max(math.prod(map(int, shape.split(","))) for shape in shapes)

    assert most_logits(program) <= 12 and most_logits(plain_program) == ROWS * SEQ_LEN
    assert re.search("remat|checkpoint", program)


def test_a_batch_with_nothing_scored_has_a_loss_of_zero():
    state, metrics = stepper()[1](make_batch(scored_from=[99] * ROWS))
    assert metrics["loss"] == 0 and metrics["finite"]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_a_step_that_is_not_finite_changes_nothing():
    weights = PARAMS.weights | {
        "drafter": jax.tree.map(lambda w: w * np.inf, PARAMS.weights["drafter"])
    }
    state, metrics = stepper()[1](make_batch(), weights)
    assert not metrics["finite"]
    jax.tree.map(np.testing.assert_array_equal, state, TrainState(weights, ADAM.init(weights)))


def sgd(rate, weight_decay, mask):
    decay = optax.add_decayed_weights(weight_decay, mask)
    return optax.chain(optax.trace(0.9), decay, optax.scale_by_learning_rate(rate))


@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ({}, functools.partial(optax.adamw, b2=0.95)),
        (
            {"name": "nadamw", "beta1": 0.5, "beta2": 0.7, "epsilon": 0.1},
            functools.partial(optax.nadamw, b1=0.5, b2=0.7, eps=0.1),
        ),
        ({"name": "lion"}, optax.lion),
        ({"name": "sgd"}, sgd),
    ],
)
def test_each_optimizer_equals_optaxs_with_its_cosine_schedule(keys, reference):
    section = OptimizerSection(**keys)
    stage = Stage(steps=6, warmup_steps=2, learning_rate=0.1, weight_decay=0.5, loss=Loss(ar=1))
    theirs = optax.chain(
        optax.clip_by_global_norm(1),
        reference(
            optax.warmup_cosine_decay_schedule(0.1 / 3, 0.1, 2, 6, 0.01),
            weight_decay=0.5,
            mask={"up": True, "embedding": False, "norm": False},
        ),
    )

    @jax.jit
    def both(weights):
        state, moments = TrainState(weights, direction(section).init(weights)), theirs.init(weights)
        for index in range(6):
            gradients = jax.tree.map(lambda w, i=index: jnp.sin(w + i) * i / 4, weights)
            rate = jnp.array(learning_rate(stage, index))
            state = update(state, gradients, optax.tree.norm(gradients), rate, stage, section)
            changes, moments = theirs.update(gradients, moments, weights)
            weights = optax.apply_updates(weights, changes)
        return state.weights, weights

    start = {"up": jnp.ones((2, 2)), "embedding": jnp.ones((2, 2)), "norm": jnp.ones(2)}
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), *both(start))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("linear", [1, 0.75, 0.5, 0.25]), ("constant", [1] * 4), ("wsd", [1, 1, 1, 0.5])],
)
def test_other_schedules(schedule, rates):
    stage = Stage(
        steps=4, learning_rate=1, final_rate_fraction=0, schedule=schedule, loss=Loss(ar=1)
    )
    stage = stage.model_copy(update={"decay_fraction": 0.5})
    assert [learning_rate(stage, index) for index in range(4)] == rates


def test_flops_count_real_tokens_and_their_unmasked_scores():
    module = PARAMS.module.clone(drafter=JointMasks(2))
    document = jnp.array([[1, 1, 1, 1, 0, 0]])
    batch = {"tokens": document, "document": document, "scored": document > 0}
    stage = Stage(steps=1, loss=Loss(ar=1, diffusion=1))

    @jax.jit
    def count():
        blocks = choose_targets(batch, module.drafter, stage, jax.random.key(0)).blocks
        return needed_flops(module, document, blocks)

    weights = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32) + 50 * 32
    pairs = (1 + 2 + 3 + 4) + 2 * (1 + 2) + 2 * (3 + 2)  # the real tokens, and two blocks of two
    assert count() == 6 * (8 * weights + 2 * pairs * 2 * 32)
