"""In bfloat16, a token's logits have the same bits in any step, so one seed gives one text."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.engine.test_engine import drain
from tests.support import random_params, story_prompts
from tidar_jax import Engine
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.engine.loading.model import place
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Attention, Experts, LayerSpec

LAYOUTS = {
    "ar": {"mode": "ar"},
    **{name: {"layout": name, "draft_len": 8} for name in ("linear", "tree", "quadratic")},
}


def seeded(prompts, **options):
    """Greedy and sampled requests. Their log-probabilities show a change of even one bit."""
    samplings = [{}, {"temperature": 1.0}, {"temperature": 0.8, "top_p": 0.9, "top_k": 40}]
    return [
        (prompt, samplings[seed % 3] | {"seed": seed, "max_new_tokens": 24} | options)
        for seed, prompt in enumerate(prompts)
    ]


def together(engine, requests, **options):
    added = [engine.add(prompt, **own | options) for prompt, own in requests]
    done = drain(engine)
    return [done[request] for request in added]


def alone(engine, requests, **options):
    return [together(engine, [request], **options)[0] for request in requests]


def differing(replies, expected, *fields):
    return [
        index
        for index, pair in enumerate(zip(replies, expected, strict=True))
        if any(getattr(pair[0], field) != getattr(pair[1], field) for field in fields)
    ]


def assert_one_result(engine, requests, crowded, lonely):
    """Compares these layouts, in a crowd and alone, with AR alone after a fresh prefill."""
    expected = alone(engine, requests, mode="ar", reuse_cache=False)
    for run, names in ((together, crowded), (alone, lonely)):
        for name in names:
            replies = run(engine, requests, **LAYOUTS[name])
            assert differing(replies, expected, "token_ids", "logprobs") == [], (run.__name__, name)
            tokens, steps = (sum(len(r.token_ids) for r in replies), sum(r.steps for r in replies))
            if run is alone and name != "ar":  # some drafts were accepted
                drafts_apart = name != "quadratic" and not engine.model.params.drafter.entry_layer
                assert steps / (1 + drafts_apart) < tokens - len(replies)
    assert any(reply.cached_tokens for reply in replies)


@pytest.mark.thorough
def test_a_few_requests_have_the_same_bits_alone_in_a_crowd_and_under_drafts(joint_run):
    model = tidar_jax.load(joint_run, dtype="bfloat16")
    engine = Engine(model, max_rows=8, token_budget=48)
    engine.sizes.buckets, engine.sizes.draft_rows = [1, 48], [8]  # fewer programs to compile
    assert_one_result(engine, seeded(story_prompts(model, 12), logprobs=2), ["ar"], ["tree"])


@pytest.mark.slow
@pytest.mark.default_path
@pytest.mark.parametrize(("run", "logprobs"), [("joint_run", 2), ("drafter_run", None)])
def test_200_requests_are_the_same_alone_in_a_crowd_and_under_each_layout(run, logprobs, request):
    model = tidar_jax.load(request.getfixturevalue(run), dtype="bfloat16")
    prompts = [prompt * (1 + seed % 7) for seed, prompt in enumerate(story_prompts(model, 200))]
    requests = seeded(prompts, logprobs=logprobs)
    assert_one_result(Engine(model), requests, LAYOUTS, LAYOUTS)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_experts_windows_and_quantised_weights_have_the_same_bits_too(quantize):
    specs = (LayerSpec(Attention(40), Experts(8, 3, 256, shared_width=256)), LayerSpec())
    config = BackboneConfig(64, 256, 2, 4, 2, 64, 512, 256, layer_specs=specs, query_key_norm=True)
    drafter = JointMasks(8, adapter_rank=4, lookup_match=1)
    weights = jax.device_get(random_params(drafter, config).weights)
    stored = StoredModel(
        config, weights["backbone"], None, StoredDrafter(drafter, weights["drafter"])
    )
    engine = Engine(place(stored, jnp.bfloat16, quantize=quantize), max_rows=8)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(64, size=size).tolist() for size in rng.integers(1, 200, 12)]
    assert_one_result(engine, seeded(prompts, logprobs=2), LAYOUTS, ["tree"])
