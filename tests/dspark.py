"""A tiny DSpark drafter, and its reference's passes; see tests/references/record_dspark.py."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file
from scipy.special import softmax

import tidar_jax
from tests.families import FOLDER
from tests.support import REFERENCES, advance, prefilled
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.decoding.settings import Plan
from tidar_jax.engine.loading.model import place

DSPARK, TARGET = REFERENCES / "dspark", FOLDER / "smollm3"
RECORDED = load_file(REFERENCES / "dspark.safetensors")
TEXT, PROMPT_LEN, SHORTLIST = RECORDED["text"], 21, 40


def stored(shortlist_size=0, lookup_match=0):
    model = read_model(TARGET, DSPARK)
    changes = {"shortlist_size": shortlist_size, "lookup_match": lookup_match}
    config = dataclasses.replace(model.drafter.config, **changes)
    shortlist = np.arange(shortlist_size, dtype=np.int32) if shortlist_size else None
    return dataclasses.replace(
        model, drafter=StoredDrafter(config, model.drafter.weights, shortlist)
    )


def placed(model):
    return place(model, jnp.float32)


def steps(params, plan, count=12):
    """Yields the state after each step, and the index of its anchor in the reply."""
    state = prefilled(params, [TEXT[:PROMPT_LEN]], tidar_jax.Settings.create(1), plan, 40)
    for _ in range(count):
        state, _ = advance(params, state, plan)
        yield state, int(state.rows.reply_len[0]) - 1
    length = int(state.rows.length[0])
    assert state.text[0, :length].tolist() == TEXT[:length].tolist()


def assert_drafts_chains(params, logits, confidence):
    for state, anchor in steps(params, Plan(4, "linear")):
        ours = params.draft_logits(state.draft_states[0, :3])
        np.testing.assert_allclose(ours, logits[anchor][:, params.draft_vocabulary], atol=2e-4)
        assert state.draft.tokens[0].tolist() == logits[anchor].argmax(-1).tolist()
        expected = np.cumprod(confidence[anchor])
        np.testing.assert_allclose(state.draft.probability[0], expected, atol=1e-4)


def assert_rejection_keeps_the_distribution(model, most_steps):
    prompt, count = TEXT[:PROMPT_LEN].tolist(), 3000
    options = {"temperature": 1.0, "max_new_tokens": 3, "seed": 0, "verify": "rejection"}
    replies = tidar_jax.decode(model, [prompt] * count, layout="linear", draft_len=3, **options)

    def after(tokens):
        return softmax(tidar_jax.forward(model, tokens).logits[-1])

    expected = sum(p * after([*prompt, token]) for token, p in enumerate(after(prompt)))
    second = [reply.token_ids[1] for reply in replies if len(reply.token_ids) > 1]
    errors = np.bincount(second, minlength=64) / len(second) - expected
    assert (errors**2 * len(second) / expected).sum() < 110  # chi-squared, 63 degrees of freedom
    assert sum(reply.steps for reply in replies) < most_steps * count
