"""A running server takes up the drafter that `tidar teach` stores."""

import dataclasses
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import tidar_jax
from tests.serving.live import in_a_thread
from tests.support import story_prompts
from tidar_jax import Engine, decode
from tidar_jax.checkpoints.drafters import drafter_file, taught
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.engine.loading.new_drafter import with_drafter
from tidar_jax.errors import UsageError
from tidar_jax.serving import drafter_updates
from tidar_jax.serving.worker import Worker

OPTIONS = {"max_new_tokens": 24, "ignore_eos": True}


@pytest.fixture
def source(joint_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    shutil.rmtree(export(joint_run, tmp_path / "model") / "tidar")
    taught.folder_for(read_model(tmp_path / "model")).mkdir(parents=True)
    return tmp_path / "model"


@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_the_result_equals_a_new_load_and_shares_the_backbone(source, drafter_run, quantize):
    old = tidar_jax.load(source, quantize=quantize)
    path = taught.store(read_model(source), drafter_file.read(drafter_run))
    new = with_drafter(old, taught.with_drafter_at(old.origin.reread(), path))
    fresh = tidar_jax.load(source, quantize=quantize)
    assert jax.tree.all(jax.tree.map(np.array_equal, new.params, fresh.params)) and new.can_draft
    assert new.params.weights["backbone"] is old.params.weights["backbone"]


def test_a_chosen_drafter_and_a_joint_model_are_not_watched(source, drafter_run, joint_model):
    named = tidar_jax.load(source, drafter=drafter_run)
    assert not (named.origin or joint_model.origin)


def test_weights_that_changed_on_disk_are_noticed(source):
    model, path = tidar_jax.load(source), source / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4096] + bytes(4096))
    with pytest.raises(UsageError, match="files have changed"):
        model.origin.reread()


@pytest.fixture
def serving(source, monkeypatch):
    """Yields the server, a function that waits for an update, and one that makes a request."""
    monkeypatch.setattr(drafter_updates, "POLL_SECONDS", 0.02)
    model = tidar_jax.load(source)
    prompt = story_prompts(model, 1)[0]
    expected = decode(model, [prompt], mode="ar", **OPTIONS)[0].text
    with in_a_thread(model) as server:

        def wait_for(outcome, count):
            name = f"tidar_drafter_updates_total {outcome}"
            server.wait_until(lambda: server.metrics().get(name) == count, 240)

        def ask(**options):
            status, body = server.ask("/v1/completions", {"prompt": prompt} | OPTIONS | options)
            assert status == 200 and json.loads(body)["choices"][0]["text"] == expected

        yield server, wait_for, ask


def hold_replies(monkeypatch):
    """Until the event is set, an engine with no drafter stops in the middle of its reply."""
    release, step = threading.Event(), Engine.step

    def held_step(engine):
        is_held = any(request.reply_len for request in engine.scheduler.running)
        if is_held and not engine.model.can_draft and not release.wait(0.005):
            return []
        return step(engine)

    monkeypatch.setattr(Engine, "step", held_step)
    return release


def engines_used(monkeypatch):
    engines, submit = [], Engine.submit
    monkeypatch.setattr(Engine, "submit", lambda e, r: engines.append(e) or submit(e, r))
    return engines


def has_pool(engine):
    return not any(array.is_deleted() for array in jax.tree.leaves(engine.runner.state.pool))


@pytest.mark.thorough
def test_new_requests_use_it_while_running_ones_finish(serving, source, drafter_run, monkeypatch):
    (server, wait_for, ask), file = serving, drafter_file.read(drafter_run)
    release, engines = hold_replies(monkeypatch), engines_used(monkeypatch)
    with ThreadPoolExecutor(1) as client, server.connect() as leaving:
        running = client.submit(ask, mode="ar")
        server.send(leaving, "/v1/completions", {"prompt": "One", "mode": "ar"} | OPTIONS)
        try:
            server.wait_until(lambda: len(engines) == 2 and not server.idle(), 60)
            path = taught.store(read_model(source), file)
            wait_for("used", 1)
            ask(draft_len=4)
            assert server.metrics()["tidar_steps_total"] < 20 and not running.done()
            leaving.close()
            server.wait_until(lambda: server.metrics().get("tidar_replies_total cancelled"), 60)
            assert has_pool(engines[0])
        finally:
            release.set()
        running.result()
    old, _, new = engines
    assert new.model.can_draft and not has_pool(old)

    (damaged := path.with_name("damaged")).write_bytes(path.read_bytes()[:999])
    damaged.replace(path)
    wait_for("refused", 1)
    weights = file.drafter.weights | {"masks": np.zeros((1, 3), np.float32)}
    unfit = file._replace(drafter=dataclasses.replace(file.drafter, weights=weights))
    drafter_file.write(path, unfit)
    wait_for("refused", 2)
    ask(draft_len=4)
    assert engines[-1] is new and server.metrics()["tidar_drafter_updates_total used"] == 1


@pytest.mark.slow
def test_without_room_for_two_pools_it_waits_until_idle_and_survives_a_failure(
    serving, source, drafter_run, monkeypatch
):
    (server, wait_for, ask), file = serving, drafter_file.read(drafter_run)
    release, engines = hold_replies(monkeypatch), engines_used(monkeypatch)
    asked_for_room, had_pool = threading.Event(), []
    monkeypatch.setattr(Worker, "can_run_second_engine", lambda _: bool(asked_for_room.set()))

    def warm_up(*_, **__):
        had_pool.append(has_pool(engines[0]))
        if len(had_pool) == 1:
            raise MemoryError("no room")
        return iter(())

    monkeypatch.setattr(Engine, "warm_up", warm_up)
    with ThreadPoolExecutor(1) as client:
        running = client.submit(ask, mode="ar")
        server.wait_until(lambda: not server.idle(), 60)
        taught.store(read_model(source), file)
        was_asked = asked_for_room.wait(60)
        release.set()
        running.result()
    assert was_asked
    wait_for("refused", 1)
    ask(mode="ar")
    taught.store(read_model(source), file)
    wait_for("used", 1)
    ask(draft_len=4)
    assert [engine.model.can_draft for engine in engines] == [False, False, True]
    assert had_pool == [False, False]
