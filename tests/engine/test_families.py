"""Each family decodes transformers' tokens, past its window and its original rope length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.families import (
    FOLDER,
    HYBRIDS,
    MAIN,
    OTHER_ATTENTION,
    SHORT,
    VARIANTS,
    recorded,
    with_masks,
)
from tests.support import causal_logits, padded
from tidar_jax.decoding.prefill import prefill
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import StoredStates

PATHS = ["auto", "off"]
IN_CI = [
    *((name, "auto") for name in MAIN),
    ("phi3", "off"),
    ("qwen3_5", "auto"),
]
LAYOUTS = [
    {"mode": "ar"},
    *({"layout": name, "draft_len": 4} for name in ("linear", "tree", "quadratic")),
]


def completions(engine):
    done = {}
    while engine.busy:
        done |= {request: chunk.completion for request, chunk in engine.step()}
    return done


def texts(name):
    reference = recorded(name)
    prompt = reference["prompt"].tolist()
    return [prompt[:SHORT], prompt], [
        reference[f"after_{key}"].tolist() for key in ("short", "long")
    ]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(name, path, marks=() if (name, path) in IN_CI else pytest.mark.slow)
        for name in [*MAIN, *VARIANTS, *OTHER_ATTENTION]
        for path in PATHS
    ],
)
def test_every_layout_gives_the_greedy_tokens_of_transformers(name, kernels, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    # With so small a budget, the steps have few shapes to compile.
    engine = tidar_jax.Engine(with_masks(name), max_rows=2, token_budget=32)
    engine.sizes.buckets, engine.sizes.draft_rows, (prompts, replies) = [32], [2], texts(name)
    for options in LAYOUTS:
        requests = [engine.add(prompt, max_new_tokens=24, **options) for prompt in prompts]
        done = completions(engine)
        assert [done[request].token_ids for request in requests] == replies, options


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:this model is not trained to draft")
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        pytest.param(name, path, marks=() if (name, path) in IN_CI else pytest.mark.slow)
        for name in HYBRIDS
        for path in PATHS
    ],
)
def test_a_hybrid_gives_the_greedy_tokens_of_transformers(name, kernels, monkeypatch):
    """Prompt lookup drafts, and the long prompt takes several chunks."""
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    model = tidar_jax.load(FOLDER / name, dtype="float32")
    engine = tidar_jax.Engine(model, max_rows=2, token_budget=32)
    engine.sizes.buckets, engine.sizes.draft_rows, (prompts, replies) = [32], [2], texts(name)
    for options in LAYOUTS[:3]:
        requests = [engine.add(prompt, max_new_tokens=24, **options) for prompt in prompts]
        chunks = []
        while engine.busy:
            chunks += engine.step()
        done = {request: chunk.completion for request, chunk in chunks}
        assert [done[request].token_ids for request in requests] == replies, options
        assert any(chunk.drafts for _, chunk in chunks) == ("layout" in options)


@pytest.mark.parametrize("kernels", PATHS)
@pytest.mark.parametrize(
    "name",
    [
        *("phi3", "gemma3_text", "ministral3"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in HYBRIDS + OTHER_ATTENTION),
    ],
)
@pytest.mark.thorough
def test_a_branch_of_a_tree_has_the_logits_of_its_text(name, kernels, monkeypatch):
    """The right tokens have wrong siblings, so their indices differ from their positions."""
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    reference, start, depth = recorded(name), 45, 15
    text, right = reference["prompt"][None], np.array([0, *range(2, 2 * depth, 2)])
    tokens = np.zeros((1, right[-1] + 1), np.int32)
    tokens[0, right] = text[0, start:]

    @jax.jit
    def logits(params):
        cache = params.empty_cache(1, 80).replace(text_len=jnp.array([60]))
        cache = prefill(params, cache, jnp.asarray(text), jnp.array([start]))
        layout = layouts.tree(cache.length, jnp.repeat(right[:-1], 2)[None])
        return params.logits(params.forward(jnp.asarray(tokens), layout, cache).hidden[0, right])

    ours = logits(tidar_jax.load(FOLDER / name, dtype="float32").params)
    # At one token of this Qwen3-Next, transformers' own float32 is 1.3e-4 from its float64.
    tolerance = 2e-4 if name == "qwen3_next" else 1e-4
    np.testing.assert_allclose(ours[:, ::2], reference["logits"][start:], atol=tolerance)


@pytest.mark.thorough
def test_longrope_rereads_a_text_in_decode_tokens_too():
    prompts, replies = texts("phi3")
    tokens, lengths = padded(prompts, 60)
    settings, params = tidar_jax.Settings.create(2), with_masks("phi3").params
    decoded = tidar_jax.decode_tokens(
        params, tokens, lengths, settings, output_len=24, layout="linear"
    )
    assert decoded.token_ids.tolist() == replies


@pytest.mark.thorough
@pytest.mark.bursts
def test_longrope_shares_no_pages_between_a_short_text_and_a_long_one():
    (prompts, replies), model = texts("phi3"), with_masks("phi3")
    decode = functools.partial(tidar_jax.decode, model, max_new_tokens=24, mode="ar")
    [short] = decode([prompts[1][:33]], max_new_tokens=2)
    [long], [again] = decode([prompts[1]]), decode([prompts[1]])
    assert (long.cached_tokens, again.cached_tokens) == (0, 48)
    assert long.token_ids == again.token_ids == replies[1]
    [crossing] = decode([prompts[0]])
    assert crossing.cached_tokens == 16 and crossing.token_ids == replies[0]
    assert short.token_ids[0] == causal_logits(model.params, np.array(prompts[1][:33]))[-1].argmax()


@pytest.mark.slow
def test_longrope_gives_the_same_text_when_steps_are_launched_ahead():
    engine, (prompts, replies) = tidar_jax.Engine(with_masks("phi3")), texts("phi3")
    results = []
    for engine.stepper.looks_ahead in (False, True):
        sampled = {
            "verify": "rejection",
            "temperature": 1,
            "seed": 2,
            "draft_len": 4,
            "layout": "linear",
        }
        requests = [engine.add(prompts[0], max_new_tokens=24, **more) for more in ({}, sampled)]
        done = completions(engine)
        results.append([done[request].token_ids for request in requests])
    assert results[0] == results[1] and results[0][0] == replies[0]


@pytest.mark.parametrize("name", ["phi3", "gemma3_text"])
@pytest.mark.thorough
def test_training_gives_the_logits_of_decoding(name, monkeypatch):
    """A packed row of a long document and a short one, and a drafter's stored states."""
    monkeypatch.setenv("TIDAR_KERNELS", "off")
    params, text = with_masks(name).params, recorded(name)["prompt"]
    origin, nothing = jnp.array([[50]]), jnp.zeros((1, 3), int)

    @jax.jit
    def packed(params):
        layout = layouts.add_blocks(layouts.packed(jnp.arange(90)[None] // 60), origin, 3)
        tokens = jnp.hstack([text[None], text[None, :SHORT], nothing])
        return params.forward(tokens, layout).hidden[0]

    @jax.jit
    def decoded(params):
        cache = params.empty_cache(1, 80).replace(text_len=jnp.array([60]))
        cache = prefill(params, cache, jnp.asarray(text[None]), origin[0] + 1)
        stored = jnp.stack(cache.pool["attention"].read(cache.tables[0]), 1).reshape(
            1, 2, 2, 80, 1, 16
        )
        layout, entry = layouts.blocks_alone(origin, 3), jnp.zeros((1, 1, 32))
        both = (cache, StoredStates(stored, cache.text_len))
        return [params.forward(nothing, layout, seen, entry).hidden[0] for seen in both]

    hidden = packed(params)
    np.testing.assert_allclose(
        params.logits(hidden[:60])[:, ::2], recorded(name)["logits"], atol=1e-4
    )
    np.testing.assert_allclose(
        params.logits(hidden[60:90]), causal_logits(params, text[:SHORT]), atol=1e-4
    )
    for block in decoded(params):
        np.testing.assert_allclose(block, hidden[90:], atol=1e-4)
