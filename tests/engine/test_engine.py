"""A request's result never depends on its neighbours, on when it came, or on the pool's size."""

import concurrent.futures
import dataclasses
import functools
import gc
import weakref

import jaxtyping
import numpy as np
import pytest

import tidar_jax
from tests.support import story_prompts, traces
from tidar_jax import Engine, decode, stream
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.running import programs
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.engine.shared import shared_engine
from tidar_jax.kernels.paged import PAGE_SIZE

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


def drain(engine):
    done = {}
    while engine.busy:
        done |= {request: chunk.completion for request, chunk in engine.step() if chunk.completion}
    return done


def alone(model, prompt, seed=0, **options):
    return decode(model, [prompt], **options | {"seed": seed, "reuse_cache": False})[0]


def same(first, second):
    return first == second and first.steps == second.steps


@pytest.mark.slow
def test_every_mode_beside_every_other_gives_what_it_gives_alone(endless):
    _, long, short = story_prompts(endless, 3)
    engine, asked = Engine(endless), {}
    for mode in MODES.values():
        options = mode | {"temperature": 0.8, "max_new_tokens": 21, "seed": 0}
        for prompt, more in [(short, {}), (long * 8, {}), (short, {"guidance_scale": 2})]:
            asked[engine.add(prompt, **options | more)] = (prompt, options | more)
            engine.step()  # so that each arrives while others are under way
    done = drain(engine)
    expected = [alone(endless, prompt, **options) for prompt, options in asked.values()]
    assert all(same(done[request], reply) for request, reply in zip(asked, expected, strict=True))
    assert expected[0] != expected[2]


@pytest.mark.slow
@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_pool_of_a_quarter_of_the_load_gives_the_same_text(endless, looks_ahead):
    prompts, engine = story_prompts(endless, 10), Engine(endless, cache_tokens=256)
    engine.stepper.looks_ahead = looks_ahead
    options = {"temperature": 1.5, "max_new_tokens": 100, "seed": 0}
    asked = [(p, options | mode) for p, mode in zip(prompts, 2 * [*MODES.values()], strict=True)]
    asked[3][1]["guidance_scale"] = 2
    assert sum(len(prompt) + 100 for prompt, _ in asked) > 4 * 256
    requests = [engine.add(prompt, **chosen) for prompt, chosen in asked]
    done = drain(engine)
    assert engine.scheduler.counts["preempted"] >= 8 and not engine.scheduler.memory.held
    for request, (prompt, chosen) in zip(requests, asked, strict=True):
        assert same(done[request], alone(endless, prompt, **chosen)), chosen


@pytest.mark.thorough
def test_a_pool_of_a_given_size_bounds_a_request(endless):
    engine = Engine(endless, cache_tokens=256)
    with pytest.raises(ValueError, match="raise cache_tokens"):
        engine.add([1] * 300)
    expected = alone(endless, [1] * 200, mode="ar", max_new_tokens=55)
    for mode in ("ar", "tidar", "tree"):
        engine.add([1] * 200, **MODES[mode])
        assert list(drain(engine).values()) == [expected]


@pytest.mark.slow
def test_a_pool_of_the_default_size_grows_for_a_text_that_outgrows_it(endless, monkeypatch):
    options = {"temperature": 1.5, "max_new_tokens": 200, "seed": 0, **MODES["rejection"]}
    expected = alone(endless, [1, 2] * 40, **options)
    monkeypatch.setattr(runtime, "cache_budget", lambda _: 16 * PAGE_SIZE * 512)
    engine = Engine(endless)
    assert engine.scheduler.memory.pages == 16
    request = engine.add([1, 2] * 40, **options)
    assert same(drain(engine)[request], expected) and engine.scheduler.memory.pages == 32


def test_requests_that_share_a_system_prompt_compute_it_once(endless):
    _, system, *questions = story_prompts(endless, 18)
    prompts = [system * 8 + [100 + index] + question for index, question in enumerate(questions)]
    engine = Engine(endless)
    requests = [engine.add(prompt, max_new_tokens=8, mode="ar") for prompt in prompts]
    done = drain(engine)
    assert [done[request].cached_tokens for request in requests] == [0] + [320] * 15
    assert engine.scheduler.counts["prefilled"] == sum(map(len, prompts)) - 16 - 15 * 320
    expected = decode(endless, prompts, max_new_tokens=8, mode="ar", reuse_cache=False)
    assert [done[request] for request in requests] == expected
    assert not any(reply.cached_tokens for reply in expected)


def test_pages_are_shared_only_under_one_salt(endless):
    engine = Engine(endless)

    def cached(*salts):
        options = {"max_new_tokens": 2, "mode": "ar"}
        requests = [engine.add([5] * 100, **options, cache_salt=salt) for salt in salts]
        engine.step()
        started = len(engine.scheduler.running)  # waiting for another's pages would leak too
        done = drain(engine)
        return started, [done[request].cached_tokens for request in requests]

    assert cached("a", "b", None) == (3, [0, 0, 0])
    assert cached("a", "c", None) == (3, [96, 0, 96])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "ending",
    ["aborted", *(pytest.param(e, marks=pytest.mark.slow) for e in ("limit", "stop string"))],
)
@pytest.mark.thorough
def test_continuing_from_the_middle_of_a_block_equals_a_fresh_prefill(endless, mode, ending):
    """The first turn ends about where a page does, so that page has held drafts."""
    prompt, options = (
        story_prompts(endless, 2)[1][:26],
        MODES[mode] | {"temperature": 0.8, "seed": 0},
    )
    reply = alone(endless, prompt, max_new_tokens=16, **options).token_ids
    for count in range(5, 12):
        engine, said = Engine(endless), []
        first = {
            "limit": {"max_new_tokens": count},
            "stop string": {"stop": endless.tokenizer.decode(reply[:count])},
        }.get(ending, {})
        request = engine.add(prompt, **options | first)
        while len(said) < count and engine.busy:
            said += [token for _, chunk in engine.step() for token in chunk.token_ids]
        engine.abort(request)
        assert said[:count] == reply[: len(said[:count])] and not engine.scheduler.memory.held

        turn = [*prompt, *reply[:count], 7, 8, 9]
        engine.add(turn, max_new_tokens=16, **options)
        [second] = drain(engine).values()
        assert second == alone(endless, turn, max_new_tokens=16, **options)
        assert second.cached_tokens >= (32 if len(said[:count]) == 11 else 16)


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


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (0, 2))])
@pytest.mark.thorough
def test_random_schedules_equal_ar_one_at_a_time_and_compile_nothing(drafter_model, seed):
    model = drafter_model.with_config(context_len=112)
    rng, prompts = np.random.default_rng(seed), story_prompts(model, 12)
    requests = [random_request(rng, prompts) for _ in range(400 if seed == 0 else 60)]
    with traces() as warm_up:
        engine = Engine(model, max_rows=4, cache_tokens=288)
        list(engine.warm_up())
        list(engine.warm_up(verify="rejection"))
    assert len(warm_up) <= 15
    engine.stepper.looks_ahead = seed % 2 == 0
    coming, seeds, texts, done, aborted = list(enumerate(requests)), {}, {}, {}, set()
    with traces() as compiled:
        while coming or engine.busy:
            for _ in range(min(rng.poisson(0.3 if len(coming) > 30 else 0.05), len(coming))):
                number, (prompt, options) = coming.pop(0)
                request = engine.add(
                    prompt, seed=number, mode=rng.choice([None, "tidar", "ar"]), **options
                )
                seeds[request], texts[request] = number, ""
            running = [request for request in texts if request not in done.keys() | aborted]
            if running and rng.random() < 0.05:
                aborted.add(request := running[rng.integers(len(running))])
                engine.abort(request)
            for request, chunk in engine.step():
                assert request not in aborted and request not in done
                texts[request] += chunk.text
                done |= {request: chunk.completion} if chunk.completion else {}
            assert engine.scheduler.rows_in_use <= 4
        engine.add(prompts[0], verify="rejection", temperature=1, max_new_tokens=9)
        drain(engine)
    assert not compiled and aborted and len(done) + len(aborted) == len(requests)
    assert any(reply.steps < len(reply.token_ids) - 1 for reply in done.values())

    for request, number in seeds.items():
        expected = alone(model, requests[number][0], seed=number, mode="ar", **requests[number][1])
        if request in aborted:
            assert expected.text.startswith(texts[request])
        else:
            assert texts[request] == done[request].text == expected.text
            assert done[request].token_ids == expected.token_ids
            assert done[request].finish_reason == expected.finish_reason


def test_streams_whose_limits_are_near_the_context_advance_together_beside_a_long_prompt(endless):
    engine = Engine(endless)
    streams = {engine.add([index + 1], mode="ar", max_new_tokens=500) for index in range(8)}
    long, steps = engine.add([1, 2, 3] * 150, mode="ar", max_new_tokens=1), 0
    while long not in (gained := dict(engine.step())):
        assert gained.keys() == streams
        assert engine.scheduler.counts.pop("prefilled") + 8 <= engine.sizes.budget
        steps += 1
    assert steps >= 7


@pytest.mark.bursts
@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "tidar", "guidance_scale": 1.5, "logprobs": 1, "top_k": 9},
        {"verify": "rejection", "draft_len": 3},
        {"mode": "ar"},
    ],
)
def test_bursts_give_the_text_of_single_steps_and_leave_pages_to_share(
    drafter_model, options, monkeypatch
):
    model, prompt = drafter_model.with_config(end_tokens=()), story_prompts(drafter_model, 3)[2]
    options = options | {"temperature": 0.8, "seed": 0, "max_new_tokens": 400}
    with monkeypatch.context() as patch:
        patch.setattr(EngineSizes, "runs_bursts", False)
        *_, last = stream(model, prompt, **options, reuse_cache=False)
    engine, chunks = shared_engine(model).engine, []
    engine.interactive, _ = False, engine.add(prompt, **options)
    while engine.busy:
        chunks.append([chunk for _, chunk in engine.step()])
    reply = chunks[-1][-1].completion
    assert reply.token_ids == last.completion.token_ids and not engine.scheduler.memory.held
    assert (max(map(len, chunks)) > 8) == model.params.module.cpu_kernels
    assert (reply.steps < 350) == (options.get("mode") != "ar")
    turn = [*prompt, *reply.token_ids, 7]
    [second] = decode(model, [turn], mode="ar", max_new_tokens=9)
    assert second.cached_tokens > 384 and second == alone(model, turn, mode="ar", max_new_tokens=9)


def test_a_row_is_refilled_as_soon_as_it_ends(endless):
    engine = Engine(endless, max_rows=2)
    requests = [engine.add([1], mode="ar", max_new_tokens=length) for length in [30, 5, 5, 5, 5]]
    assert list(drain(engine)) == [*requests[1:], requests[0]]


@pytest.mark.bursts
@pytest.mark.thorough
def test_the_pool_is_updated_in_place(endless, monkeypatch):
    engine, sizes = Engine(endless, cache_tokens=1 << 16), []

    def measured(real, *arguments):
        sizes.append(real.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)
        return real(*arguments)

    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)  # lowering passes no arrays
    for name in ("verify", "draft", "burst"):
        monkeypatch.setattr(programs, name, functools.partial(measured, getattr(programs, name)))
    before = engine.runner.state.pool["attention"].arrays[0].unsafe_buffer_pointer()
    for runs_bursts in (False, EngineSizes.runs_bursts):
        monkeypatch.setattr(EngineSizes, "runs_bursts", runs_bursts)
        engine.interactive = False
        engine.add([1, 2, 3], max_new_tokens=3, **MODES["tree"])
        drain(engine)
    assert engine.runner.state.pool["attention"].arrays[0].unsafe_buffer_pointer() == before
    assert max(sizes) < engine.runner.state.pool["attention"].arrays[0].nbytes / 8


def test_threads_and_streams_share_one_engine(endless):
    prompts, options = story_prompts(endless, 6), {"max_new_tokens": 30, "mode": "ar"}
    expected = decode(endless, prompts, **options)
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda p: decode(endless, [p], **options)[0], prompts)) == expected
    streams = [stream(endless, prompt, **options) for prompt in prompts]
    *_, last = zip(*streams, strict=True)
    assert [chunk.completion for chunk in last] == expected

    next(dropped := stream(endless, prompts[0], max_new_tokens=400, mode="ar"))
    del dropped
    decode(endless, [[1]], max_new_tokens=1)
    assert not shared_engine(endless).engine.busy


def test_a_step_that_is_interrupted_does_not_affect_later_calls(endless, monkeypatch):
    expected, real = alone(endless, [1, 2], mode="ar", max_new_tokens=9), programs.verify

    def interrupted(*arguments):
        real(*arguments)  # which consumes the state
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(programs, "verify", interrupted)
        decode(endless, [[1, 2]], mode="ar")
    assert alone(endless, [1, 2], mode="ar", max_new_tokens=9) == expected


def test_a_models_pool_serves_its_next_call_and_is_freed_with_it(endless):
    model = dataclasses.replace(endless)
    replies = [decode(model, [[5] * 40], max_new_tokens=2, mode="ar")[0] for _ in range(2)]
    assert [reply.cached_tokens for reply in replies] == [0, 32]
    engine = weakref.ref(shared_engine(model).engine)
    del model
    gc.collect()
    assert engine() is None


@pytest.mark.slow
@pytest.mark.bursts
def test_a_preempted_request_that_is_left_alone_is_prefilled_again_in_full(joint_model):
    model, engine = joint_model, Engine(joint_model, cache_tokens=256)
    prompt, engine.interactive = story_prompts(model, 2)[1] * 2, False
    options = {"draft_len": 5, "max_new_tokens": 100, "reuse_cache": False, "ignore_eos": True}
    _, young = (engine.add(prompt, **options) for _ in range(2))
    done = drain(engine)
    assert engine.scheduler.counts["preempted"] and done[young] == alone(model, prompt, **options)
