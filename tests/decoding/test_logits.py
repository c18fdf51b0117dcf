"""Log-probabilities and logit mixing, against passes with no cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from tests.support import causal_logits, story_prompts
from tidar_jax import decode
from tidar_jax.model import layout as layouts

K, WIDTH = 3, 64


@jax.jit
def first_mask_logits(params, tokens):
    start = jnp.zeros(1, jnp.int32)
    layout = layouts.quadratic(start, WIDTH, K)
    hidden = params.forward(jnp.pad(tokens, (0, WIDTH * K))[None], layout).hidden
    return params.draft_logits(params.draft_states(hidden[0, WIDTH::K], tokens))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options", [{"mode": "ar"}, {"draft_len": K}, {"draft_len": K, "verify": "rejection"}]
)
def test_logprobs_do_not_depend_on_the_temperature(joint_model, options):
    prompt = story_prompts(joint_model, 3)[2]
    options |= {"temperature": 1.5, "seed": 0, "max_new_tokens": 40, "logprobs": 3}
    [reply] = decode(joint_model, [prompt], **options)
    logits = causal_logits(joint_model.params, np.resize(prompt + reply.token_ids, WIDTH))
    expected = special.log_softmax(logits, -1)[len(prompt) - 1 :][: len(reply.token_ids)]
    for token, (logprob, top), row in zip(reply.token_ids, reply.logprobs, expected, strict=True):
        assert logprob == pytest.approx(row[token], abs=1e-4)
        assert [other for other, _ in top] == np.argsort(-row)[:3].tolist()
        assert [value for _, value in top] == pytest.approx(np.sort(row)[:-4:-1], abs=1e-4)


@pytest.mark.thorough
def test_mixing_follows_the_weighted_logits_of_both_sides(joint_model):
    changed = 0
    for prompt in story_prompts(joint_model, 8):
        options = {"draft_len": K, "max_new_tokens": 20}
        [mixed] = decode(joint_model, [prompt], ar_mix=0.3, **options)
        text = np.resize(prompt + mixed.token_ids, WIDTH)
        ar, masks = (f(joint_model.params, text) for f in (causal_logits, first_mask_logits))
        best = np.argmax(0.3 * ar + 0.7 * masks, -1)[len(prompt) - 1 :]
        assert best[: len(mixed.token_ids)].tolist() == mixed.token_ids
        changed += mixed.token_ids != decode(joint_model, [prompt], **options)[0].token_ids
    assert changed


def test_a_drafter_has_no_logits_to_mix(drafter_model):
    with pytest.raises(ValueError, match="joint recipe"):
        decode(drafter_model, "One", ar_mix=0.5)
