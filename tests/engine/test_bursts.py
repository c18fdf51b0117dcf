"""A burst repeats the planner's decision on the device, and is short while a reply is streamed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pytest

from tests.support import require, story_prompts
from tidar_jax import Engine
from tidar_jax.decoding.burst import best_draft_count
from tidar_jax.engine import stepper
from tidar_jax.engine.planning import planner
from tidar_jax.engine.planning.acceptance import Acceptance
from tidar_jax.engine.running import programs
from tidar_jax.engine.running.shapes import EngineSizes

pytestmark = pytest.mark.bursts
OPTIONS = {"mode": "tidar", "temperature": 0.8, "seed": 0, "ignore_eos": True}


@pytest.fixture
def model(drafter_model, monkeypatch):
    require(drafter_model.params.module.cpu_kernels, "only the CPU kernels run bursts")
    monkeypatch.setattr(stepper, "SHORT_BURST_MS", 1e6)
    return drafter_model


def chunks_by_call(model, **options):
    """What each call of `Engine.step` returns for one request."""
    engine, calls = Engine(model), []
    engine.add(story_prompts(model, 3)[2], **OPTIONS, **options)
    while engine.busy:
        calls.append([chunk for _, chunk in engine.step()])
    return calls


def test_the_best_draft_count_has_the_greatest_profit():
    rng = np.random.default_rng(0)
    for fit in rng.integers(7, size=200):
        gains, prices = rng.random(6), np.cumsum(rng.random(7))
        prices[fit + 1 :] = np.inf
        best = max(range(fit + 1), key=lambda count: gains[:count].sum() - prices[count])
        assert best_draft_count(gains, prices, False) == best
        assert min(best + 2, fit) <= best_draft_count(gains, prices, True) <= fit


@pytest.mark.thorough
def test_a_streamed_burst_verifies_the_drafts_that_single_steps_would(model, monkeypatch):
    """The planner learns only between bursts, so here it learns nothing and makes no probes."""
    monkeypatch.setattr(Acceptance, "learn", lambda *_: None)
    monkeypatch.setattr(planner, "EARLY_PROBES", ())
    in_bursts = chunks_by_call(model, max_new_tokens=48)
    monkeypatch.setattr(EngineSizes, "runs_bursts", False)
    one_by_one = chunks_by_call(model, max_new_tokens=48)
    assert max(map(len, in_bursts)) == stepper.SHORT_BURST_STEPS
    assert max(map(len, one_by_one)) == 1
    assert list(chain(*in_bursts)) == list(chain(*one_by_one))
    assert len({len(chunk.drafts) for [chunk] in filter(None, one_by_one)}) > 2


def test_a_slow_model_streams_step_by_step(model, monkeypatch):
    monkeypatch.setattr(stepper, "SHORT_BURST_MS", 1e-3)
    assert max(map(len, chunks_by_call(model, max_new_tokens=16))) == 1


def test_a_new_request_ends_the_bursts_and_starts_in_the_next_step(model):
    engine = Engine(model)
    first = engine.add([1, 2], **OPTIONS, max_new_tokens=200)
    while len(engine.step()) < 2:
        assert engine.busy
    second = engine.add([3, 4], **OPTIONS, max_new_tokens=200)
    assert [request for request, _ in engine.step()] == [first, second]


@pytest.mark.slow
def test_no_request_waits_for_deferred_bursts_and_later_ones_use_them(model):
    engine, release = Engine(model), threading.Event()

    def reply():
        engine.add(story_prompts(model, 3)[2], **OPTIONS, max_new_tokens=24)
        chunks = [chunk for _ in range(24) for _, chunk in engine.step()]
        ran = {program.function for program in engine.runner.compiler.launched}
        return chunks[-1].completion.token_ids, programs.burst in ran

    with ThreadPoolExecutor(1) as thread:
        thread.submit(release.wait)
        try:
            list(engine.warm_up(burst_thread=thread))
            tokens, ran_bursts = reply()
        finally:
            release.set()
    assert len(tokens) == 24 and not ran_bursts
    assert reply() == (tokens, True)
