"""A prediction saves steps and changes no text, and a reply finds its place in it after an edit."""

import dataclasses
import time

import numpy as np
import pytest

from tests.engine.test_draft_counts import check_counts, run
from tests.engine.test_hybrids import DRAFTER
from tests.engine.test_references import without_drafter
from tests.hybrids import hybrid
from tests.support import require, story_prompts, traces
from tidar_jax import Engine, decode
from tidar_jax.engine.options import MAX_PREDICTION_LEN, DecodeOptions
from tidar_jax.engine.prediction import Follower, Prediction
from tidar_jax.engine.prepare import make_request, make_requests

pytestmark = pytest.mark.filterwarnings("ignore:this model is not")
TEXT, NEW = list(range(100, 300)), list(range(500, 540))
LINE = [1, 2, 3, 4, 5, 6, 7, 8]


def misses(prediction, reply):
    """The indices of the reply's tokens that the follower did not expect."""
    follower, missed = Follower(Prediction(prediction)), []
    for at, token in enumerate(reply):
        missed += [at] * (follower.upcoming[:1].tolist() != [token])
        follower.extend([token])
    return missed, follower


@pytest.mark.parametrize(
    ("reply", "missed", "appeared"),
    [
        (TEXT, [], 200),
        ([*TEXT[:50], 9, *TEXT[51:]], [50], 199),
        (TEXT[:50] + NEW + TEXT[50:], [*range(50, 91)], 200),
        (TEXT[:50] + TEXT[90:], [50], 160),
        (TEXT[:50] + NEW[:3] + TEXT[60:], [50, 51, 52, 53], 190),
        (NEW[:2] + TEXT + NEW[:2], [0, 1, 2, 202, 203], 200),
        (TEXT[100:] + TEXT[:100], [0, 1, 100], 200),
        (NEW, [*range(40)], 0),
    ],
    ids=["same", "replaced", "inserted", "deleted", "rewritten", "fenced", "moved", "unrelated"],
)
def test_the_place_is_found_again_after_an_edit(reply, missed, appeared):
    found, follower = misses(TEXT, reply)
    assert (found, follower.appeared) == (missed, appeared)


def test_the_nearest_of_equal_lines_is_followed():
    """Each line is followed by its own number, so a wrong line would show at its end."""
    lines = [[*LINE * 5, 100 + number] for number in range(30)]
    prediction = [token for line in lines for token in line]
    assert misses(prediction, prediction)[0] == []
    edit = 7 * len(lines[0]) + 3
    missed, follower = misses(prediction, [*prediction[:edit], 9, 9, *prediction[edit:]])
    assert missed == [edit, edit + 1, edit + 2] and follower.appeared == len(prediction)


def test_it_returns_after_a_line_that_was_copied_from_elsewhere():
    prediction = [*TEXT[:50], *LINE, 20, *TEXT[50:], *LINE, 21]
    reply = [*TEXT[:50], *TEXT[180:195], *prediction[50:]]
    assert misses(prediction, reply)[0] == [50, 51, 65]


def test_a_long_and_repetitive_prediction_is_searched_quickly():
    rng = np.random.default_rng(0)
    prediction = rng.integers(4, size=200_000).tolist()
    start = time.process_time()
    misses(prediction, rng.integers(4, size=500).tolist())
    assert time.process_time() - start < 1
    prediction = rng.integers(2000, size=50_000).tolist()
    assert max(misses(prediction, prediction[:20] + prediction[40_000:40_100])[0]) < 26


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (5, "valid string"),
        ({"content": "a"}, "must be a string"),
        ({"type": "content", "content": [{"type": "image"}]}, "must have a text"),
        ("a" * (MAX_PREDICTION_LEN + 1), "at most 500000"),
        ("\ud800", "nicode"),
    ],
    ids=range(5),
)
def test_a_bad_prediction_is_refused(drafter_model, given, cause):
    with pytest.raises(ValueError, match=f"prediction.*{cause}"):
        decode(drafter_model, "a", prediction=given)


def test_it_may_be_openai_s_object():
    for content in ("ab", [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]):
        assert DecodeOptions(prediction={"type": "content", "content": content}).prediction == "ab"


def test_only_the_prompts_of_one_call_share_its_tokens(drafter_model):
    (first, second), (other, _) = (
        make_requests(drafter_model, ["a", "b"], DecodeOptions(prediction="".join(["a", " cat"])))
        for _ in range(2)
    )
    assert first.prediction is second.prediction is not other.prediction


# So hot a reply hardly repeats itself, and only the prediction can supply its drafts.
HOT = {"temperature": 5.0, "seed": 1, "max_new_tokens": 120, "ignore_eos": True}


def request_for(model, predicted=None, **options):
    """A hot reply's text has other tokens than the reply, so this predicts by token ids."""
    options = DecodeOptions(**HOT | options)
    return dataclasses.replace(
        make_request(model, [5, 9, 3, 17, 4], options, options.seed),
        options=options.model_copy(update={"prediction": "a"}),
        prediction=predicted and Prediction(predicted),
    )


def ask(engine, predicted=None, **options):
    [chunks] = run(engine, [request_for(engine.model, predicted, **options)])
    return check_counts(chunks)


def edited(tokens):
    return [*tokens[:20], 1, *tokens[21:50], *tokens[55:80], 1, 2, 3, *tokens[80:]]


def test_the_default_plan_verifies_whole_chains_of_a_right_prediction(drafter_model):
    engine = Engine(drafter_model)
    expected, unaided = ask(engine, mode="ar"), ask(engine)
    with traces() as compiled:
        right, near = (ask(engine, one(expected.token_ids)) for one in (list, edited))
        wrong = ask(engine, expected.token_ids[::-1])
    assert right == near == wrong == expected and not compiled
    assert right.steps <= 13 and near.steps <= 30 and unaided.steps > 90
    assert right.accepted["prediction"] == 119 - right.steps
    assert (right.accepted_prediction_tokens, right.rejected_prediction_tokens) == (120, 0)
    assert (near.accepted_prediction_tokens, near.rejected_prediction_tokens) == (114, 4)
    assert wrong.accepted_prediction_tokens < 10 and wrong.steps < 1.1 * unaided.steps


@pytest.mark.thorough
def test_a_text_is_followed_from_its_first_token(drafter_model):
    prompt, options = story_prompts(drafter_model, 3)[2], {"max_new_tokens": 25, "draft_len": 12}
    [expected] = decode(drafter_model, [prompt], **options, mode="ar")
    [done] = decode(drafter_model, [prompt], **options, prediction=expected.text)
    assert done == expected and done.steps == 2 and done.accepted["prediction"] == 22


@pytest.mark.slow
def test_rejection_sampling_ignores_it(drafter_model):
    engine = Engine(drafter_model)
    expected = ask(engine, verify="rejection")
    done = ask(engine, expected.token_ids, verify="rejection")
    assert done == expected and not done.drafted["prediction"]


CASES = {
    "a step behind": ("drafter_model", {}),
    "guided": ("drafter_model", {"guidance_scale": 1.5, "draft_len": 6}),
    "regex": ("drafter_model", {"regex": "[a-z ]{400}", "ignore_eos": False}),
    "linear": ("drafter_model", {"layout": "linear"}),
    "quadratic": ("joint_model", {"layout": "quadratic", "draft_len": 4}),
    "lookup alone": ("smoke_run", {}),
    "hybrid": (None, {"layout": "tree", "draft_len": 8}),
}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=pytest.mark.thorough if at < 1 else pytest.mark.slow)
        for at, case in enumerate(CASES)
    ],
)
def test_an_edited_prediction_leaves_ar_s_text_in_a_batch(case, request):
    name, options = CASES[case]
    model = request.getfixturevalue(name) if name else hybrid("mamba", drafter=DRAFTER)[1]
    model = without_drafter(model) if case == "lookup alone" else model
    engine = Engine(model)
    engine.stepper.looks_ahead = case == "a step behind"
    asked = [options | {"temperature": heat, "seed": seed} for seed, heat in enumerate((5, 0.5, 5))]
    expected = [ask(engine, **one, mode="ar") for one in asked]
    predicted = [edited(expected[0].token_ids), edited(expected[1].token_ids), None]
    requests = [request_for(model, p, **one) for p, one in zip(predicted, asked, strict=True)]
    done = [check_counts(chunks) for chunks in run(engine, requests)]
    assert done == expected
    assert done[0].accepted["prediction"] > 60 and not done[2].drafted["prediction"]


@pytest.mark.slow
def test_a_preempted_reply_follows_on(drafter_model):
    engine = Engine(drafter_model, cache_tokens=160)
    expected = [ask(engine, seed=seed, mode="ar") for seed in range(3)]
    requests = [request_for(drafter_model, e.token_ids, seed=at) for at, e in enumerate(expected)]
    done = [check_counts(chunks) for chunks in run(engine, requests)]
    assert done == expected and engine.scheduler.counts["preempted"]
    assert max(one.steps for one in done) < 30


@pytest.mark.slow
def test_bursts_find_a_prediction_that_begins_late(drafter_model):
    require(drafter_model.params.module.cpu_kernels, "only the CPU kernels run bursts")
    engine, long = Engine(drafter_model), {"max_new_tokens": 500}
    engine.interactive = False
    expected = ask(engine, **long, mode="ar")
    done = ask(engine, expected.token_ids[100:], **long)
    assert done == expected and done.accepted["prediction"] > 340
