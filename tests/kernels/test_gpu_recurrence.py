"""The H100's convolution and recurrence in the interpreter, against their reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.gpu_interpreter import interpreting, needs_interpreter
from tidar_jax.kernels.gpu import recurrence_check
from tidar_jax.kernels.gpu.recurrence_check import NO_SLOT, padded_walk, random_case
from tidar_jax.kernels.recurrence import Recurrence, advance

pytestmark = needs_interpreter

DELTA = Recurrence("delta", 384, 4, heads=4, key_heads=4, key_dim=32, value_dim=32)
ENTRIES, LAYER = 8, 1


@functools.partial(jax.jit, static_argnames="on_kernels")
def run(weights, inputs, walk, states, on_kernels=True):
    kernels = recurrence_check.kernels() if on_kernels else None
    return advance(DELTA, weights, inputs, walk, states, LAYER, kernels)


def drafts(*parents):
    return [(int(parent), NO_SLOT, NO_SLOT) for parent in parents]


@pytest.mark.parametrize(
    "recurrence",
    [
        pytest.param(Recurrence("mamba", 384, 4, 2, 1, 128, 64), marks=pytest.mark.thorough),
        pytest.param(Recurrence("delta", 384, 4, 4, 2, 64, 32), marks=pytest.mark.slow),
        pytest.param(Recurrence("delta", 384, 4, 4, 2, 64, 32, True), marks=pytest.mark.slow),
        pytest.param(Recurrence("convolution", 384, 3), marks=pytest.mark.slow),
    ],
)
def test_the_check_at_loading_passes(recurrence):
    with interpreting():
        check = recurrence_check.check.__wrapped__(recurrence, jnp.bfloat16)
    assert not check.problem and check.difference < 1e-5


@pytest.mark.thorough
def test_a_token_has_the_same_bits_alone_in_a_chain_in_a_tree_and_in_a_commit():
    (weights, inputs, start), path = random_case(DELTA, ENTRIES), [0, 1, 4, 6]

    def step(tokens, walk, states):
        listed = inputs[np.resize(tokens, ENTRIES)]
        return jax.device_get(run(weights, listed, padded_walk(walk, ENTRIES), states))

    with interpreting():
        in_tree, after_anchor = step(range(7), [(-1, 2, 2), *drafts(0, 0, 1, 1, 2, 4)], start)
        _, committed = step(path[1:], [(-1, 2, NO_SLOT), *drafts(0), (1, 2, 2)], after_anchor)
        in_chain, prefilled = step(path, [(-1, 2, NO_SLOT), *drafts(0, 1), (2, 2, 2)], start)
        alone, states = [], start
        for token in path:
            outputs, states = step(token, [(-1, 2, 2)], states)
            alone.append(outputs[0])
    np.testing.assert_array_equal([in_tree[path], in_chain[:4]], [alone] * 2)
    np.testing.assert_equal([committed, prefilled], [states] * 2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_random_trees_touch_only_their_own_slots_and_tokens(seed, monkeypatch):
    """Two programs for each head take three runs. All that the walk does not name is NaN."""
    monkeypatch.setattr("tidar_jax.kernels.gpu.recurrence.ENOUGH_PROGRAMS", 8)
    rng, tokens = np.random.default_rng(seed), []
    for source, target in ((0, 0), (NO_SLOT, 1), (2, 3)):
        root, size = len(tokens), rng.integers(1, 14)
        tokens += [(-1, source, target), *drafts(*root + rng.integers(np.arange(1, size)))]
    walk, (weights, inputs, states) = padded_walk(tokens, 40), random_case(DELTA, 40)
    inputs[~walk.used] = np.nan
    for slots in states:
        slots[0] = slots[:, [1, 3, 4, 5]] = np.nan
    with interpreting():
        found = jax.device_get(run(weights, inputs, walk, states))
    expected = run(weights, inputs, walk, states, on_kernels=False)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@pytest.mark.slow
def test_a_list_without_tokens_changes_nothing():
    weights, inputs, states = random_case(DELTA, ENTRIES)
    with interpreting():
        found = jax.device_get(run(weights, inputs, padded_walk([], ENTRIES), states))
    np.testing.assert_equal(found, (np.zeros((ENTRIES, 128)), states))
