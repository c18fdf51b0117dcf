import json
import tracemalloc

import pytest

from tidar_jax.serving.apis import response_store
from tidar_jax.serving.apis.response_store import ResponseStore

ADA, BOB = ("ada", ""), ("bob", "")


def put(store, caller, name, *texts):
    return store.put(
        caller, {"id": name, "output": [{"id": name}]}, [json.dumps({"text": t}) for t in texts]
    )


def test_a_conversation_s_turns_are_kept_once():
    store, turns = ResponseStore(500_000), [str(turn) * 1000 for turn in range(10, 60)]
    for count in range(1, 51):  # apart, these would take 2.5 MB
        put(store, ADA, f"r{count}", *turns[:count])
    assert store.conversation(ADA, "r2") == [{"text": turns[0]}, {"text": turns[1]}, {"id": "r2"}]
    assert all(store.delete(ADA, f"r{count}") for count in range(1, 50))
    assert len(store.conversation(ADA, "r50")) == 51
    assert store.delete(ADA, "r50") and store.size == 0


def test_the_least_recently_used_goes_first():
    store = ResponseStore(50_000)
    for name in "abcde":
        put(store, ADA, name, name * 9500)
        assert store.response(ADA, "a")
    assert [name for name in "abcde" if store.response(ADA, name)] == ["a", "c", "d", "e"]
    assert not put(store, ADA, "large", "f" * 13_000) and store.response(ADA, "c")


def test_a_flood_evicts_only_its_own_sender_whatever_its_salts():
    store = ResponseStore(100_000)
    for at in range(10):
        put(store, ADA, f"a{at}", str(at) * 3000)
    for at in range(300):
        put(store, ("bob", str(at % 100)), f"b{at}", str(at) * 500)
    assert all(store.response(ADA, f"a{at}") for at in range(10))
    assert not store.response(BOB, "a0") and not store.delete(BOB, "a0")
    assert 90_000 < store.size <= 100_000


def test_a_store_full_of_small_callers_takes_a_new_conversation(monkeypatch):
    store = ResponseStore(100_000)
    for at in range(60):
        put(store, ("ada", str(at)), f"a{at}", "a")
    assert put(store, ADA, "first", "b" * 9000) and store.response(ADA, "first")
    monkeypatch.setattr(response_store, "STALE_SECONDS", 0)
    put(store, ADA, "second", "c" * 9000)
    assert store.response(ADA, "first") and store.response(ADA, "second") and store.size <= 100_000


@pytest.mark.parametrize("idle", [lambda at: (str(at), ""), lambda at: (ADA[0], str(at))])
def test_callers_that_came_once_go_before_a_conversation_in_use(idle):
    store = ResponseStore(100_000)
    for at in range(200):
        put(store, idle(at), f"once{at}", "a")
        if at > 100:
            assert at == 101 or store.response(ADA, f"turn{at - 1}")
            put(store, ADA, f"turn{at}", "b" * 3000)


def test_the_limit_is_on_real_memory():
    store = ResponseStore(100_000)
    tracemalloc.start()
    try:
        for at in range(150):
            put(store, (f"{at % 50:064}", ""), f"resp_{at}", str(at), "é" * 2 * at)
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    assert 50_000 < sum(trace.size for trace in snapshot.traces) < 110_000
