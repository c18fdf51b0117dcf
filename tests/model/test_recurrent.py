"""Recurrent layers: a pass over the cache gives each token what a plain pass over its text does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.hybrids import MIXERS, hybrid
from tests.support import TINY, causal_logits
from tidar_jax.model import layout as layouts

PARENTS = [0, 1, 0, 2, 3, 4]
PATH = [0, 1, 2, 4, 6]
TEXT, DRAFTS = np.split(np.random.default_rng(0).integers(TINY.vocab_size, size=28), [21])


@functools.partial(jax.jit, static_argnames="accepted")
def prefill_tree_and_step(params, accepted):
    """The logits of a tree after a prompt, and then those of one more token."""
    cache, drafts = params.empty_cache(1, 48), jnp.array([DRAFTS])
    layout = layouts.causal(cache.length, 24, jnp.array([len(TEXT)]))
    cache = params.forward(jnp.resize(TEXT, (1, 24)), layout, cache).cache.commit(layout)

    tree = params.forward(drafts, layouts.tree(cache.length, jnp.array([PARENTS])), cache)
    count = jnp.array([accepted])
    pool = tree.cache.commit_path(jnp.array([PATH]), count, len(PARENTS))
    cache = cache.replace(pool=pool, length=cache.length + count)
    after = params.forward(drafts[:, PATH[accepted], None], layouts.causal(cache.length, 1), cache)
    return params.logits(tree.hidden[0]), params.logits(after.hidden[0, 0])


def branch_to(index):
    return [*branch_to(PARENTS[index - 1]), index] if index else [0]


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[pytest.mark.thorough] * (kind != "delta")) for kind in MIXERS],
)
def test_a_draft_follows_its_ancestors_and_only_the_accepted_ones_stay(kind, kernels):
    plain, model = hybrid(kind, kernels)
    in_tree, after = prefill_tree_and_step(model.params, 4)
    for index in range(len(DRAFTS)):
        text = np.hstack([TEXT, DRAFTS[branch_to(index)]])
        expected = causal_logits(plain, np.resize(text, 32))[len(text) - 1]
        np.testing.assert_allclose(in_tree[index], expected, atol=1e-4)
    if model.params.module.cpu_kernels:  # the same token, as a draft and as the next anchor
        np.testing.assert_array_equal(after, in_tree[PATH[4]])
    np.testing.assert_allclose(after, in_tree[PATH[4]], atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("kernels", [True, False])
def test_each_packed_document_starts_from_an_empty_state(kernels):
    plain, model = hybrid("delta", kernels)
    tokens, document = jnp.resize(TEXT, (2, 40)), np.repeat([[0, 1], [0, 0]], [7, 33], axis=1)
    hidden = jax.jit(lambda p: p.forward(tokens, layouts.packed(jnp.array(document))).hidden)
    logits = model.params.logits(hidden(model.params))
    np.testing.assert_allclose(logits[0, 7:], causal_logits(plain, tokens[0, 7:]), atol=1e-4)
    np.testing.assert_allclose(logits[1], causal_logits(plain, tokens[1]), atol=1e-4)
