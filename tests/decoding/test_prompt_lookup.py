import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import random_params, recent_text, sources_with
from tidar_jax.decoding import chain
from tidar_jax.decoding.sources.prompt_lookup import (
    LONGEST_MATCH,
    continuation,
    extended,
    lookup_chain,
    matches,
    tip_chains,
)
from tidar_jax.decoding.state import NO_TOKEN
from tidar_jax.drafters.adapters import Adapters


def slow_continuation(text):
    for size in range(LONGEST_MATCH, 0, -1):
        for at in range(len(text) - 1, size - 1, -1):
            if text[at - size : at] == text[-size:]:
                return text[at], size
    return None, 0


def test_the_longest_then_latest_match_equals_a_search():
    rng = np.random.default_rng(0)
    texts = rng.choice(3, (300, 60), p=[0.8, 0.1, 0.1]).astype(np.int32)
    lengths = rng.integers(1, 60, 300, np.int32)
    tokens, counts, _ = jax.device_get(jax.jit(continuation)(texts, lengths))
    assert set(counts) == set(range(LONGEST_MATCH + 1))
    for text, length, token, count in zip(texts.tolist(), lengths, tokens, counts, strict=True):
        assert (token if count else None, count) == slow_continuation(text[:length])


def test_extending_matches_equals_matching_the_longer_text():
    texts, lengths = jnp.array(np.random.default_rng(0).integers(0, 2, (50, 60))), jnp.full(50, 40)
    longer = extended(texts, matches(texts, lengths)[:, None], texts[:, 40, None])
    np.testing.assert_array_equal(longer[:, 0], matches(texts, lengths + 1))


def test_lookup_alone_repeats_what_followed_the_best_match():
    texts = jnp.array([[5, 1, 2, 7, 8, 9, 2, 1, 2], [9, 9, 4, 3, 4, 3, 4, 0, 0], list(range(9))])
    tokens, probability = lookup_chain(texts, jnp.array([9, 7, 9]), 4)
    assert tokens[:2].tolist() == [[7, 8, 9, 2], [3, 4, 3, 4]]
    assert probability.all(1).tolist() == [True, True, False] and not probability[2].any()


def test_a_chain_stops_at_the_end_of_its_passage_and_no_match_is_at_that_end():
    gap = NO_TOKEN
    texts = jnp.array([[1, 2, 7, 8, gap, 9, gap, 1, 2], [5, 1, 2, gap, 2, 6, 5, 1, 2]])

    @jax.jit
    def chains(texts, lengths):
        shorter = matches(texts, lengths - 1)[:, None]
        tips = extended(texts, shorter, texts[:, -1:])
        by_tip = tuple(x[:, 0] for x in tip_chains(texts, lengths, tips, 4))
        return lookup_chain(texts, lengths, 4), by_tip

    for tokens, probability in jax.device_get(chains(texts, jnp.array([9, 9]))):
        offered = [
            row[likely > 0].tolist() for row, likely in zip(tokens, probability, strict=True)
        ]
        assert offered == [[7, 8], [6, 5, 1, 2]] and tokens.min() >= 0


def test_a_long_enough_match_replaces_the_masks_drafts():
    drafter = Adapters(draft_len=5)
    masks_only = random_params(drafter)
    with_lookup = random_params(dataclasses.replace(drafter, lookup_match=3))
    texts = [[1, 2, 3, 1, 2, 3], [9, 2, 3, 1, 2, 3]]
    block = np.ones((2, 4, 32), np.float32)

    @jax.jit
    def drafts(params, rows, recent, block):
        return chain.draw(sources_with(params, rows, recent, block), recent, 4)[0].tokens

    by_masks, by_lookup = (
        drafts(one, *recent_text(texts), block) for one in (masks_only, with_lookup)
    )
    assert by_lookup.tolist() == [[1, 2, 3, 1], by_masks[1].tolist()]
