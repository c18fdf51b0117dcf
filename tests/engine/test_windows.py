"""Sliding windows in the engine: old pages are freed, and no page is freed while it is needed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.support import TINY, causal_logits, random_params
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.engine.loading import runtime
from tidar_jax.kernels import native
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model import layout as layouts
from tidar_jax.model.layer import Attention, LayerSpec
from tidar_jax.model.placing import for_decoding

DRAFTING = JointMasks(4, lookup_match=1)
TREE = {"layout": "tree", "draft_len": 8}


@functools.cache
def models(window, context_len, kernels=True):
    """The reference weights, and a model of them with two windowed layers and a full one."""
    specs = tuple(LayerSpec(Attention(size)) for size in (window, None, window))
    config = dataclasses.replace(TINY, layers=3, layer_specs=specs, context_len=context_len)
    plain = random_params(DRAFTING, config)
    module = plain.module.clone(cpu_kernels=kernels and bool(native.instruction_set()))
    params = for_decoding(module, jax.device_get(plain.weights))
    return plain, tidar_jax.Model(params, None, True, "", "")


def random_text(length, seed=0):
    return np.random.default_rng(seed).integers(TINY.vocab_size, size=length).tolist()


def assert_greedy(logits, prompt, reply):
    """Each token of the reply has the highest of these logits, or is within rounding of it."""
    logits = np.asarray(logits)[len(prompt) - 1 :][: len(reply)]
    np.testing.assert_allclose(logits[np.arange(len(reply)), reply], logits.max(-1), atol=1e-4)


@functools.partial(jax.jit, donate_argnums=0)
def with_nan(pool, free):
    return jax.tree.map(lambda array: jnp.where(free[:, None, None], jnp.nan, array), pool)


def finish(engine, spoil=False):
    """Returns the completions, the most pages that one windowed group of a row held, and the most
    tokens in a chunk.

    With `spoil`, each page turns to NaN as soon as it is neither held nor published.
    """
    done, most, most_tokens = {}, 0, 0
    while engine.busy:
        for request, chunk in engine.step():
            done[request], most_tokens = chunk.completion, max(most_tokens, len(chunk.token_ids))
        for row in (row for request in engine.scheduler.running for row in request.rows):
            most = max(most, *(len(table.held) for table in row.memory.tables[:2]))
        if spoil:
            [allocator], state = engine.scheduler.memory.allocators.values(), engine.runner.state
            free = np.ones(allocator.count, bool)
            free[[*allocator.holders, *allocator._keys]] = False
            engine.runner.state = state.replace(pool=with_nan(state.pool, free))
    return done, most, most_tokens


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.thorough
def test_no_page_is_freed_while_a_draft_a_shared_prefix_or_a_preempted_request_needs_it(kernels):
    plain, model = models(24, 512, kernels)
    engine = tidar_jax.Engine(model, max_rows=4, cache_tokens=288, token_budget=32)
    engine.sizes.buckets, engine.sizes.draft_rows = [32], [4]  # so that few programs compile
    system = random_text(200)
    prompts = [system + random_text(5 + index, index) for index in range(3)] + [random_text(9, 9)]
    for engine.stepper.looks_ahead, reuse_cache in ((False, True), (True, False)):
        options = {"max_new_tokens": 200, "reuse_cache": reuse_cache, **TREE}
        requests = [engine.add(prompt, **options) for prompt in prompts]
        done, _, most_tokens = finish(engine, spoil=True)
        for prompt, request in zip(prompts, requests, strict=True):
            reply = done[request].token_ids
            text = np.pad(prompt + reply, (0, 512 - len(prompt + reply)))
            assert_greedy(causal_logits(plain, text), prompt, reply)
            assert len(reply) == 200
        assert done[requests[1]].cached_tokens == 192 * reuse_cache
        assert most_tokens > 2  # some step accepted several drafts
    assert engine.scheduler.counts["preempted"] and not engine.scheduler.memory.held


@pytest.mark.slow
@pytest.mark.bursts
@pytest.mark.parametrize(("prompt_len", "options"), [(8160, {"mode": "ar"}), (32, TREE)])
def test_at_8192_tokens_a_window_of_512_holds_at_most_1024_positions(prompt_len, options):
    plain, model = models(512, 8192)
    engine, prompt = tidar_jax.Engine(model, cache_tokens=3200), random_text(prompt_len)
    request = engine.add(prompt, max_new_tokens=8192 - prompt_len, **options)
    done, most, _ = finish(engine)
    reply = done[request].token_ids
    assert len(prompt + reply) == 8192 and 512 < most * PAGE_SIZE <= 1024
    assert not engine.scheduler.counts["preempted"]

    @jax.jit
    def uncached(params, text):
        layout = layouts.packed(jnp.zeros_like(text))
        return params.logits(params.forward(text, layout).hidden[0])

    assert_greedy(uncached(plain, np.array([prompt + reply])), prompt, reply)


def test_the_default_pool_has_no_pages_that_windows_could_not_use(monkeypatch):
    monkeypatch.setattr(runtime, "cache_budget", lambda _: 1 << 30)
    engine = tidar_jax.Engine(models(512, 8192)[1], max_rows=2)
    whole_texts = 2 * 3 * 8192 * 2 * TINY.kv_heads * TINY.head_dim * 4
    assert sum(x.nbytes for x in jax.tree.leaves(engine.runner.state.pool)) < 0.4 * whole_texts
