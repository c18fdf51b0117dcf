import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import tidar_jax
from tests.support import story_prompts
from tidar_jax import decode
from tidar_jax.decoding.diffusion import entropy_bounded
from tidar_jax.model import layout as layouts

BLOCK, WIDTH = 4, 64


def plain_rule(entropy, masked, bound):
    """As the paper has it: the longest sorted prefix whose sum, less its largest, is in bounds."""
    order, taken = sorted(np.flatnonzero(masked), key=lambda slot: entropy[slot]), []
    for slot in order:
        entropies = entropy[[*taken, slot]]
        if entropies.sum() - entropies.max() > bound:
            break
        taken.append(slot)
    return sorted(taken)


def test_the_rule_equals_a_plain_reference():
    rng = np.random.default_rng(0)
    entropy = (rng.integers(0, 12, (500, 8)) / 8).astype(np.float32)  # with ties, and exact sums
    masked, bound = rng.random((500, 8)) < 0.7, rng.choice([0, 0.25, 1, 3, np.inf], 500)
    chosen = entropy_bounded(*jax.device_put((entropy, masked, bound.astype(np.float32))))
    expected = list(map(plain_rule, entropy, masked, bound))
    assert [np.flatnonzero(row).tolist() for row in np.asarray(chosen)] == expected
    assert set(map(len, expected)) >= set(range(1, 9))


@jax.jit
def block_logits(params, text, length, block):
    """One pass over the whole text and a block, with no cache."""
    text_layout = layouts.causal(jnp.zeros(1, jnp.int32), WIDTH)
    layout = layouts.add_blocks(text_layout, jnp.full((1, 1), length - 1), BLOCK)
    tokens = jnp.hstack([text, jnp.maximum(block, 0)])[None]
    hidden = params.forward(tokens, layout.replace(masked=block[None] < 0)).hidden
    return params.logits(hidden[0, WIDTH:])


def slow_reply(params, prompt, bound, max_passes, blocks):
    text, passes = list(prompt), 0
    for _ in range(blocks):
        block, first = np.full(BLOCK, -1), passes
        while (block < 0).any():
            logits = np.asarray(block_logits(params, np.resize(text, WIDTH), len(text), block))
            entropy, passes = stats.entropy(special.softmax(logits, -1), axis=-1), passes + 1
            slots = plain_rule(entropy, block < 0, bound if passes - first < max_passes else np.inf)
            block[slots] = logits.argmax(-1)[slots]
        text += block.tolist()
    return text[len(prompt) :], passes


@pytest.mark.parametrize(
    ("bound", "max_passes", "passes"),
    [(0, 9, [16]), (7, 9, range(5, 16)), (0, 2, [8]), (1e9, 9, [4])],
)
@pytest.mark.thorough
def test_a_reply_equals_slow_passes_with_no_cache(smoke_run, bound, max_passes, passes):
    model = tidar_jax.load(smoke_run, dtype="float32").with_config(end_tokens=())
    options = {"entropy_bound": bound, "max_passes": max_passes, "block_len": BLOCK}
    for prompt in story_prompts(model, 4):
        [completion] = decode(model, [prompt], mode="diffusion", max_new_tokens=16, **options)
        expected = slow_reply(model.params, prompt, bound, max_passes, blocks=4)
        assert (completion.token_ids, completion.steps) == expected
        assert completion.steps in passes


def test_a_model_that_never_saw_partly_masked_blocks_is_told_the_option(drafter_model):
    with pytest.raises(ValueError, match=r"stages\.NAME\.reveal"):
        decode(drafter_model, "One", mode="diffusion")
