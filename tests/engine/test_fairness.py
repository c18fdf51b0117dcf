"""A short request starts within a few steps, whatever other callers have asked for."""

import threading

import jax
import pytest

from tidar_jax import Engine, decode
from tidar_jax.engine.request import Status
from tidar_jax.engine.running.compiler import Compiler

FEW_STEPS = 4
AR = {"mode": "ar", "ignore_eos": True}
NEW_PLAN = {"layout": "tree", "draft_len": 5, "max_new_tokens": 12, "ignore_eos": True}


def run(engine, steps=None):
    """Takes this many steps, or all. Returns the latest chunk of each request that got one."""
    latest, taken = {}, 0
    while engine.busy and taken != steps:
        latest, taken = latest | dict(engine.step()), taken + 1
    return latest


@pytest.mark.thorough
def test_beside_64_long_replies_of_another_caller(drafter_model):
    engine, options = Engine(drafter_model), AR | {"temperature": 1, "max_new_tokens": 24}
    many = [engine.add([1, 2], **options, seed=seed, cache_salt="many") for seed in range(64)]
    run(engine, 5)
    assert engine.scheduler.rows_in_use == engine.sizes.max_rows
    short = engine.add([3, 4], **AR, max_new_tokens=2, cache_salt="one")
    assert short in run(engine, FEW_STEPS)
    done = run(engine)
    expected = decode(drafter_model, [[1, 2]] * 64, **options, seed=0)
    assert [done[request].completion for request in many] == expected
    assert engine.scheduler.counts["preempted"] == 1


@pytest.fixture
def engine_with_a_long_reply(drafter_model):
    engine = Engine(drafter_model)
    engine.sizes.buckets, engine.sizes.draft_rows = [12], [1]  # fewer programs to compile
    engine.add([1, 2], **AR, max_new_tokens=500)
    run(engine, 2)
    return engine


@pytest.mark.thorough
def test_beside_a_plan_that_must_compile(engine_with_a_long_reply, drafter_model, monkeypatch):
    engine, may_compile, real = engine_with_a_long_reply, threading.Event(), Compiler._compile
    monkeypatch.setattr(Compiler, "_compile", lambda *a: may_compile.wait(60) and real(*a))
    threads = set()

    def note_thread(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            threads.add(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(note_thread)
    try:
        new, short = engine.add([5, 6], **NEW_PLAN), engine.add([3, 4], **AR, max_new_tokens=2)
        gained = run(engine, FEW_STEPS)
        assert gained[short].completion and len(gained) == 2 and new.status is Status.WAITING
        may_compile.set()
        done = run(engine)
    finally:
        may_compile.set()
        jax.monitoring.unregister_event_duration_listener(note_thread)
    assert threads and threading.current_thread() not in threads
    assert [done[new].completion] == decode(drafter_model, [[5, 6]], **AR, max_new_tokens=12)


@pytest.mark.thorough
def test_a_plan_that_fails_to_compile_fails_only_its_request(engine_with_a_long_reply, monkeypatch):
    def fail(*_):
        raise RuntimeError("no memory to compile")

    monkeypatch.setattr(Compiler, "_compile", fail)
    engine = engine_with_a_long_reply
    [long], new = engine.scheduler.running, engine.add([5, 6], **NEW_PLAN)
    done = run(engine)
    assert str(done[new].completion.error) == "no memory to compile"
    assert len(done[long].completion.token_ids) == 500
