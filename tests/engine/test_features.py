"""An accelerator's programs have no branches. The host picks one by the features of each step."""

import dataclasses

import numpy as np
import pytest

from tests.engine.test_engine import drain
from tests.support import story_prompts
from tidar_jax import Engine, device
from tidar_jax.decoding.settings import Features
from tidar_jax.engine.running import programs

SAMPLED = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "min_p": 0.01}
OPTIONS = [
    {},
    SAMPLED,
    SAMPLED | {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 3},
    SAMPLED | {"verify": "rejection"},
    {"guidance_scale": 2, "prompt_logprobs": 1},
    {"ar_mix": 0.5},
]


def without_branches(model, monkeypatch):
    """Its config differs, so that no program that was compiled for another test is reused."""
    monkeypatch.setattr(device, "CPU", dataclasses.replace(device.CPU, branches_cheaply=False))
    return model.with_config(context_len=model.params.config.context_len - 1)


def small_engine(model):
    engine = Engine(model, max_rows=8, token_budget=48)
    engine.sizes.buckets, engine.sizes.draft_rows = [48], [8]  # fewer programs to compile
    return engine


def replies(engine, prompts, options):
    added = [
        engine.add(prompt, seed=1, max_new_tokens=12, draft_len=3, layout="quadratic", **own)
        for prompt, own in zip(prompts, options, strict=False)
    ]
    done = drain(engine)
    return [done[request] for request in added]


@pytest.mark.slow
def test_each_option_gives_what_it_gives_with_branches(joint_model, monkeypatch):
    prompts = story_prompts(joint_model, 8)[2:]
    expected = replies(small_engine(joint_model), prompts, OPTIONS)
    engine, launched = small_engine(without_branches(joint_model, monkeypatch)), []
    run = engine.runner._launch

    def record(call):
        if call.program.function is programs.verify:
            launched.append(call.program.static_arguments[0].features)
        return run(call)

    monkeypatch.setattr(engine.runner, "_launch", record)
    for count, features in ((1, Features.GREEDY), (6, Features.ALL), (2, Features.SAMPLING)):
        launched.clear()
        found = replies(engine, prompts, OPTIONS[:count])
        assert [r.token_ids for r in found] == [r.token_ids for r in expected[:count]]
        assert max(launched) == features
        for name, index in (("logprobs", 2), ("prompt_logprobs", 4)) if count == 6 else ():
            ours, theirs = (
                [t.logprob for t in getattr(r[index], name)[1:]] for r in (found, expected)
            )
            np.testing.assert_allclose(ours, theirs, atol=1e-5)
