"""A mistake here leaves the output exact and only ruins acceptance, so no other test finds it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from tests.support import TINY, advance, causal_logits, prefilled, random_params, state_rows
from tidar_jax import Settings
from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.sources.block import draft_scores
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.model import layout as layouts
from tidar_jax.training.config.stages import Loss, Stage
from tidar_jax.training.distillation.generation import Example
from tidar_jax.training.objectives import objective
from tidar_jax.training.objectives.targets import choose_targets

K, PROMPT_LEN, KEY = 4, 7, jax.random.key(0)
TEXT = np.random.default_rng(1).integers(0, TINY.vocab_size, 20).astype(np.int32)
JOINT = JointMasks(K)
LATE = Adapters(
    K, mask_embeddings=3, entry_layer=1, adapter_rank=4, head_width=16, shortlist_size=30
)
EVERYWHERE = Stage(steps=1, blocks=100, loss=Loss(diffusion=1))


def columns(params, tokens):
    shortlist = np.asarray(params.draft_vocabulary).tolist()
    return [shortlist.index(token) if token in shortlist else -1 for token in tokens]


def as_batch(row):
    return {name: jnp.asarray(value)[None] for name, value in row.items()}


def training_view(monkeypatch, loss_of, params, row, stage=EVERYWHERE):
    """What the loss is given, by origin: teacher logits, mask logits, targets, and what counts."""

    def spy(p, q, target, weight, *_):
        return {"diffusion": jnp.zeros(()), "p": p, "q": q, "target": target, "counts": weight > 0}

    @jax.jit
    def run(params, batch):
        targets = choose_targets(batch, params.drafter, stage, KEY)
        given = loss_of(params, batch, targets, stage.loss, 10**6)[1] | {"diffusion": None}
        order = jnp.argsort(targets.blocks.origin[0])
        return jax.tree.map(lambda x: x[0, order], given | {"revealed": targets.blocks.revealed})

    monkeypatch.setattr(objective, "mask_losses", spy)
    return {k: np.asarray(v) for k, v in run(params, as_batch(row)).items() if v is not None}


def decoding_view(monkeypatch, params):
    """The drafts' logits, by origin: after the prefill, and after a step with each outcome."""

    def follow_the_text(logits, token_ids, output_index, settings):
        return jnp.asarray(TEXT)[PROMPT_LEN + output_index]

    @jax.jit
    def take_step(state):
        state, _ = advance.__wrapped__(params, state, Plan(K))
        return state, draft_scores(params, state.draft_states[:, : K - 1], state.rows)[0]

    monkeypatch.setattr("tidar_jax.decoding.sampling.sample", follow_the_text)
    monkeypatch.setattr("tidar_jax.decoding.sources.block.sample", follow_the_text)
    state, logits = take_step(
        prefilled(params, [TEXT[:PROMPT_LEN]], Settings.create(1, temperature=1), Plan(K), 80)
    )
    by_origin = {PROMPT_LEN - 1: logits}
    for accepted in range(K):
        drafts = (state.draft.tokens + (jnp.arange(K - 1) == accepted)) % TINY.vocab_size
        spoiled = state.replace(draft=state.draft.replace(tokens=drafts))
        after, by_origin[PROMPT_LEN + accepted] = take_step(spoiled)
        assert after.rows.reply_len[0] == 2 + accepted
    return by_origin


def packed_after_another_document(offset):
    tokens = np.concatenate([TEXT[::-1][:offset], TEXT])
    document = np.repeat([1, 2], [offset, len(TEXT)])
    return {"tokens": tokens, "document": document, "scored": document > 0}


@pytest.mark.parametrize(
    ("drafter", "offset"),
    [(JOINT, 5), (JointMasks(K, entry_layer=1, adapter_rank=4, head_width=16), 5), (LATE, 0)],
    ids=["joint", "joint with late masks", "adapters"],
)
@pytest.mark.thorough
def test_decoding_masks_equal_training_masks(monkeypatch, drafter, offset):
    """Only the joint recipe packs several documents into a row."""
    params = random_params(drafter)
    batch = packed_after_another_document(offset)
    trained = training_view(monkeypatch, objective.batch_loss, params, batch)
    teacher = np.asarray(causal_logits(params, TEXT))[:, params.draft_vocabulary]
    for origin, logits in decoding_view(monkeypatch, params).items():
        drafts = {name: value[offset + origin, -(K - 1) :] for name, value in trained.items()}
        np.testing.assert_allclose(drafts["q"], logits, atol=1e-4)
        # The anchor is at origin + 1, and the drafts follow it.
        assert drafts["target"].tolist() == columns(params, TEXT[origin + 2 : origin + K + 1])
        np.testing.assert_allclose(drafts["p"], teacher[origin + 1 : origin + K], atol=1e-4)


@pytest.mark.thorough
def test_decoding_masks_equal_masks_trained_on_stored_states(monkeypatch, tmp_path):
    params = random_params(LATE)
    rows = state_rows(params, [Example(TEXT, PROMPT_LEN)], 24, tmp_path / "states", 10**6)
    trained = training_view(monkeypatch, objective.batch_loss, params, rows[0])
    teacher = np.asarray(causal_logits(params, TEXT))[:, params.draft_vocabulary]
    for origin, logits in decoding_view(monkeypatch, params).items():
        # The states are stored in bfloat16. The logits of a wrong position differ by about 1.
        np.testing.assert_allclose(trained["q"][origin], logits, atol=0.04)
        np.testing.assert_allclose(
            trained["p"][origin], teacher[origin + 1 : origin + K], atol=0.04
        )
        targets = TEXT[origin + 2 : origin + K + 1]
        assert trained["target"][origin].tolist() == columns(params, targets)
        assert trained["counts"][origin].all()
    assert not trained["counts"][: PROMPT_LEN - 1, 0].any()


def test_a_revealed_slot_shows_its_own_token_and_has_no_loss(monkeypatch):
    params, stage = random_params(JOINT), EVERYWHERE.model_copy(update={"reveal": 0.5})
    trained = training_view(
        monkeypatch, objective.batch_loss, params, packed_after_another_document(0), stage
    )
    revealed = trained["revealed"][:-K]
    assert set(revealed.sum(-1)) == set(range(K))  # never the whole block
    np.testing.assert_array_equal(trained["counts"][:-K], ~revealed)

    origin = int(np.flatnonzero(revealed.any(-1))[-1])
    real = layouts.causal(jnp.zeros(1, jnp.int32), origin + 1)
    layout = layouts.add_blocks(real, jnp.array([[origin]]), K)
    layout = layout.replace(masked=~jnp.asarray(revealed[origin])[None])
    alone = jax.jit(lambda tokens: params.logits(params.forward(tokens, layout).hidden[0, -K:]))
    np.testing.assert_allclose(trained["q"][origin], alone(TEXT[None, : origin + 1 + K]), atol=1e-4)


def test_targets_past_a_documents_end_or_unscored_do_not_count():
    batch = {
        "tokens": jnp.zeros((1, 12), jnp.int32),
        "document": jnp.array([[1, 1, 1, 2, 2, 2, 2, 2, 2, 2, 2, 2]]),
        "scored": jnp.array([[1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1]], bool),
    }
    grid = Stage(steps=1, loss=Loss(diffusion=1, slot_decay=0.5))
    blocks = jax.jit(lambda: choose_targets(batch, JOINT, grid, KEY).blocks)()
    assert blocks.origin.tolist() == [[0, 4, 8]]
    counts = np.array([[1, 1, 0, 0], [1, 0, 1, 1], [1, 1, 1, 0]])
    weight = counts * [8, 4, 2, 1]
    np.testing.assert_allclose(blocks.weight[0], weight / weight.sum(), rtol=1e-6)
    np.testing.assert_allclose(blocks.agreement_weight[0], counts / counts.sum(0), rtol=1e-6)


def test_the_ar_loss_is_that_of_each_document_alone_and_unscored_tokens_are_still_seen():
    params, row = random_params(JOINT), packed_after_another_document(5)
    row["scored"][5:12] = False  # a user's turn
    stage, batch = Stage(steps=1, loss=Loss(ar=2, diffusion=1)), as_batch(row)
    total, metrics = jax.jit(
        lambda: objective.batch_loss(
            params, batch, choose_targets(batch, JOINT, stage, KEY), stage.loss, 8
        )
    )()
    first, second = (
        -log_softmax(causal_logits(params, text), -1)[np.arange(len(text) - 1), text[1:]]
        for text in np.split(row["tokens"], [5])
    )
    assert metrics["ar"] == pytest.approx(np.concatenate([first, second[6:]]).mean(), abs=1e-5)
    assert total == pytest.approx(2 * metrics["ar"] + metrics["diffusion"])
