"""The H100's recurrence in the interpreter, against the reference implementation."""

import jax
import numpy as np
import pytest

from tests.kernels.gpu_interpreter import interpreting, needs_interpreter
from tidar_jax.kernels.gpu import recurrence_check
from tidar_jax.kernels.gpu.recurrence_check import NO_SLOT, padded_walk, random_inputs
from tidar_jax.kernels.recurrence import Recurrence, update_matrices

pytestmark = needs_interpreter

DELTA = Recurrence("delta", 0, 4, heads=1, key_heads=1, key_dim=16, value_dim=32)
ENTRIES, LAYER = 16, 1


def run(version, walk, updates, matrices):
    return jax.device_get(version(DELTA, *jax.device_put((updates, walk, matrices)), LAYER))


def drafts(*parents):
    return [(int(parent), NO_SLOT, NO_SLOT) for parent in parents]


@pytest.mark.parametrize(
    "recurrence",
    [
        pytest.param(Recurrence("mamba", 0, 4, 2, 1, 16, 64), marks=pytest.mark.thorough),
        pytest.param(Recurrence("delta", 0, 4, 4, 2, 16, 32), marks=pytest.mark.slow),
        pytest.param(Recurrence("delta", 0, 4, 4, 2, 128, 128, True), marks=pytest.mark.slow),
    ],
)
def test_the_check_at_loading_passes(recurrence):
    with interpreting():
        check = recurrence_check.check.__wrapped__(recurrence)
    assert not check.problem and check.difference < 1e-5


@pytest.mark.thorough
def test_a_token_has_the_same_bits_alone_in_a_chain_in_a_tree_and_in_a_commit():
    kernel, (updates, matrices) = recurrence_check.kernel(), random_inputs(DELTA, ENTRIES)
    path = [0, 1, 4, 6]

    def of(tokens):
        return jax.tree.map(lambda x: x[np.resize(tokens, ENTRIES)], updates)

    with interpreting():
        tree = padded_walk([(-1, 2, 2), *drafts(0, 0, 1, 1, 2, 4)], ENTRIES)
        in_tree, after_anchor = run(kernel, tree, updates, matrices)
        commit = padded_walk([(-1, 2, NO_SLOT), *drafts(0), (1, NO_SLOT, 2)], ENTRIES)
        _, committed = run(kernel, commit, of(path[1:]), after_anchor)
        chain = padded_walk([(-1, 2, NO_SLOT), *drafts(0, 1), (2, NO_SLOT, 2)], ENTRIES)
        in_chain, prefilled = run(kernel, chain, of(path), matrices)
        alone = []
        for token in path:
            output, matrices = run(kernel, padded_walk([(-1, 2, 2)], ENTRIES), of(token), matrices)
            alone.append(output[0])
    np.testing.assert_array_equal([in_tree[path], in_chain[:4]], [alone] * 2)
    np.testing.assert_array_equal([committed, prefilled], [matrices] * 2)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_random_trees_touch_only_their_own_slots_and_tokens(seed, monkeypatch):
    """Two programs take three runs. All that the walk does not name is NaN."""
    monkeypatch.setattr("tidar_jax.kernels.gpu.recurrence.ENOUGH_PROGRAMS", 2)
    rng, tokens = np.random.default_rng(seed), []
    for source, target in ((0, 0), (NO_SLOT, 1), (2, 3)):
        root, size = len(tokens), rng.integers(1, 14)
        tokens += [(-1, source, target), *drafts(*root + rng.integers(np.arange(1, size)))]
    walk, (updates, matrices) = padded_walk(tokens, 40), random_inputs(DELTA, 40)
    updates.values[~walk.used] = matrices[0] = matrices[:, [1, 3, 4, 5]] = np.nan
    with interpreting():
        found = run(recurrence_check.kernel(), walk, updates, matrices)
    for ours, expected in zip(found, run(update_matrices, walk, updates, matrices), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.slow
def test_a_list_without_tokens_changes_nothing():
    updates, matrices = random_inputs(DELTA, ENTRIES)
    with interpreting():
        outputs, after = run(recurrence_check.kernel(), padded_walk([], ENTRIES), updates, matrices)
    assert not outputs.any() and (after == matrices).all()
