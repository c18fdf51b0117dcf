"""A new engine continues from what an earlier one stored, with the bits of a fresh prefill."""

import dataclasses
import errno
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests import dspark
from tests.drafters import test_pointer
from tests.drafters.test_mtp import checkpoint, without_lookup
from tests.engine.test_windows import models, random_text
from tests.hybrids import hybrid
from tests.support import random_params
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import one_request
from tidar_jax.engine.prompt_cache import loader, saver
from tidar_jax.engine.prompt_cache.cache import PromptCache
from tidar_jax.engine.prompt_cache.folder import PromptFolder, units_in
from tidar_jax.engine.prompt_cache.identity import identity_of
from tidar_jax.engine.running.shapes import EngineSizes

PROMPT = random_text(200)
AR = {"mode": "ar", "max_new_tokens": 12, "ignore_eos": True}
DRAFTING = AR | {"mode": "tidar", "layout": "linear", "draft_len": 4}


@pytest.fixture
def model():
    """Two groups of sliding windows, and one of full attention."""
    return models(40, 512)[1]


def started(model, folder, limit=1 << 30, **sizes):
    """Its pool is full of NaN, so a unit that is used without being loaded spoils the text."""
    cache = folder and PromptCache(PromptFolder(folder, limit), model)
    sizes = {"max_rows": 2, "token_budget": 32, "cache_tokens": 512} | sizes
    engine = tidar_jax.Engine(model, **sizes, prompt_cache=cache)
    engine.sizes.buckets, engine.sizes.draft_rows = [32], [2]  # so that few programs compile
    state = engine.runner.state
    spoiled = jax.tree.map(
        lambda x: jnp.array(np.full(x.nbytes, 255, "u1").view(x.dtype).reshape(x.shape)), state.pool
    )
    engine.runner.state = state.replace(pool=spoiled)
    return engine


def submit(engine, prompt, client="", **options):
    request = one_request(engine.model, prompt, DecodeOptions(**AR | options))
    return engine.submit(dataclasses.replace(request, client=client))


def drain(engine):
    done = {}
    while engine.busy:
        done |= {request: chunk.completion for request, chunk in engine.step()}
    return done


def ask(engine, prompt=PROMPT, **options):
    request = submit(engine, prompt, **options)
    completion = drain(engine)[request]
    engine.flush()
    assert not completion.error
    return completion


def stored_files(folder):
    """The most recently used first."""
    found = units_in(PromptFolder(folder, 0).path)
    return [path for path, _ in sorted(found, key=lambda unit: -unit[1].st_mtime_ns)]


def test_a_prompt_a_fork_of_it_and_its_next_turn_are_found_after_a_restart(model, tmp_path):
    first = ask(started(model, tmp_path))
    assert first.cached_tokens == 0
    fork, turn = PROMPT[:100] + random_text(20, 1), PROMPT + first.token_ids + [1, 2]
    for prompt, cached in ((PROMPT, 192), (fork, 96), (turn, 208)):
        engine = started(model, tmp_path)
        again = ask(engine, prompt)
        assert again.cached_tokens == cached and not engine.scheduler.memory.held
        assert engine.scheduler.counts["prefilled"] == len(prompt) - 1 - cached
        assert again.token_ids == ask(started(model, None), prompt).token_ids


def test_it_is_kept_by_caller_and_its_files_name_none(model, tmp_path):
    caller = {"client": "sesame", "cache_salt": "pepper"}
    ask(started(model, tmp_path), **caller)
    written = b"".join(path.name.encode() + path.read_bytes() for path in stored_files(tmp_path))
    assert b"sesame" not in written and b"pepper" not in written
    for change in ({"client": "other"}, {"cache_salt": "other"}, {"reuse_cache": False}, {}):
        found = ask(started(model, tmp_path), **caller | change).cached_tokens
        assert found == (0 if change else 192)

    ask(started(model, tmp_path / "other"), **caller)
    names = [{path.name for path in stored_files(one)} for one in (tmp_path, tmp_path / "other")]
    assert names[1] and not names[0] & names[1]


def test_any_weight_and_any_setting_of_the_arithmetic_changes_the_identity():
    params = random_params(models(40, 512)[0].drafter)
    model = tidar_jax.Model(params, None, True, "a path", "one fingerprint")
    arrays, structure = jax.tree.flatten(params.weights["backbone"])

    def with_params(**changes):
        return dataclasses.replace(model, params=params.replace(**changes))

    def with_one_bit_changed(at):
        (edited := np.array(arrays[at])).view(np.uint32).flat[-2] ^= 1
        backbone = jax.tree.unflatten(structure, [*arrays[:at], edited, *arrays[at + 1 :]])
        return with_params(weights=params.weights | {"backbone": backbone})

    others = [with_one_bit_changed(at) for at in range(len(arrays))]
    others += [model.with_config(norm_eps=1e-3), dataclasses.replace(model, compute_path="other")]
    for change in (
        {"dtype": jnp.bfloat16},
        {"half_cache": True},
        {"int8_cache": True},
        {"cpu_kernels": True},
    ):
        others.append(with_params(module=params.module.clone(**change)))
    assert len({identity_of(other) for other in [model, *others]}) == 1 + len(others)
    assert identity_of(model.with_config(context_len=48)) == identity_of(model)


def test_damage_shortens_the_prefix_and_is_mended(model, tmp_path):
    expected = ask(started(model, tmp_path)).token_ids
    for path in stored_files(tmp_path)[3 * 5 : 3 * 6]:  # the sixth page of each group
        path.write_bytes(path.read_bytes()[:-4] + b"\xff\xff\xff\x7f")
    after_damage = ask(started(model, tmp_path))
    assert (after_damage.cached_tokens, after_damage.token_ids) == (80, expected)
    assert ask(started(model, tmp_path)).cached_tokens == 192


def test_a_prefix_in_the_pool_is_stored_again_if_the_folder_has_lost_it(model, tmp_path):
    ask(engine := started(model, tmp_path))
    for path in list(PromptFolder(tmp_path, 0).path.iterdir()):
        path.unlink()
    assert ask(engine).cached_tokens == ask(started(model, tmp_path)).cached_tokens == 192


def test_a_small_folder_keeps_the_start_of_the_latest_text(model, tmp_path):
    engine, other = started(model, tmp_path, 100_000), random_text(200, 1)
    ask(engine), ask(engine, other)
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) <= 100_000
    assert 0 < ask(started(model, tmp_path), other).cached_tokens < 192
    assert ask(started(model, tmp_path)).cached_tokens == 0


def test_a_limit_on_finished_texts_yields_to_long_ones(model, tmp_path):
    engine = started(model, None, idle_tokens=64)
    for seed in range(10):
        ask(engine, random_text(30, seed))
    assert engine.scheduler.memory.allocators["attention"]._touched < 3 * 10
    assert [ask(engine, random_text(150, seed)).cached_tokens for seed in (20, 21, 20)] == [
        0,
        0,
        144,
    ]

    ask(started(model, tmp_path))
    engine = started(model, tmp_path)
    engine.scheduler.memory.limit_idle(2)
    assert ask(engine).cached_tokens == 192


def test_a_full_disk_is_reported_once_and_loses_no_reply(model, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, engine, warnings = ask(started(model, None)).token_ids, started(model, tmp_path), []
    ask(engine, random_text(40, 1))
    with monkeypatch.context() as patch:
        patch.setattr(
            "tidar_jax.engine.prompt_cache.cache.log.warning", lambda *a: warnings.append(a)
        )
        patch.setattr(PromptFolder, "_replace", fail)
        assert ask(engine).token_ids == expected and len(warnings) == 1
    ask(engine)
    assert ask(started(model, tmp_path)).cached_tokens == 192


def test_a_disk_that_hangs_delays_no_other_caller_and_fills_no_memory(model, tmp_path, monkeypatch):
    expected, may_go = ask(started(model, tmp_path)).token_ids, threading.Event()
    monkeypatch.setattr(PromptFolder, "read_into", lambda *_: may_go.wait(60) and False)
    monkeypatch.setattr(PromptFolder, "write", lambda *_: may_go.wait(60) and None)
    monkeypatch.setattr(saver, "MAX_COPIED_BYTES", 5000)
    try:
        engine = started(model, tmp_path)
        loading, other = submit(engine, PROMPT), submit(engine, PROMPT, client="other")
        while not (done := [chunk.completion for _, chunk in engine.step() if chunk.completion]):
            pass
        assert done[0].token_ids == expected and other.reply_len and not loading.reply_len
        assert sum(size for _, size in engine._disk.saver._jobs) < 10_000
        monkeypatch.setattr(loader, "PATIENCE_SECONDS", 0.0)
        assert drain(engine)[loading].token_ids == expected
        monkeypatch.setattr(saver, "MAX_JOBS", jobs := len(engine._disk.saver._jobs))
        again = submit(engine, PROMPT)
        assert drain(engine)[again].cached_tokens and len(engine._disk.saver._jobs) == jobs
    finally:
        may_go.set()


def test_an_abort_during_the_load_leaves_the_prefix_to_the_next_request(model, tmp_path):
    expected, engine = ask(started(model, tmp_path)).token_ids, started(model, tmp_path)
    first, second = submit(engine, PROMPT), submit(engine, PROMPT)
    engine.step()
    engine.abort(first)
    done = drain(engine)[second]
    assert (done.cached_tokens, done.token_ids) == (192, expected)


@pytest.mark.thorough
def test_a_hybrid_continues_from_a_stored_state_and_never_from_pages_alone(tmp_path):
    model = hybrid("delta")[1].with_config(context_len=1792)
    prompt, start = random_text(1750), lambda folder: started(model, folder, cache_tokens=2048)
    ask(start(tmp_path), prompt)
    for length, cached in ((1750, 1728), (1700, 1536), (1100, 1024), (300, 0)):
        again = ask(start(tmp_path), prompt[:length])
        assert again.cached_tokens == cached
        assert again.token_ids == ask(start(None), prompt[:length]).token_ids

    states = [path for path in stored_files(tmp_path) if path.stat().st_size > 10_000]
    assert 0 < len(states) < 10
    for path in states:
        path.unlink()
    assert ask(start(tmp_path), prompt).cached_tokens == 0


@pytest.mark.slow
def test_an_int8_cache_is_stored_beside_a_full_one(drafter_run, drafter_model, tmp_path):
    narrow = tidar_jax.load(drafter_run, dtype="float32", kv_cache_dtype="int8")
    ask(started(drafter_model, tmp_path))
    cold, warm = (ask(started(narrow, tmp_path), logprobs=1) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 192) and cold.logprobs == warm.logprobs


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dspark", "pointer", "prediction head"])
def test_a_drafter_finds_its_own_stores_and_not_another_drafters(kind, tmp_path, monkeypatch):
    if kind == "dspark":
        model = dspark.placed(dspark.stored())
    elif kind == "pointer":
        model = dspark.placed(test_pointer.stored())
        monkeypatch.setattr(EngineSizes, "runs_bursts", False)  # which would hide the drafts
    else:  # a hybrid
        model = without_lookup(checkpoint("qwen3_5", tmp_path))
    model, prompt, drafts = model.with_config(context_len=128), PROMPT[:75], []

    def ask_for_drafts(model):
        engine = started(model, tmp_path)
        submit(engine, prompt, **DRAFTING)
        drafts.append([])
        draft = engine.runner.draft

        def recording(*arguments):  # a pointer's store affects the drafts, and not their states
            drafts[-1].append(np.asarray((made := draft(*arguments)).probability[0]).tobytes())
            return made

        engine.runner.draft = recording if kind == "pointer" else draft
        while engine.busy:
            chunks = engine.step()
            drafts[-1].append(np.asarray(engine.runner.state.draft_states[0, :3]).tobytes())
        engine.flush()
        return chunks[-1][1].completion

    cold, warm = ask_for_drafts(model), ask_for_drafts(model)
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 64) and cold.token_ids == warm.token_ids
    assert len(set(drafts[0])) > 2 and set(drafts[0]) == set(drafts[1])

    weights = model.params.weights
    taught = jax.tree.map(
        lambda x: x * 1.5 if x.ndim == 1 or x.dtype == "float16" else x, weights["drafter"]
    )
    params = model.params.replace(weights=weights | {"drafter": taught})
    other = ask_for_drafts(dataclasses.replace(model, params=params))
    assert (other.cached_tokens, other.token_ids) == (0, cold.token_ids)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["windows", "hybrid"])
def test_crowds_that_preempt_and_restart_write_what_each_writes_alone(kind, model, tmp_path):
    model = model if kind == "windows" else hybrid("mamba")[1]
    rng, texts, cached = np.random.default_rng(0), [PROMPT, random_text(260, 1)], 0
    for restart in range(4):
        engine, asked = started(model, tmp_path, 600_000, cache_tokens=384), {}
        for number in range(12):
            prompt = texts[rng.integers(len(texts))][: rng.integers(1, 260)]
            prompt += random_text(number + 1, restart)
            options = {"max_new_tokens": int(rng.integers(1, 30)), "client": "abc"[number % 3]}
            options |= {"guidance_scale": 1.5} if len(prompt) < 150 and number % 4 == 0 else {}
            asked[submit(engine, prompt, **options)] = prompt, options
        done, alone = drain(engine), started(model, None, cache_tokens=384)
        engine.flush()
        cached += done[next(iter(asked))].cached_tokens
        for request, (prompt, options) in asked.items():
            assert done[request].token_ids == ask(alone, prompt, **options).token_ids
            texts.append(prompt + done[request].token_ids)
        assert not engine.scheduler.memory.held
    assert cached
