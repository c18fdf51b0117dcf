"""The cache on the device: grouping, committing a path, and the memory that windows save."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import TINY, causal_logits, random_params
from tidar_jax.decoding.prefill import chunk_len, prefill
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.model import layout as layouts
from tidar_jax.model import stacking
from tidar_jax.model.cache import NO_PAGE, Cache
from tidar_jax.model.cache.groups import FullAttention, SlidingWindow, group_layers
from tidar_jax.model.cache.pages import PageStore
from tidar_jax.model.layer import Attention, LayerSpec

KINDS = {"F": FullAttention(), "W": SlidingWindow(512)}


@pytest.mark.parametrize(
    ("layers", "depth", "groups"),
    [
        ("F" * 30, 30, "F"),
        ("WWWWWF" * 4 + "WW", 4, "WWWWWWF"),
        ("FW" * 12 + "F", 13, "FW"),
        ("WWF", 1, "WWF"),
    ],
)
def test_layers_form_few_groups_and_each_has_a_separate_place(layers, depth, groups):
    grouping = group_layers(tuple(KINDS[letter] for letter in layers))
    assert (grouping.depth, grouping.groups) == (depth, tuple(KINDS[letter] for letter in groups))
    assert len(set(grouping.places)) == len(layers)
    assert "".join(groups[group] for group, index in grouping.places if index < depth) == layers


def test_an_accepted_path_moves_across_pages_in_every_group_and_leaves_the_rest_alone():
    store = PageStore((jnp.arange(96.0).reshape(1, 6, 16, 1),), ((0, 0), (1, 0)))
    tables = jnp.array([[[2, 0], [3, 5]], [[1, NO_PAGE], [4, NO_PAGE]]])
    cache = Cache({"any": store}, tables, jnp.array([14, 15]))
    pool = cache.commit_path(jnp.array([[0, 2, 4, 5], [0, 2, 0, 0]]), jnp.array([3, 2]), 4)
    expected = np.arange(96)
    expected[[47, 0, 63, 80]] = [0, 2, 80, 82]  # the second row's move has no page to go to
    np.testing.assert_array_equal(pool["any"].arrays[0].ravel(), expected)


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.thorough
def test_windows_that_reuse_a_ring_of_pages_give_the_logits_of_an_uncached_pass(scanned):
    specs = tuple(LayerSpec(Attention(window)) for window in (40, 40, None, 40, 40, None))
    config = dataclasses.replace(TINY, layers=6, layer_specs=specs, context_len=512)
    params = random_params(PROMPT_LOOKUP_ONLY, config)
    text = jnp.asarray(np.random.default_rng(0).integers(50, size=(2, 400)))
    starts = np.array([396, 210])
    expected = [causal_logits(params, text[row])[at : at + 4] for row, at in enumerate(starts)]
    if scanned:
        stacked = stacking.stack(params.weights, [range(6)], lambda *layers: jnp.stack(layers))
        params = params.replace(weights=stacked)

    @jax.jit
    def logits(params, cache):
        cache = prefill(params, cache, text, jnp.asarray(starts))
        layout = layouts.causal(cache.length, 4)
        tokens = jnp.take_along_axis(text, layout.position, axis=1)
        return params.logits(params.forward(tokens, layout, cache).hidden)

    cache = params.empty_cache(2, 400, chunk_len(params))
    keys, _ = cache.pool["attention"].arrays
    assert keys.shape[:2] == (2, 2 * (25 + 12 + 12))
    spoiled = jax.tree.map(lambda array: array * jnp.nan, cache.pool)
    np.testing.assert_allclose(logits(params, cache.replace(pool=spoiled)), expected, atol=1e-4)
