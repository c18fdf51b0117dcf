"""The promise: whatever the drafter, K or batch, a seed gives AR's tokens."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.support import advance, causal_logits, padded, prefilled, story_prompts
from tidar_jax import Settings, decode, decode_tokens
from tidar_jax.decoding.settings import Plan
from tidar_jax.drafters.adapters import MASK_LAYERS

ROWS, NEW_TOKENS = 32, 60
DRAFT_LENS = [3, *(pytest.param(size, marks=pytest.mark.slow) for size in (2, 4, 5, 6, 7, 8))]
SAMPLING = {"greedy": {}, "sampled": {"temperature": 0.8, "top_k": 40, "top_p": 0.98}}


@pytest.fixture(params=["joint_model", "drafter_model"])
def model(request):
    return request.getfixturevalue(request.param)


@functools.cache
def ar_alone(model, sampling):
    options = {"mode": "ar", "max_new_tokens": NEW_TOKENS, **SAMPLING[sampling]}
    prompts = story_prompts(model, ROWS)
    return [decode(model, [p], seed=row, **options)[0].token_ids for row, p in enumerate(prompts)]


def started(model, plan, sampling):
    settings = Settings.create(ROWS, **SAMPLING[sampling])
    return prefilled(model.params, story_prompts(model, ROWS), settings, plan, NEW_TOKENS)


def finished(params, state, plan, spoil=lambda state: state):
    counts = []
    while np.asarray(state.rows.active).any():
        state, count = advance(params, spoil(state), plan)
        counts.append(count)
    return state, np.array(counts)


def replies_of(state):
    starts, counts = state.rows.prompt_len.tolist(), state.rows.reply_len.tolist()
    rows = zip(state.text.tolist(), starts, counts, strict=True)
    return [row[start : start + count] for row, start, count in rows]


def test_ar_equals_a_slow_pass_with_no_cache(joint_model):
    prompts, replies = story_prompts(joint_model, ROWS), ar_alone(joint_model, "greedy")
    for prompt, reply in zip(prompts, replies, strict=True):
        [text], [length] = padded([prompt + reply], 128)
        best = np.argmax(causal_logits(joint_model.params, text), -1)
        assert best[len(prompt) - 1 : length - 1].tolist() == reply
    assert replies != ar_alone(joint_model, "sampled")


@pytest.mark.parametrize("draft_len", DRAFT_LENS)
def test_tidar_equals_ar_in_a_ragged_batch_at_every_acceptance_count(model, draft_len):
    rng = np.random.default_rng(0)
    for sampling in SAMPLING:
        # These drafters tend to be right or wrong throughout, so we also spoil a random draft.
        state, counts = started(model, Plan(draft_len), sampling), set()
        while np.asarray(state.rows.active).any():
            spoiled = np.arange(draft_len - 1) == rng.integers(0, draft_len + 2, (ROWS, 1))
            drafts = np.asarray(state.draft.tokens)
            draft = state.draft.replace(tokens=jnp.asarray(drafts ^ (spoiled & (drafts >= 0))))
            state, count = advance(model.params, state.replace(draft=draft), Plan(draft_len))
            # A reply's first step has no drafts and its last may be cut short: they tell nothing.
            telling = np.asarray(state.rows.active) & (np.asarray(state.rows.steps) > 0)
            counts |= set(np.asarray(count)[telling])
        assert replies_of(state) == ar_alone(model, sampling)
        assert counts == set(range(1, draft_len + 1)), sampling


def test_any_tree_that_holds_ars_tokens_on_one_branch_gains_just_those(drafter_model):
    rng, size, replies = np.random.default_rng(0), 8, ar_alone(drafter_model, "sampled")
    state, seen = started(drafter_model, Plan(size, "tree"), "sampled"), set()
    while np.asarray(state.rows.active).any():
        parents = rng.integers(0, np.arange(1, size), (ROWS, size - 1), np.int32)
        tokens, expected = np.zeros_like(parents), []
        for row, done in enumerate(state.rows.reply_len.tolist()):
            rest, branch = replies[row][done:], [int(rng.integers(size))]
            while branch[0]:
                branch.insert(0, parents[row, branch[0] - 1])
            tokens[row] = min(set(range(1, 99)) - set(rest[:size]))
            for slot, token in zip(branch[1:], rest, strict=False):
                tokens[row, slot - 1] = token
            expected.append(min(len(branch), len(rest)))
            seen.add(tuple(branch))
        draft = state.draft.replace(tokens=jnp.asarray(tokens), parents=jnp.asarray(parents))
        state, count = advance(drafter_model.params, state.replace(draft=draft), Plan(size, "tree"))
        assert count.tolist() == expected
    assert replies_of(state) == replies and {(0, 6), (0, 2, 4, 5)} < seen


@pytest.mark.slow
def test_the_linear_layout_makes_the_quadratic_ones_drafts(model):
    full_precision = {
        name: part for name, part in model.params.weights.items() if name != MASK_LAYERS
    }
    quadratic, linear = (
        finished(
            model.params.replace(weights=full_precision), started(model, plan, "sampled"), plan
        )
        for plan in (Plan(3), Plan(3, "linear"))
    )
    np.testing.assert_array_equal(linear[1], quadratic[1])
    passes = 1 if model.params.drafter.entry_layer else 2
    np.testing.assert_array_equal(linear[0].rows.steps, passes * quadratic[0].rows.steps)


@pytest.mark.bursts
@pytest.mark.parametrize("draft_len", DRAFT_LENS)
def test_tidar_equals_ar_alone(request, draft_len):
    model = request.getfixturevalue("joint_model" if draft_len % 2 else "drafter_model")
    layout = {2: "linear", 3: "quadratic", 4: "linear", 5: "tree", 6: "quadratic"}.get(
        draft_len, "tree"
    )
    for sampling, options in SAMPLING.items():
        options = options | {"draft_len": draft_len, "layout": layout, "max_new_tokens": NEW_TOKENS}
        for row, prompt in enumerate(story_prompts(model, ROWS)):
            [completion] = decode(model, [prompt], seed=row, **options)
            assert completion.token_ids == ar_alone(model, sampling)[row]


@pytest.mark.parametrize("kernels", ["auto", pytest.param("off", marks=pytest.mark.slow)])
def test_nan_at_every_invalid_position_changes_nothing(
    drafter_run, drafter_model, monkeypatch, kernels
):
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    model = tidar_jax.load(drafter_run, dtype="float32")
    assert kernels == "auto" or model.compute_path.startswith("XLA")

    @jax.jit
    def spoil(state):
        layers, *_, width = state.pool["attention"].arrays[0].shape
        invalid = jnp.arange(state.text.shape[1]) >= state.rows.length[:, None]

        def spoiled(half):
            by_row = half.reshape(layers, ROWS, -1, width)
            return jnp.where(invalid[..., None], jnp.nan, by_row).reshape(half.shape)

        return state.replace(pool=jax.tree.map(spoiled, state.pool))

    plan = Plan(8, "tree")
    unspoiled, _ = finished(model.params, started(model, plan, "sampled"), plan)
    state, _ = finished(model.params, started(model, plan, "sampled"), plan, spoil)
    assert replies_of(state) == ar_alone(drafter_model, "sampled")
    np.testing.assert_array_equal(state.rows.steps, unspoiled.rows.steps)  # so the drafts too


@pytest.mark.thorough
def test_decode_tokens_runs_inside_a_callers_jit_with_settings_for_each_row(joint_model):
    tokens, lengths = padded(story_prompts(joint_model, ROWS)[:4], 40)
    lengths[1] = 0

    @jax.jit
    def mine(params, tokens, lengths, temperature):
        settings = Settings.create(
            4, temperature=temperature, top_k=40, top_p=0.98, max_new_tokens=[9, 9, 99, 99]
        )
        return decode_tokens(params, tokens, lengths, settings, output_len=20, draft_len=3)

    ids, counts, steps = mine(joint_model.params, tokens, lengths, jnp.array([0, 0, 0.8, 0]))
    greedy, sampled = (ar_alone(joint_model, sampling) for sampling in SAMPLING)
    expected = [greedy[0][:9], [], sampled[2][:20], greedy[3][:20]]
    np.testing.assert_array_equal(ids, padded(expected, 20)[0])
    assert counts.tolist() == [len(reply) for reply in expected]
    assert steps[1] == 0 < steps.sum() < counts.sum() - 3


def test_output_len_is_the_only_limit_unless_another_is_set(joint_model):
    params = joint_model.with_config(end_tokens=()).params
    prompt = padded([[5]], 1)
    _, lengths, _ = decode_tokens(params, *prompt, Settings.create(1), output_len=300, draft_len=1)
    assert lengths.tolist() == [300]
