"""Drafts from a caller's earlier texts save steps, change no text, and reach no other caller."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.engine import agent_replay
from tests.engine.test_hybrids import DRAFTER
from tests.hybrids import hybrid
from tests.support import require, traces
from tidar_jax import Engine
from tidar_jax.bench import serve
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.engine.loading.model import place
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request
from tidar_jax.training.teach import evaluation

pytestmark = [pytest.mark.suffix_index, pytest.mark.filterwarnings("ignore:this model is not")]
PROMPT, LENGTH = [5, 9, 3, 17, 4], 60
# So hot a reply hardly repeats itself, and only an earlier one can supply its drafts.
HOT = {"temperature": 5.0, "seed": 1, "max_new_tokens": LENGTH, "ignore_eos": True, "draft_len": 4}
COPIED = -(-(LENGTH - 1) // 4)
"""The steps that it takes if every draft is accepted."""


def finished(engine, request):
    chunks = []
    while engine.busy:
        chunks += [chunk for owner, chunk in engine.step() if owner is request]
    assert not chunks[-1].completion.error
    return chunks[-1].completion


def ask(engine, prompt=PROMPT, client="", **options):
    options = DecodeOptions(**HOT | options)
    request = make_request(engine.model, prompt, options, options.seed)
    return finished(engine, engine.submit(dataclasses.replace(request, client=client)))


def without_drafter(source, **more):
    return place(dataclasses.replace(read_model(source), drafter=None), jnp.float32, **more)


@pytest.fixture(scope="module")
def lookup_model(smoke_run):
    return without_drafter(smoke_run)


@pytest.fixture
def engine(lookup_model):
    return Engine(lookup_model)


def test_a_repeated_reply_is_copied_and_nothing_more_compiles(engine):
    first = ask(engine)
    with traces() as compiled:
        second = ask(engine)
    assert first == second == ask(engine, mode="ar") and not compiled
    assert second.steps == COPIED < first.steps / 3


def test_another_caller_takes_the_steps_that_it_would_on_a_new_engine(engine):
    """It also gets the row that held the first caller's reference."""
    alone = ask(engine)
    assert ask(engine).steps < alone.steps
    for other in ({"client": "other"}, {"cache_salt": "other"}, {"reuse_cache": False}):
        request = engine.add(PROMPT, **HOT | {"max_new_tokens": 9})
        finished(engine, request)
        assert ask(engine, **other).steps == alone.steps


@pytest.mark.thorough
def test_another_caller_s_acceptance_does_not_reach_the_planner(engine):
    def first_estimate(salt):
        request = engine.add(PROMPT, **HOT | {"draft_len": None, "cache_salt": salt})
        engine.planner.admit(request)
        usual = engine.planner.acceptance[request].usual.copy()
        finished(engine, request)
        return usual

    at_first, _, after_copying = (first_estimate("a") for _ in range(3))
    assert after_copying.sum() > 2 * at_first.sum()
    np.testing.assert_array_equal(first_estimate("b"), at_first)


@pytest.mark.thorough
@pytest.mark.parametrize("earlier", [{"reuse_cache": False}, {"mode": "ar"}, "reset"])
def test_some_replies_are_not_kept(engine, earlier):
    expected = ask(engine, reuse_cache=False)
    assert ask(engine, **({} if earlier == "reset" else earlier)) == expected
    if earlier == "reset":
        engine.reset()
    assert ask(engine).steps == expected.steps


@pytest.mark.thorough
def test_an_aborted_reply_is_kept(engine):
    request = engine.add(PROMPT, **HOT)
    while request.reply_len < LENGTH // 2:
        engine.step()
    engine.abort(request)
    assert COPIED < ask(engine).steps < ask(engine, reuse_cache=False).steps - LENGTH // 4


@pytest.mark.thorough
def test_rejection_sampling_gives_a_seed_s_text_whatever_came_before(engine):
    first = ask(engine, verify="rejection")
    ask(engine, PROMPT + first.token_ids)
    second = ask(engine, verify="rejection")
    assert (second, second.steps) == (first, first.steps)


CASES = {
    "tree": ("drafter_model", {"draft_len": 8}),
    "guided": ("drafter_model", {"layout": "linear", "guidance_scale": 1.5}),
    "hybrid": (None, {"layout": "tree", "draft_len": 8}),
}


@pytest.mark.thorough
@pytest.mark.parametrize("case", ["tree", pytest.param("guided", marks=pytest.mark.slow), "hybrid"])
def test_wrong_and_right_passages_leave_ar_s_text_in_a_batch(case, request):
    """The earlier prompts quote the coming replies, with every seventh token wrong."""
    name, options = CASES[case]
    model = request.getfixturevalue(name) if name else hybrid("mamba", drafter=DRAFTER)[1]
    engine = Engine(model, max_rows=4)
    engine.stepper.looks_ahead = case == "tree"
    asked = [options | {"temperature": heat, "seed": seed} for seed, heat in enumerate((0, 5, 5))]
    expected = [ask(engine, **one, mode="ar") for one in asked]
    for reply in expected:
        quoted = [1 if at % 7 == 6 else token for at, token in enumerate(reply.token_ids)]
        ask(engine, [2, *PROMPT, *quoted], **options, max_new_tokens=1)
    requests, done = [engine.add(PROMPT, **HOT | one) for one in asked], {}
    while engine.busy:
        done |= {request: chunk.completion for request, chunk in engine.step()}
    assert [done[request] for request in requests] == expected
    assert done[requests[1]].steps < ask(engine, **asked[1], reuse_cache=False).steps


@pytest.mark.thorough
@pytest.mark.bursts
def test_bursts_follow_a_text_that_is_longer_than_a_passage(drafter_model):
    require(drafter_model.params.module.cpu_kernels, "only the CPU kernels run bursts")
    engine, long = Engine(drafter_model), {"max_new_tokens": 600, "draft_len": 8}
    engine.interactive = False
    first = ask(engine, **long)
    engine.add(PROMPT, **HOT | long)
    with traces() as compiled:
        calls = []
        while engine.busy:
            calls.append([chunk for _, chunk in engine.step()])
    second = calls[-1][-1].completion
    assert second == first == ask(engine, **long, mode="ar") and not compiled
    assert len(calls) < 20 and second.steps < 85 < first.steps


@pytest.mark.thorough
def test_teach_s_evaluation_is_not_helped_by_earlier_replies(drafter_model):
    prompts = [[7, 8, token] for token in range(100, 108)]

    def steps(**options):
        replies = tidar_jax.decode(
            drafter_model, prompts, max_new_tokens=64, draft_len=8, **options
        )
        return [reply.steps for reply in replies]

    unaided = steps(reuse_cache=False)
    assert sum(steps()) < sum(unaided)
    assert evaluation.measure(drafter_model, prompts, 8).steps == unaided


def test_the_load_test_sends_no_prompt_twice_under_one_salt(monkeypatch):
    sent = []

    def time_request(server, prompt, options):
        sent.append((prompt, options["cache_salt"]))
        return serve.TimedRequest([0.1, 0.2], 2, 0)

    monkeypatch.setattr(serve, "_time_request", time_request)
    monkeypatch.setattr(serve.Server, "is_ours", lambda _: True)
    for _ in range(2):
        serve.measure(serve.Server("unused", None), ["a", "b", "a", "b"], [1, 2], {})
    assert len(set(sent)) == 8 and len({salt for _, salt in sent}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("edit_format", agent_replay.FORMATS)
@pytest.mark.parametrize("has_drafter", [True, False])
def test_a_coding_agent_s_replay(smollm2, has_drafter, edit_format):
    """Run it with `-s` to see the tokens per step."""
    model = (tidar_jax.load if has_drafter else without_drafter)(smollm2, quantize="int4")

    def replay(**options):
        options |= {"max_new_tokens": 200, "draft_len": 12}
        return agent_replay.replay(
            lambda chat: tidar_jax.decode(model, [chat], **options)[0], edit_format
        )

    without, indexed = replay(reuse_cache=False), replay()
    tokens = sum(len(reply.token_ids) - 1 for reply in without)
    before, after = (tokens / sum(r.steps for r in replies) for replies in (without, indexed))
    print(f"\n{edit_format}, {has_drafter=}: {before:.2f} to {after:.2f}, {after / before:.2f}x")
    steps = np.array([[reply.steps for reply in replies] for replies in (without, indexed)])
    resampled = steps[:, np.random.default_rng(0).integers(10, size=(4000, 10))].sum(-1)
    print("95% interval:", np.percentile(resampled[0] / resampled[1], [2.5, 97.5]).round(2))
    assert len(indexed) == 10 and indexed == without
    # A drafter already predicts the few changed functions, so there the index must only do no harm.
    gains_little = has_drafter and edit_format == "changed functions"
    assert after > (0.97 if gains_little else 1.03) * before
