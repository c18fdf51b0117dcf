"""A request's result never depends on its neighbours, on when it came, or on the cache's size."""

import dataclasses

import numpy as np
import pytest

import tidar_jax
from tests.support import story_prompts, traces
from tidar_jax import decode
from tidar_jax.decoding.prefill import chunk_len
from tidar_jax.engine import batch, runtime, shapes
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.requests import make_request
from tidar_jax.engine.scheduler import CHUNKS_BETWEEN_LIVE_STEPS, Scheduler
from tidar_jax.engine.warming import warming

MODES = {
    "ar": {"mode": "ar"},
    "tidar": {"draft_len": 3},
    "tree": {"draft_len": 4, "layout": "tree"},
    "rejection": {"draft_len": 3, "verify": "rejection"},
    "diffusion": {"mode": "diffusion", "block_len": 4, "entropy_bound": 7},
}


@pytest.fixture(scope="module")
def endless(smoke_run):
    return tidar_jax.load(smoke_run, dtype="float32").with_config(end_tokens=())


def submit(scheduler, key, prompt, seed=0, **options):
    scheduler.submit(key, make_request(scheduler.model, prompt, DecodeOptions(**options), seed))


def drain(scheduler):
    done = {}
    while scheduler.busy:
        done |= {key: chunk.completion for key, chunk in scheduler.advance() if chunk.completion}
    return done


def alone(model, prompt, seed=0, **options):
    return decode(model, [prompt], **options | {"seed": seed, "reuse_cache": False})[0]


@pytest.mark.parametrize("mode", MODES)
def test_a_short_prompt_beside_a_long_one_gives_what_it_gives_alone(endless, mode):
    _, long, short = story_prompts(endless, 3)
    options = MODES[mode] | {"temperature": 0.8, "max_new_tokens": 21}
    requests = [(short, options), (long * 8, options), (short, options | {"guidance_scale": 2})]
    scheduler = Scheduler(endless)
    for key, (prompt, own) in enumerate(requests):
        submit(scheduler, key, prompt, **own)
    expected = [alone(endless, prompt, **own) for prompt, own in requests]
    assert drain(scheduler) == dict(enumerate(expected))
    assert expected[0] != expected[2]


@pytest.mark.parametrize("mode", ["rejection", "diffusion"])
def test_a_late_arrival_takes_no_draft_from_the_row_that_was_free(endless, mode):
    prompts, options = story_prompts(endless, 4), MODES[mode] | {"temperature": 2}
    for turns in range(1, 6):
        scheduler = Scheduler(endless, live=True)
        for key in range(3):
            submit(scheduler, key, prompts[key], max_new_tokens=40, **options)
        for _ in range(1 + turns):
            scheduler.advance()
        late = {"seed": turns, "max_new_tokens": 8, **options}
        submit(scheduler, "late", prompts[3], **late)
        assert drain(scheduler)["late"] == alone(endless, prompts[3], **late)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("ending", ["limit", "stop string", "cancelled"])
def test_going_on_from_the_middle_of_a_block_equals_a_fresh_prefill(endless, mode, ending):
    model, prompt = dataclasses.replace(endless), story_prompts(endless, 3)[2]
    options = MODES[mode] | {"temperature": 0.8, "max_new_tokens": 16}
    reply = alone(model, prompt, **options).token_ids
    for count in range(5, 9):
        scheduler, said = Scheduler(model, live=ending == "cancelled"), []
        first = {
            "limit": {"max_new_tokens": count},
            "stop string": {"stop": model.tokenizer.decode(reply[:count])},
        }.get(ending, {})
        submit(scheduler, "first", prompt, **options | first)
        while len(said) < count and scheduler.busy:
            said += [token for _, chunk in scheduler.advance() for token in chunk.token_ids]
        scheduler.cancel("first")
        assert said[:count] == reply[:count]

        turn = [*prompt, *reply[:count], 7, 8, 9]
        scheduler.tokens.clear()
        submit(scheduler, "next", turn, **options)
        assert drain(scheduler) == {"next": alone(model, turn, **options)}
        assert scheduler.tokens["reused"] >= len(prompt) + count - 4


def random_request(rng, prompts):
    prompt = prompts[rng.integers(len(prompts))] * int(rng.choice([1, 1, 2]))
    choices = {
        "temperature": [0, 0.7, 1.5],
        "top_k": [None, None, 5],
        "top_p": [None, None, 0.8],
        "stop": [None, ".", [" the", "a "]],
        "guidance_scale": [1, 1, 1, 1.5],
        "negative_prompt": [None, prompts[1]],
        "logprobs": [None, None, 2],
    }
    options = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    return prompt, options | {"max_new_tokens": int(rng.integers(1, 40))}


@pytest.fixture(scope="module")
def warmed(drafter_model):
    """A model with two sizes of cache, and all that four rows of it can need."""
    model = drafter_model.with_config(context_len=112)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shapes, "MIN_CAPACITY", 64)
        for mode in ("tidar", "ar"):
            list(warming(Scheduler(model, max_rows=4), DecodeOptions(mode=mode)))
    return model


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), 1, 2, 3])
@pytest.mark.thorough
def test_random_schedules_equal_ar_one_at_a_time_and_compile_nothing(warmed, seed, monkeypatch):
    monkeypatch.setattr(shapes, "MIN_CAPACITY", 64)
    rng, prompts = np.random.default_rng(seed), story_prompts(warmed, 12)
    requests = [random_request(rng, prompts) for _ in range(200 if seed == 0 else 40)]
    scheduler = Scheduler(warmed, live=seed % 2 == 0, max_rows=4)
    coming, texts, done, cancelled = list(enumerate(requests)), {}, {}, set()
    crowding = 1 if scheduler.live else 4  # its turns are longer
    with traces() as compiled:
        while coming or scheduler.busy:
            for _ in range(min(rng.poisson(0.3 * crowding), len(coming))):
                key, (prompt, options) = coming.pop(0)
                mode = rng.choice(["tidar", "tidar", "ar"]).item()
                submit(scheduler, key, prompt, seed=key, mode=mode, **options)
                texts[key] = ""
            running = sorted(texts.keys() - done.keys() - cancelled)
            if running and rng.random() < 0.1 * crowding:
                cancelled.add(key := int(rng.choice(running)))
                scheduler.cancel(key)
            for key, chunk in scheduler.advance():
                assert key not in cancelled and key not in done
                texts[key] += chunk.text
                done |= {key: chunk.completion} if chunk.completion else {}
            assert scheduler.rows_in_use <= 4
    assert not compiled and cancelled and len(done) + len(cancelled) == len(requests)

    assert len({plan for plan, _ in warmed.compiled}) > 2  # the plan changes with the rows

    for key, (prompt, options) in enumerate(requests):
        expected = alone(warmed, prompt, seed=key, mode="ar", **options)
        if key in cancelled:
            assert expected.text.startswith(texts[key])
        else:
            assert texts[key] == done[key].text == expected.text
            assert done[key].token_ids == expected.token_ids
            assert done[key].finish_reason == expected.finish_reason


def test_a_long_prompt_does_not_stall_a_running_reply(endless):
    scheduler, (short, long) = Scheduler(endless, live=True), story_prompts(endless, 2)
    submit(scheduler, "running", short, mode="ar")
    scheduler.advance()
    submit(scheduler, "long", long * 10, mode="ar", reuse_cache=False)
    turns = 0
    while scheduler.queued:
        scheduler.tokens.clear()
        assert "running" in dict(scheduler.advance())
        assert scheduler.tokens["prefilled"] <= CHUNKS_BETWEEN_LIVE_STEPS * chunk_len(
            endless.params
        )
        turns += 1
    assert turns > 2


def test_a_row_is_refilled_as_soon_as_it_ends(endless):
    scheduler = Scheduler(endless, max_rows=2)
    for key, length in enumerate([30, 5, 5, 5, 5, 5]):
        submit(scheduler, key, [key + 1], mode="ar", max_new_tokens=length)
    assert list(drain(scheduler))[:4] == [1, 2, 3, 4]


@pytest.mark.parametrize(("worth", "widths"), [(10**11, {4}), (1, {4, 1})])
def test_a_last_row_gets_a_narrow_step_once_that_is_worth_compiling(
    endless, monkeypatch, worth, widths
):
    monkeypatch.setattr(batch, "WORTH_COMPILING", worth)
    monkeypatch.setattr(runtime, "on_cpu", lambda: True)
    model = dataclasses.replace(endless)
    scheduler = Scheduler(model)
    for key, length in enumerate([90, 5, 5, 5]):
        submit(scheduler, key, [key + 1], mode="ar", max_new_tokens=length)
    assert drain(scheduler)[0] == alone(endless, [1], mode="ar", max_new_tokens=90)
    assert {rows for _, (rows, _) in model.compiled} == widths


def test_cache_policies_differ_in_size_alone(endless, monkeypatch):
    monkeypatch.setattr(shapes, "MIN_CAPACITY", 32)
    replies, sizes = [], {}
    for policy in ("bucketed", "exact", "full"):
        model = dataclasses.replace(endless)
        replies.append(alone(model, [1, 2, 3], mode="ar", max_new_tokens=40, cache=policy))
        sizes[policy] = sorted(capacity for _, (_, capacity) in model.compiled)
        assert bool(model.cache_shapes) == (policy != "exact")  # it has too many to prepare for
    assert sizes == {"bucketed": [32, 64], "exact": [48], "full": [576]}
    assert replies[0] == replies[1] == replies[2]
