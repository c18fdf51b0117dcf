import functools
import inspect

import numpy as np
import pytest

import tidar_jax
from tests.support import REFERENCES, story_prompts, traces
from tidar_jax import Settings, decode, decode_tokens
from tidar_jax.engine.planning import plans
from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import Tokenizer


@pytest.mark.thorough
def test_more_prompts_than_rows_give_what_they_give_alone(joint_model):
    prompts = story_prompts(joint_model, 40)
    prompts[3] = (prompts[1] * 20)[:520]
    options = {"max_new_tokens": 30, "temperature": 1.0, "stop": "."}
    alone = [
        decode(joint_model, [p], seed=5 + i, mode="ar", **options)[0] for i, p in enumerate(prompts)
    ]
    assert decode(joint_model, prompts, seed=5, draft_len=3, **options) == alone
    assert all(c.steps == len(c.token_ids) - 1 for c in alone)


def test_settings_and_lengths_do_not_recompile(joint_model):
    joint_model = joint_model.with_config(end_tokens=(0, 511))  # no other test has compiled this
    with traces() as first:
        decode(joint_model, ["One", "Two day " * 20], max_new_tokens=30, mode="ar")
    with traces() as later:
        decode(joint_model, ["A b c " * 80, "x"], max_new_tokens=200, mode="ar")
        options = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "seed": 2**40, "stop": "e"}
        decode(joint_model, ["One", "Two"], max_new_tokens=10**12, mode="ar", **options)
    assert first and not later


def test_seeds(joint_model):
    def texts(seed):
        options = {"mode": "ar", "temperature": 3, "max_new_tokens": 20, "seed": seed}
        return [c.token_ids for c in decode(joint_model, ["One", "One"], **options)]

    assert texts(7) == texts([7, 8]) == texts([8, 7])[::-1] != texts([7, 7])
    assert texts(None) != texts(None)


def test_forms_of_prompt(joint_model):
    ids = joint_model.tokenizer.encode("One day")
    [expected] = decode(joint_model, "One day", max_new_tokens=8)
    for prompts in ([ids], [tuple(ids)], np.array([ids]), iter(["One day"])):
        assert decode(joint_model, prompts, max_new_tokens=np.int64(8)) == [expected]
    assert expected.steps < 7  # it drafts without being asked to
    assert decode(joint_model, []) == []


def test_an_untrained_model_uses_prompt_lookup_and_says_once_how_to_teach_it(monkeypatch):
    model, said = tidar_jax.load(REFERENCES / "qwen2", dtype="float32"), []
    monkeypatch.setattr(plans, "_warn_once", functools.cache(said.append))
    [ar] = decode(model, [[1, 2, 3]], max_new_tokens=60, mode="ar")
    assert (ar.steps, ar.text, said, model.can_draft) == (59, "", [], False)
    for _ in range(2):
        [default] = decode(model, [[1, 2, 3]], max_new_tokens=60)
        assert default.token_ids == ar.token_ids and default.steps < 50
    assert len(said) == 1 and "tidar teach" in said[0]
    for asked in (
        {"mode": "tidar"},
        {"draft_len": 3, "layout": "tree"},
        {"draft_len": 3, "layout": "quadratic"},
    ):
        with pytest.warns(UserWarning, match="not trained to draft"):
            assert (
                decode(model, [[1, 2, 3]], max_new_tokens=60, **asked)[0].token_ids == ar.token_ids
            )
    with pytest.raises(ValueError, match="no tokenizer"):
        decode(model, "text")


@pytest.mark.slow
def test_bfloat16_stays_close_to_float32(drafter_run, drafter_model):
    narrow = tidar_jax.load(drafter_run, dtype="bfloat16")
    assert narrow.params.weights["backbone"]["embedding"].dtype == "bfloat16"
    prompt, options = "Mina had a red kite. One windy", {"max_new_tokens": 8, "draft_len": 4}
    assert (
        decode(narrow, prompt, **options)[0].text
        == decode(drafter_model, prompt, **options)[0].text
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", "fast"),
        ("max_new_tokens", 0),
        ("max_new_tokens", 2.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_k", -2),
        ("top_p", 0),
        ("seed", [1, 2]),
        ("stop", [""]),
        ("draft_len", 10**6),
        ("layout", "spiral"),
        ("verify", "never"),
        ("temprature", 1),
        ("logprobs", 21),
        ("guidance_scale", float("inf")),
        ("negative_prompt", [[1]]),
        ("entropy_bound", 0.1),
        ("ar_mix", 2),
        ("cache_salt", 3),
    ],
)
def test_a_bad_option_is_named(joint_model, name, value):
    with pytest.raises(ValueError, match=name):
        decode(joint_model, "One", **{name: value})


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ([""], "empty"),
        (["fine", []], r"prompts\[1\]: the prompt is empty"),
        ([[1, 512]], "from 0 to 511"),
        ([[-1]], "from 0 to 511"),
        ([1, 2], "a prompt is"),
        ([[1.5]], "a prompt is"),
        (None, "prompts must be"),
        ([[{"role": "user", "content": "Hi"}]], "no chat template"),
        (["x" * 10**7], "characters"),
        (["\ud800"], "Unicode"),
    ],
    ids=range(10),
)
def test_a_bad_prompt_is_named(joint_model, prompts, cause):
    with pytest.raises(ValueError, match=cause):
        decode(joint_model, prompts)


def test_one_prompt_in_place_of_a_batch_is_named_as_the_mistake(joint_model):
    with pytest.raises(UsageError, match="prompts is one chat"):
        decode(joint_model, [{"role": "user", "content": "Hello"}])
    unchecked = inspect.unwrap(decode_tokens)  # as users have it, without the tests' type checks
    with pytest.raises(UsageError, match=r"shape \[batch, prompt_len\]"):
        unchecked(joint_model.params, np.array([5, 6]), np.array([2]), Settings.create(1))


def test_a_far_too_long_prompt_is_refused_before_most_of_it_is_tokenized(joint_model, monkeypatch):
    lengths, real = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda t, s: lengths.append(len(s)) or real(t, s))
    with pytest.raises(ValueError, match="8000000 characters"):
        decode(joint_model.with_config(context_len=1 << 15), "a b " * 2_000_000)
    assert 0 < sum(lengths) < 300_000
