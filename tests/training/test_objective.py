"""A mistake here leaves the output exact and only ruins acceptance, so no other test sees it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import TINY, causal_logits, random_params
from tidar_jax import Settings
from tidar_jax.decoding import step
from tidar_jax.decoding.prefill import prefill
from tidar_jax.model.config import DrafterConfig
from tidar_jax.training import objective
from tidar_jax.training.answers import Answer
from tidar_jax.training.config import Loss, Stage
from tidar_jax.training.states import StateRows

K, PROMPT_LEN, KEY = 4, 7, jax.random.key(0)
TEXT = np.random.default_rng(1).integers(0, TINY.vocab_size, 20).astype(np.int32)
JOINT = DrafterConfig(K, shift=0)
LATE = DrafterConfig(
    K, 1, mask_embeddings=3, entry_layer=1, adapter_rank=4, head_width=16, shortlist_size=30
)
EVERYWHERE = Stage(steps=1, blocks=100, loss=Loss(diffusion=1))


def training_view(monkeypatch, metrics, params, batch):
    """What the loss is given, by origin: teacher logits, mask logits, targets, and what counts."""
    monkeypatch.setattr(
        objective,
        "mask_losses",
        lambda p, q, target, counts, _: {"p": p, "q": q, "target": target, "counts": counts},
    )
    batch = {name: jnp.asarray(value)[None] for name, value in batch.items()}
    given = jax.jit(functools.partial(metrics, stage=EVERYWHERE, key=KEY))(params, batch)
    order = np.argsort(objective.place_blocks(params, batch, EVERYWHERE, KEY)[0][0])
    return {name: np.asarray(value[0])[order] for name, value in given.items()}


def decoding_view(monkeypatch, params):
    """The drafts' logits, by origin: after the prefill, and after a step with each outcome."""
    seen = []

    def follow_the_text(logits, token_ids, output_index, settings):
        seen.append(logits[0])
        return jnp.asarray(TEXT)[PROMPT_LEN + output_index]

    def with_draft_logits(function):
        def run(*arguments):
            seen.clear()
            return function(*arguments), jnp.concatenate(seen[1:])

        return jax.jit(run)

    monkeypatch.setattr(step, "sample", follow_the_text)
    tokens, lengths = np.pad(TEXT[None, :PROMPT_LEN], ((0, 0), (0, 80))), np.array([PROMPT_LEN])
    start = with_draft_logits(functools.partial(prefill.__wrapped__, draft_len=K))
    state, logits = start(params, tokens, lengths, Settings.create(1))
    by_origin, take_step = {PROMPT_LEN - 1: logits}, with_draft_logits(step.step)
    for accepted in range(K):
        drafts = (state.drafts + (jnp.arange(K - 1) == accepted)) % TINY.vocab_size
        after, by_origin[PROMPT_LEN + accepted] = take_step(params, state.replace(drafts=drafts))
        assert after.reply_len[0] == 2 + accepted
    return by_origin


def packed_after_another_document(offset):
    tokens = np.concatenate([TEXT[::-1][:offset], TEXT])
    document = np.repeat([1, 2], [offset, len(TEXT)])
    return {"tokens": tokens, "document": document, "scored": document > 0}


@pytest.mark.parametrize("drafting", [JOINT, LATE], ids=["joint", "drafter"])
def test_decoding_masks_equal_training_masks(monkeypatch, drafting):
    params, offset = random_params(drafting), 5
    batch = packed_after_another_document(offset)
    trained = training_view(monkeypatch, objective.joint_metrics, params, batch)
    teacher = causal_logits(params, TEXT)
    for origin, logits in decoding_view(monkeypatch, params).items():
        drafts = {name: value[offset + origin, -(K - 1) :] for name, value in trained.items()}
        np.testing.assert_allclose(drafts["q"], logits, atol=1e-4)
        # The anchor is at origin + 1, and the drafts follow it.
        np.testing.assert_array_equal(drafts["target"], TEXT[origin + 2 : origin + K + 1])
        np.testing.assert_allclose(drafts["p"], teacher[origin + 1 : origin + K], atol=1e-4)


def test_decoding_masks_equal_masks_trained_on_stored_states(monkeypatch, tmp_path):
    params = random_params(LATE)
    rows = StateRows(params, [Answer(TEXT, PROMPT_LEN)], 24, tmp_path / "states.npy", 10**6)
    trained = training_view(monkeypatch, objective.drafter_metrics, params, rows[0])
    shortlist = np.asarray(params.draft_vocabulary).tolist()
    teacher = np.asarray(causal_logits(params, TEXT))[:, shortlist]
    for origin, logits in decoding_view(monkeypatch, params).items():
        # The states are stored in bfloat16. The logits of a wrong position differ by about 1.
        np.testing.assert_allclose(trained["q"][origin], logits, atol=0.04)
        np.testing.assert_allclose(
            trained["p"][origin], teacher[origin + 1 : origin + K], atol=0.04
        )
        targets = TEXT[origin + 2 : origin + K + 1]
        columns = [shortlist.index(token) if token in shortlist else -1 for token in targets]
        assert trained["target"][origin].tolist() == columns
        assert trained["counts"][origin].all()
    assert not trained["counts"][: PROMPT_LEN - 1, 0].any()


def test_targets_past_a_documents_end_or_unscored_do_not_count():
    batch = {
        "tokens": jnp.zeros((1, 12), jnp.int32),
        "document": jnp.array([[1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2]]),
        "scored": jnp.array([[1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1]], bool),
    }
    grid = Stage(steps=1, loss=Loss(diffusion=1))
    origins, _, counts = objective.place_blocks(random_params(JOINT), batch, grid, KEY)
    assert origins.tolist() == [[0, 4, 8]]
    assert counts[0].astype(int).tolist() == [[1, 1, 0, 0], [1, 0, 1, 1], [1, 1, 1, 0]]


def test_the_ar_loss_of_packed_documents_is_that_of_each_alone():
    params, row = random_params(JOINT), packed_after_another_document(5)
    stage = Stage(steps=1, loss=Loss(ar=1, diffusion=1))
    batch = {name: jnp.asarray(value)[None] for name, value in row.items()}
    metrics = jax.jit(functools.partial(objective.joint_metrics, stage=stage, key=KEY))(
        params, batch
    )
    each = [
        -jax.nn.log_softmax(causal_logits(params, text))[np.arange(len(text) - 1), text[1:]]
        for text in np.split(row["tokens"], [5])
    ]
    assert metrics["ar"] == pytest.approx(np.concatenate(each).mean(), abs=1e-5)
