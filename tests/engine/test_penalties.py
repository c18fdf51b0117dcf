"""Penalties, bias and prompt scores, against their definitions on an uncached pass."""

import random
from collections import Counter

import numpy as np
import pytest
from scipy import special

from tests.support import causal_logits, story_prompts
from tidar_jax import Engine, decode, stream

PROMPT = "The red seed said to the"
"""It is in no story, so the model is unsure how it continues."""


def logits_after(model, tokens):
    return np.array(causal_logits(model.params, np.resize(tokens, 96))[: len(tokens)])


def by_definition(scores, prompt, reply, repetition_penalty=1, logit_bias=None, **openai):
    for token in set(prompt + reply):
        scores[token] *= repetition_penalty if scores[token] < 0 else 1 / repetition_penalty
    for token, count in Counter(reply).items():
        scores[token] -= count * openai.get("frequency_penalty", 0)
        scores[token] -= openai.get("presence_penalty", 0)
    for token, bias in (logit_bias or {}).items():
        scores[int(token)] += bias
    return scores


def greedy(model, change):
    prompt, reply = model.tokenizer.encode(PROMPT), []
    while len(reply) < 40 and 0 not in reply:
        reply.append(int(change(logits_after(model, prompt + reply)[-1], prompt, reply).argmax()))
    return reply


@pytest.mark.bursts
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6},
        {"frequency_penalty": -1.5},
        {"presence_penalty": -2},
        {"frequency_penalty": 2, "presence_penalty": 2, "repetition_penalty": 1.2},
        {"logit_bias": {"14": -100, 300: 7.5}},
    ],
)
@pytest.mark.thorough
def test_each_follows_its_definition(joint_model, options):
    [reply] = decode(joint_model, PROMPT, max_new_tokens=40, draft_len=5, **options)
    assert reply.token_ids == greedy(joint_model, lambda *given: by_definition(*given, **options))
    assert reply.token_ids != greedy(joint_model, lambda scores, *_: scores)


@pytest.mark.slow
def test_the_repetition_penalty_and_min_p_are_transformers(joint_model):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.8)

    def theirs(scores, prompt, reply):
        return penalty(torch.tensor([prompt + reply]), torch.tensor(scores[None]))

    [reply] = decode(joint_model, PROMPT, max_new_tokens=40, repetition_penalty=1.8)
    assert reply.token_ids == greedy(joint_model, theirs)
    scores = torch.tensor(logits_after(joint_model, joint_model.tokenizer.encode("One"))[-1:] / 3)
    kept = transformers.MinPLogitsWarper(0.3)(None, scores)[0].isfinite().nonzero()
    drawn = decode(joint_model, ["One"] * 999, temperature=3, min_p=0.3, max_new_tokens=1, seed=0)
    assert {reply.token_ids[0] for reply in drawn} == set(kept.flatten().tolist())


@pytest.mark.thorough
def test_min_p_keeps_the_tokens_near_the_likeliest(joint_model):
    probabilities = special.softmax(
        logits_after(joint_model, joint_model.tokenizer.encode("One"))[-1] / 3
    )
    least = np.sort(probabilities)[-5:-3].mean() / probabilities.max()
    options = {"temperature": 3, "min_p": least, "top_k": -1, "max_new_tokens": 1, "seed": 0}
    drawn = decode(joint_model, ["One"] * 90, mode="ar", **options)
    assert {reply.token_ids[0] for reply in drawn} == set(np.argsort(probabilities)[-4:])


def test_min_tokens_and_ignore_eos(joint_model):
    def one(**options):
        return decode(joint_model, PROMPT, max_new_tokens=12, draft_len=5, **options)[0]

    plain, eager = one(), {"logit_bias": {0: 100}}
    assert one(**eager).token_ids == [0]
    assert one(**eager, min_tokens=7).token_ids == [*plain.token_ids[:7], 0]
    endless = one(**eager, ignore_eos=True)
    assert (endless.token_ids, endless.text, endless.finish_reason) == ([0] * 12, "", "length")
    before = joint_model.tokenizer.decode(plain.token_ids[:7])
    late = one(stop=" ", min_tokens=7)
    assert " " in before and late.text == plain.text[: plain.text.index(" ", len(before))]


@pytest.mark.thorough
def test_a_neighbour_s_penalties_do_not_touch_a_reply(joint_model):
    [plain] = decode(joint_model, "One day", mode="ar", max_new_tokens=400)
    story = joint_model.tokenizer.encode("One day") + plain.token_ids
    engine, done = Engine(joint_model), {}
    engine.add(PROMPT, mode="ar", min_tokens=30, max_new_tokens=30, presence_penalty=1)
    job = engine.add(story[:-5], mode="ar")
    while engine.busy:
        done |= {job: chunk.completion for job, chunk in engine.step()}
    assert done[job].token_ids == story[-5:] and done[job].finish_reason == "stop"


CHOICES = {
    "temperature": [0, 0.8, 1.5],
    "top_k": [-1, 0, 8],
    "top_p": [None, 0.9],
    "min_p": [0, 0.05],
    "repetition_penalty": [1, 1.3, 0.8],
    "frequency_penalty": [0, 0.7],
    "presence_penalty": [0, -0.5, 1],
    "logit_bias": [None, {14: 3, 0: 4, 270: -100}],
    "min_tokens": [0, 0, 9],
    "stop": [None, None, ["ed", " the"]],
    "guidance_scale": [1, 1, 1.7],
}
GRAMMARS = [
    {},
    {},
    {"regex": r"( [a-z]+){2,9}\. The end\."},
    {"json_schema": {"type": "object", "properties": {"story": {"type": "string"}}}},
    {"grammar": 'start: (" and" | " the" | /[ a-z]{1,5}/)+'},
]
PLANS = [{"draft_len": 3}, {"layout": "tree", "draft_len": 4}, {"mode": "tidar"}]
PLANS += [{"layout": "linear", "draft_len": 8}]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        pytest.param("drafter_model", 100, marks=pytest.mark.thorough),
        pytest.param("joint_model", 600, marks=pytest.mark.slow),
    ],
)
def test_under_any_mixture_of_options_tidar_equals_ar(request, name, count):
    model, rng, asked = request.getfixturevalue(name), random.Random(count), []
    for seed, prompt in enumerate(story_prompts(model, count)):
        options = {key: rng.choice(values) for key, values in CHOICES.items()}
        asked.append(
            (prompt, options | rng.choice(GRAMMARS) | {"seed": seed, "max_new_tokens": 30})
        )

    def run(plans):
        engine, done = Engine(model), {}
        jobs = [engine.add(prompt, **options, **rng.choice(plans)) for prompt, options in asked]
        while engine.busy:
            done |= {job: chunk.completion for job, chunk in engine.step()}
        return [done[job] for job in jobs]

    fast, slow = run(PLANS), run([{"mode": "ar"}])
    assert fast == slow
    assert sum(reply.steps for reply in fast) < 0.9 * sum(reply.steps for reply in slow)
    assert {reply.finish_reason for reply in fast} == {"stop", "length"}


@pytest.mark.thorough
def test_rejection_accepts_by_the_penalised_scores(joint_model):
    likeliest = decode(joint_model, PROMPT, max_new_tokens=8, mode="ar")[0].token_ids[1:]
    options = {"logit_bias": dict.fromkeys(likeliest, -100), "temperature": 0.5, "seed": 0}
    for reply in decode(
        joint_model, [PROMPT] * 8, verify="rejection", draft_len=3, max_new_tokens=20, **options
    ):
        assert not set(reply.token_ids) & set(likeliest)


def test_a_prompt_is_scored_in_parts_beside_other_rows(joint_model):
    short, long, other = story_prompts(joint_model, 3)
    decode(joint_model, [long * 2], max_new_tokens=1, mode="ar")  # its pages are there to share
    prompts = [long * 2, short, other, long]
    replies = decode(joint_model, prompts, prompt_logprobs=2, max_new_tokens=6, mode="ar")
    for prompt, reply in zip(prompts, replies, strict=True):
        first, *scored = reply.prompt_logprobs
        expected = special.log_softmax(logits_after(joint_model, prompt), -1)[:-1]
        assert first is None and reply.logprobs is None
        for token, (logprob, top), reference in zip(prompt[1:], scored, expected, strict=True):
            assert logprob == pytest.approx(reference[token], abs=1e-4)
            assert [value for _, value in top] == pytest.approx(
                np.sort(reference)[:-3:-1], abs=1e-4
            )

    [chunk] = stream(joint_model, other, prompt_logprobs=0, max_new_tokens=0, mode="ar")
    assert chunk.token_ids == [] and len(chunk.prompt_logprobs) == len(other)
