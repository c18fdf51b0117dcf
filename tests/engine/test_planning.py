import dataclasses
import sys
from unittest.mock import Mock

import pytest

from tidar_jax import stream
from tidar_jax.decoding.state import Plan
from tidar_jax.engine import costs
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.planning import ADAPTING, AR, UNSEEN, choice_for, tokens_a_step
from tidar_jax.errors import UsageError

NO_FREE_SLOTS, MANY_FREE_SLOTS = [10, 30, 80, 240], [10, 10, 10, 10.1]


def like_a_real_one(model, acceptance=0.6 / UNSEEN, entry_layer=22, copy_match=0):
    """Only its shape is used."""
    config = dataclasses.replace(model.params.config, layers=30)
    changes = {"entry_layer": entry_layer, "acceptance": acceptance, "draft_len": 4}
    drafting = dataclasses.replace(model.params.drafting, **changes, copy_match=copy_match)
    module = model.params.module.clone(config=config, drafting=drafting)
    return dataclasses.replace(model, params=model.params.replace(module=module))


def best(model, rows=1, **options):
    return choice_for(model, DecodeOptions(**options)).best(dataclasses.replace(model), rows)


def test_the_plan_shrinks_as_the_batch_grows(drafter_model):
    sizes = [best(like_a_real_one(drafter_model), rows).draft_len for rows in (1, 2, 4, 8, 32)]
    assert sizes == sorted(sizes, reverse=True) and sizes[0] > 2 and sizes[-2] == 1


def test_the_plan_follows_the_device_and_the_drafter(drafter_model, monkeypatch):
    model = like_a_real_one(drafter_model)
    assert best(like_a_real_one(drafter_model, acceptance=0.1)) == AR
    monkeypatch.setattr(costs, "measured", lambda _: MANY_FREE_SLOTS)
    assert best(like_a_real_one(drafter_model, entry_layer=28)).layout == "tree"
    assert best(like_a_real_one(drafter_model, entry_layer=0)) == Plan(4)
    monkeypatch.setattr(costs, "measured", lambda _: NO_FREE_SLOTS)
    assert best(model) == best(model, 8, mode="tidar") == AR != best(model, mode="tidar")


@pytest.mark.parametrize("rows", [1, 32])
def test_what_the_user_gives_is_honoured(drafter_model, rows):
    model = like_a_real_one(drafter_model)
    assert best(model, rows, draft_len=7).draft_len == 7
    assert best(model, rows, layout="quadratic") in {Plan(2), Plan(3), Plan(4)}
    assert best(model, rows, layout="linear", draft_len=9) == Plan(9, "linear")
    assert best(model, rows, verify="rejection") == best(model, 1, verify="rejection") != AR


def test_a_plan_that_decides_the_text_follows_no_timing(drafter_model, monkeypatch):
    plans = set()
    for times in (None, NO_FREE_SLOTS, MANY_FREE_SLOTS):
        monkeypatch.setattr(costs, "measured", lambda _, times=times: times)
        plans.add(best(like_a_real_one(drafter_model), verify="rejection"))
    assert len(plans) == 1


def test_expected_tokens(drafter_model):
    params = like_a_real_one(drafter_model, acceptance=0.5 / UNSEEN).params
    assert tokens_a_step(params, AR) == 1 and tokens_a_step(params, Plan(3)) == 1.75
    likeliest = 0.5 + 0.25 + 0.14 + 0.125
    assert tokens_a_step(params, Plan(5, "tree")) == pytest.approx(1 + ADAPTING * likeliest)
    copying = like_a_real_one(drafter_model, acceptance=0.5 / UNSEEN, copy_match=3).params
    assert tokens_a_step(copying, Plan(2)) == 1.625


@pytest.fixture
def unmeasured(step_costs, tmp_path, monkeypatch):
    monkeypatch.setattr("tidar_jax.files.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(costs, "measured", step_costs)
    monkeypatch.setattr(costs, "_counts", lambda: (1, 4))
    monkeypatch.setattr(costs, "_known", {})


@pytest.mark.usefixtures("unmeasured")
def test_step_costs_are_measured_once_and_kept(joint_model, tmp_path, monkeypatch):
    costs.measure_once(joint_model.params)
    first = costs.measured(joint_model.params)
    assert len(first) == 2 and first[0] > 0
    monkeypatch.setattr(costs, "_known", {})
    assert costs.measured(joint_model.with_config(context_len=9).params) == first
    assert costs.measured(joint_model.with_config(layers=1).params) is None
    monkeypatch.setattr(costs, "_known", {})
    [kept] = tmp_path.rglob("*.json")
    kept.write_text('{"ms": [1]}')
    assert costs.measured(joint_model.params) is None


@pytest.mark.usefixtures("unmeasured")
def test_no_token_waits_for_them_and_no_room_for_them_is_no_error(joint_model, monkeypatch):
    events, model = [], dataclasses.replace(joint_model)
    monkeypatch.setattr(costs, "_measure", lambda _: events.append("measured") or [1.0, 2.0])
    monkeypatch.setattr("tidar_jax.files.write_json", Mock(side_effect=UsageError("No space")))
    monkeypatch.setattr(sys.modules["tidar_jax.engine.decode"], "TOKENS_WORTH_MEASURING", 5)
    for length in (4, 5, 5):
        for chunk in stream(model, "One day", max_new_tokens=length):
            events += ["token"] * len(chunk.token_ids)
    assert events == ["token"] * 9 + ["measured"] + ["token"] * 5
