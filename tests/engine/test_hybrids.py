"""Hybrids in the engine: no rejected draft, abort, preemption or other row reaches a state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.engine.test_windows import assert_greedy, random_text
from tests.hybrids import hybrid
from tests.support import causal_logits, padded
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.engine.scheduling.states import SAVE_INTERVAL
from tidar_jax.model.cache.spec import RECURRENT

DRAFTER = Adapters(4, entry_layer=2, adapter_rank=2, lookup_match=1)
PLANS = [{"mode": "ar"}, {"layout": "linear", "draft_len": 4}, {"layout": "tree", "draft_len": 8}]
SYSTEM = random_text(150)


@functools.partial(jax.jit, donate_argnums=0)
def with_nan(store, free):
    return jax.tree.map(lambda array: jnp.where(free[:, None, None], jnp.nan, array), store)


def step_and_spoil(engine):
    """Each slot turns to NaN as soon as it is neither held nor published."""
    chunks = engine.step()
    allocator, state = engine.scheduler.memory.allocators[RECURRENT], engine.runner.state
    free = np.ones(allocator.count, bool)
    free[[*allocator.holders, *allocator._keys]] = False
    pool = state.pool | {RECURRENT: with_nan(state.pool[RECURRENT], free)}
    engine.runner.state = state.replace(pool=pool)
    return chunks


def run(engine, prompt, **options):
    chunks = []
    engine.add(prompt, **options)
    while engine.busy:
        chunks += step_and_spoil(engine)
    return chunks[-1][1].completion


def small_engine(model, **options):
    engine = tidar_jax.Engine(model, max_rows=4, token_budget=32, **options)
    engine.sizes.buckets, engine.sizes.draft_rows = [32], [4]  # so that few programs compile
    return engine


def soak(model, count, seed):
    rng, engine = np.random.default_rng(seed), small_engine(model, cache_tokens=640)
    waiting, asked, done, most_tokens = list(range(count)), {}, {}, 0
    while waiting or engine.busy:
        if waiting and rng.random() < 0.15:
            number = waiting.pop()
            earlier = [SYSTEM, [], *(asked[r][0] + done[r].token_ids for r in done)]
            prompt = earlier[rng.integers(len(earlier))][:260] + random_text(
                number % 40 + 1, number
            )
            options = {"max_new_tokens": int(rng.integers(1, 150)), "seed": number}
            options |= {"temperature": [0.0, 0.05][number % 2], "reuse_cache": number % 5 > 0}
            options |= {"guidance_scale": 1.5} if number % 7 == 3 else {}
            asked[engine.add(prompt, **options, **PLANS[number % 3])] = prompt, options
        if rng.random() < 0.01 and (running := list(engine.scheduler.running)):
            engine.abort(running[rng.integers(len(running))])
        if rng.random() < 0.05:
            engine.stepper.looks_ahead = not engine.stepper.looks_ahead
        for request, chunk in step_and_spoil(engine) if engine.busy else ():
            most_tokens = max(most_tokens, len(chunk.token_ids))
            done |= {request: chunk.completion} if chunk.completion else {}
    counts = engine.scheduler.counts
    assert counts["preempted"] and counts["reused"] and most_tokens > 2
    assert count / 2 < len(done) < count and not engine.scheduler.memory.held

    for request, completion in done.items():
        prompt, options = asked[request]
        alone = run(engine, prompt, **options | {"reuse_cache": False, "mode": "ar"})
        assert completion.token_ids == alone.token_ids


@pytest.mark.thorough
def test_in_a_crowd_with_aborts_and_preemption_every_text_equals_ar_alone():
    soak(hybrid("delta", drafter=DRAFTER)[1], 30, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "count"), [("delta", 200), ("mamba", 40), ("convolution", 40)])
def test_the_same_in_a_longer_soak_and_for_each_mixer(kind, count):
    soak(hybrid(kind, drafter=DRAFTER)[1], count, seed=1)


@pytest.mark.slow
def test_the_same_in_bfloat16_without_the_cpu_kernels():
    soak(hybrid("tiled", False, jnp.bfloat16, DRAFTER)[1], 30, seed=0)


@pytest.mark.default_path
@pytest.mark.thorough
def test_a_second_turn_and_a_shared_system_prompt_start_from_a_saved_state():
    plain, model = hybrid("delta")
    engine = tidar_jax.Engine(model)
    first = SYSTEM + random_text(20, 1)
    history = first + run(engine, first, max_new_tokens=100).token_ids
    for known in (history, SYSTEM):
        prompt = known + random_text(10, 2)
        completion = run(engine, prompt, max_new_tokens=20)
        assert len(known) - 1 - SAVE_INTERVAL <= completion.cached_tokens <= len(known)
        logits = causal_logits(plain, np.resize(prompt + completion.token_ids, 320))
        assert_greedy(logits, prompt, completion.token_ids)


@pytest.mark.thorough
def test_prompt_log_probabilities():
    plain, model = hybrid("delta")
    scored = run(small_engine(model), SYSTEM, max_new_tokens=1, prompt_logprobs=0)
    logprobs = jax.nn.log_softmax(causal_logits(plain, np.array(SYSTEM)))
    expected = logprobs[np.arange(len(SYSTEM) - 1), np.array(SYSTEM[1:])]
    found = [token.logprob for token in scored.prompt_logprobs[1:]]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["quadratic", "tree"])
def test_decode_tokens(layout):
    plain, _ = hybrid("mamba", False, drafter=DRAFTER)
    prompts, settings = [SYSTEM[:70], [3], SYSTEM[:5]], tidar_jax.Settings.create(3)
    options = {"output_len": 40, "draft_len": 6, "layout": layout}
    replies, _, steps = tidar_jax.decode_tokens(plain, *padded(prompts, 70), settings, **options)
    for prompt, reply in zip(prompts, replies.tolist(), strict=True):
        assert_greedy(causal_logits(plain, np.resize(prompt + reply, 110)), prompt, reply)
    assert steps.min() < 39
