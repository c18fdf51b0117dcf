"""Both verifiers against the exact joint distribution of three tokens."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
from scipy import special, stats

from tests.support import TINY, causal_logits, distribution, random_params
from tidar_jax import Settings, decode_tokens
from tidar_jax.decoding import verification
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY

VOCABULARY, ROWS = 6, 4000
PROMPT, NEGATIVE = [1, 2, 3, 1, 4, 1], [5, 0]
REPLIES = list(itertools.product(range(VOCABULARY), repeat=3))
FILTERS = [(1.0, 0, 1.0), (1.5, 4, 0.9)]
# Its drafts come from a head over a shortlist, or from prompt lookup, which differ in q.
DRAFTER = Adapters(3, entry_layer=1, adapter_rank=2, head_width=8, shortlist_size=5, lookup_match=2)


@pytest.fixture(scope="module")
def params():
    return random_params(DRAFTER, dataclasses.replace(TINY, vocab_size=VOCABULARY))


def exact_distribution(params, filters, scale):
    @functools.cache
    def after(start):
        texts = [context + list(start) for context in (PROMPT, NEGATIVE)]
        with_prompt, without = (
            special.log_softmax(causal_logits(params, np.resize(text, 8))[len(text) - 1])
            for text in texts
        )
        return distribution(without + (scale or 1) * (with_prompt - without), *filters)

    return np.array([np.prod([after(reply[:i])[reply[i]] for i in range(3)]) for reply in REPLIES])


def fit(params, filters, *, rejection, scale=None, rows=ROWS, **plan):
    """The p-value of the decoded replies under the exact distribution."""
    temperature, top_k, top_p = filters
    settings = Settings.create(
        rows, temperature=temperature, top_k=top_k, top_p=top_p, rejection=rejection
    )
    prompts, negative = ((np.tile(t, (rows, 1)), np.full(rows, len(t))) for t in (PROMPT, NEGATIVE))
    guided = {"guidance_scale": scale, "negative_prompt": negative} if scale else {}
    replies, _, steps = decode_tokens(params, *prompts, settings, output_len=3, **guided, **plan)
    assert 0.1 < np.mean(np.asarray(steps) == 1) < 0.9  # some drafts are accepted, and some not

    seen = np.bincount(np.ravel_multi_index(replies.T, [VOCABULARY] * 3), minlength=len(REPLIES))
    expected = rows * exact_distribution(params, filters, scale)
    assert not seen[expected == 0].any()
    cells = np.where(expected < 5, expected.argmax(), np.arange(len(REPLIES)))  # pools rare ones
    seen, expected = (np.bincount(cells, counts)[np.unique(cells)] for counts in (seen, expected))
    assert len(seen) > 10
    return stats.chisquare(seen, expected).pvalue


@pytest.mark.parametrize("rejection", [False, True])
@pytest.mark.parametrize(
    ("filters", "scale"),
    [
        (FILTERS[0], None),
        pytest.param(FILTERS[1], 1.5, marks=pytest.mark.slow),
        pytest.param(FILTERS[0], 1.5, marks=pytest.mark.slow),
        pytest.param(FILTERS[1], None, marks=pytest.mark.slow),
    ],
)
@pytest.mark.thorough
def test_three_tokens_follow_the_exact_joint_distribution(params, filters, rejection, scale):
    assert fit(params, filters, rejection=rejection, scale=scale) > 1e-3


@pytest.mark.slow
def test_that_test_fails_if_the_residual_is_p(params, monkeypatch):
    monkeypatch.setattr(verification, "residual", lambda p, q: p)
    for filters in FILTERS:  # with a new batch size, so that it is traced afresh
        assert fit(params, filters, rejection=True, rows=ROWS + 1) < 1e-6


@pytest.mark.slow
def test_rejection_keeps_the_distribution_where_all_drafts_come_from_prompt_lookup():
    params = random_params(PROMPT_LOOKUP_ONLY, dataclasses.replace(TINY, vocab_size=VOCABULARY))
    assert fit(params, FILTERS[0], rejection=True, draft_len=3) > 1e-3
