"""The planner on a made-up device, whose true costs it has to learn. Nothing here is timed."""

import dataclasses

import numpy as np
import pytest

from tidar_jax.decoding.settings import AR, Plan
from tidar_jax.engine.options import DecodeOptions, EngineOptions
from tidar_jax.engine.planning import costs
from tidar_jax.engine.planning.acceptance import UNSEEN, Acceptance, estimated
from tidar_jax.engine.planning.costs import Costs, Load
from tidar_jax.engine.planning.planner import Planner
from tidar_jax.engine.planning.plans import Plans
from tidar_jax.engine.planning.policy import Policy
from tidar_jax.engine.request import Request, Row
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.engine.scheduling.step import Step

TREE = Plan(12, "tree")
GOOD, POOR = 0.8 * 0.75 ** np.arange(11), 0.1 * 0.5 ** np.arange(11)


def like_a_real_one(model, acceptance=0.6 / UNSEEN, entry_layer=22, lookup_match=0):
    """Only its shape is used."""
    config = dataclasses.replace(model.params.config, layers=30)
    changes = {"entry_layer": entry_layer, "acceptance": acceptance, "draft_len": 4}
    drafter = dataclasses.replace(model.params.drafter, **changes, lookup_match=lookup_match)
    module = model.params.module.clone(config=config, drafter=drafter, cpu_kernels=True)
    return dataclasses.replace(model, params=model.params.replace(module=module))


@pytest.fixture
def planner(drafter_model, real_learning):
    params = like_a_real_one(drafter_model).params
    return Planner(Costs(params), EngineSizes(params, EngineOptions()))


def running_request(planner, row, length, temperature):
    request = Request(np.zeros(length, int), DecodeOptions(temperature=temperature), 0)
    request.rows, request.policy, request.has_draft_states = (
        [Row([0] * length, row)],
        Policy(TREE),
        True,
    )
    planner.admit(request)
    return request


def simulate(
    planner, probabilities, free=6, steps=300, slowdown=1, length=100, attention=0, sampling=0
):
    """Rows whose drafts have these true probabilities. For the second half of the steps, returns
    each row's mean number of real tokens, and the speed relative to AR."""

    def pass_ms(tokens):
        return slowdown * (10 * max(tokens / free, 1) + tokens * (attention * length + sampling))

    rng, counts, tokens, ms = np.random.default_rng(0), [], 0, 0
    requests = [
        running_request(planner, row, length, sampling) for row in range(len(probabilities))
    ]
    for index in range(steps):
        step = Step(48, dict.fromkeys(requests, 1))
        decision = planner.decide(step)
        calls = [(call.plan, call.size) for call in decision.calls]
        drafter = sum(0.2 * pass_ms(3 * size) for _, size in calls)
        if calls:
            planner.costs.learn(drafter * rng.lognormal(0, 0.05), [], calls)
        planner.add_drafts(step, decision, {})
        assert step.spare >= 0
        verifying = pass_ms(sum(step.decoding.values()))
        planner.costs.learn(verifying * rng.lognormal(0, 0.05), [planner.launched(step)], [])
        for (request, count), true in zip(step.decoding.items(), probabilities, strict=True):
            accepted = np.flatnonzero(rng.random() < true[: count - 1]).tolist()
            if step.has_drafts(request):
                planner.acceptance[request].learn(true, true < 0, count - 1, accepted)
            tokens += (1 + true[: count - 1].sum()) * (index >= steps // 2)
        ms += (drafter + verifying) * (index >= steps // 2)
        counts.append(list(step.decoding.values()))
    rows = len(requests)
    return np.mean(counts[steps // 2 :], axis=0), tokens / ms * pass_ms(rows) / rows


@pytest.mark.parametrize("free", [1, 3, 8])
@pytest.mark.parametrize("rows", [1, 2, 4, 8, 32])
@pytest.mark.parametrize("probabilities", [GOOD, POOR], ids=["good", "poor"])
@pytest.mark.thorough
def test_it_is_never_much_slower_than_ar(planner, probabilities, rows, free):
    assert simulate(planner, [probabilities] * rows, free, steps=200)[1] > 0.97


@pytest.mark.parametrize("free", [3, 8])
def test_it_learns_how_many_tokens_are_free(planner, free):
    [count], speed = simulate(planner, [GOOD], free)
    assert count == pytest.approx(free, abs=1.1)
    assert speed > 0.9 * (1 + GOOD[: free - 1].sum()) / 1.2


@pytest.mark.parametrize(("confident_share", "least", "most"), [(0.3, 1.25, 9), (0, 0.97, 1)])
def test_where_each_draft_is_costly_it_verifies_only_the_confident_ones(
    planner, confident_share, least, most
):
    """As in a mixture of experts. The mean probability of a first draft is below its cost."""
    rng, request, tokens, ms = np.random.default_rng(0), running_request(planner, 0, 100, 0), 0, 0
    for index in range(1500):
        true = (0.97 if rng.random() < confident_share else 0.1) ** np.arange(1, 12)
        decision = planner.decide(step := Step(48, {request: 1}))
        if calls := [(call.plan, call.size) for call in decision.calls]:
            planner.costs.learn(0.5, [], calls)
        planner.add_drafts(step, decision, {request: true} if calls else {})
        drafts = step.decoding[request] - 1
        planner.costs.learn(verifying := 10 + 4 * drafts, [planner.launched(step)], [])
        if calls:
            accepted = np.flatnonzero(rng.random() < true[:drafts]).tolist()
            planner.acceptance[request].learn(true, true < 0, drafts, accepted)
        if index >= 200:
            tokens, ms = tokens + 1 + true[:drafts].sum(), ms + verifying + 0.5 * bool(calls)
    assert least < 10 * tokens / ms < most


def test_spare_tokens_go_to_the_row_whose_drafts_are_accepted(planner):
    (poor, good), _ = simulate(planner, [POOR, GOOD], free=8)
    assert poor < 1.5 and good > 5


@pytest.mark.parametrize("burden", [{"length": 4000, "attention": 2e-3}, {"sampling": 8}])
def test_a_long_text_or_a_temperature_that_makes_tokens_costly_gets_fewer_drafts(planner, burden):
    assert simulate(planner, [GOOD], free=8, **burden)[0] < 5


@pytest.mark.parametrize(
    ("host_ms", "waits", "drafts"), [(1, True, True), (20, True, False), (20, False, True)]
)
def test_drafts_must_repay_the_host_s_time_where_ar_hides_it(planner, host_ms, waits, drafts):
    simulate(planner, [GOOD] * 2, free=8, steps=250)  # the next step is not a probe
    for ms in (host_ms, host_ms, 500, host_ms):  # one timing falls in a pause
        planner.costs.learn_host(float(ms), 2)
    step = Step(48, {running_request(planner, row, 100, 0): 1 for row in range(2)})
    assert bool(planner.decide(step, waits).calls) == drafts


def test_costs_from_a_busy_spell_are_forgotten(planner):
    assert simulate(planner, [GOOD], free=1, slowdown=3)[0] < 2.5
    assert simulate(planner, [GOOD], free=8, steps=1000)[0] > 6
    assert planner.costs.verify_ms(Load(6, 6)) == pytest.approx(10, rel=0.15)


def test_each_source_of_drafts_is_calibrated_separately():
    record, predicted, source = (
        Acceptance(np.zeros(2)),
        np.array([0.5, 0.5]),
        np.array([False, True]),
    )
    for _ in range(200):
        record.learn(predicted, source, 2, [0])
    masks, lookup = record.probabilities(predicted, source)
    assert masks > 0.85 and lookup < 0.15


def test_estimated_probabilities(drafter_model):
    drafter = like_a_real_one(drafter_model, acceptance=0.5 / UNSEEN).params.drafter
    assert estimated(drafter, Plan(3)) == pytest.approx([0.5, 0.25])
    assert estimated(drafter, Plan(5, "tree")) == pytest.approx([0.5, 0.25, 0.14, 0.125])
    assert estimated(dataclasses.replace(drafter, lookup_match=3), Plan(2)) == pytest.approx(
        [0.625]
    )


def test_the_layout_follows_the_device_and_the_drafter(drafter_model, monkeypatch):
    def layout(entry_layer):
        model = like_a_real_one(drafter_model, entry_layer=entry_layer)
        return Plans(model).policy_for(DecodeOptions()).plan.layout

    monkeypatch.setattr(costs, "CPU", costs.CPU._replace(free_tokens=128))
    assert (layout(28), layout(0)) == ("tree", "quadratic")


def test_what_the_user_gives_is_honoured(drafter_model):
    def policy(**options):
        return Plans(like_a_real_one(drafter_model)).policy_for(DecodeOptions(**options))

    assert policy(mode="ar", draft_len=4).plan == AR
    assert policy(layout="linear", draft_len=9) == Policy(Plan(9, "linear"), 0, np.inf, fixed=True)
    assert policy(layout="quadratic").plan in {Plan(2), Plan(3), Plan(4)}
    assert [policy(**o).must_draft_up_to for o in ({}, {"mode": "tidar"}, {"layout": "tree"})] == [
        0,
        2,
        np.inf,
    ]
    rejection = policy(verify="rejection")
    assert rejection.fixed and rejection.plan.layout != "tree" and rejection.plan != AR
