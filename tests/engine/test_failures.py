"""Whatever a step raises, only the request at fault fails."""

import pytest

import tidar_jax
from tests.support import story_prompts
from tidar_jax import Engine, decode
from tidar_jax.engine.reply import Reply
from tidar_jax.engine.running.runner import Runner

FAULTY = [7, 7, 7]
SAMPLED = {"temperature": 0.9, "max_new_tokens": 24, "seed": 3}
OTHERS = [
    {"mode": "ar"},
    {"draft_len": 3},
    {"draft_len": 3, "verify": "rejection", "logprobs": 0},
    {"draft_len": 3, "guidance_scale": 2},
    {"draft_len": 3, "regex": "[a-z ]{60}"},
    {"mode": "ar", "frequency_penalty": 1, "prompt_logprobs": 0},
    {"mode": "diffusion", "block_len": 4, "entropy_bound": 7},
]


@pytest.fixture(scope="module")
def model(smoke_run):
    return tidar_jax.load(smoke_run, dtype="float32").with_config(end_tokens=())


def break_steps(monkeypatch, breaks):
    """They raise after the device has consumed the state, as when it runs out of memory."""
    real = Runner.verify

    def verify(runner, step, *more):
        emitted = real(runner, step, *more)
        if breaks(list(step.decoding)):
            raise RuntimeError("a faulty step")
        return emitted

    monkeypatch.setattr(Runner, "verify", verify)


def is_faulty(request, from_token=0):
    return request.rows[0].tokens[:3] == FAULTY and request.reply_len >= from_token


def run(engine):
    done, texts = {}, {}
    while engine.busy:
        for request, chunk in engine.step():
            assert request not in done
            texts[request] = texts.get(request, "") + chunk.text
            done |= {request: chunk.completion} if chunk.completion else {}
    assert all(texts[request] == done[request].text for request in done)
    assert not engine.scheduler.memory.held
    return done


def scores(reply):
    return [x.logprob for x in (reply.logprobs or []) + (reply.prompt_logprobs or [])[1:]]


@pytest.mark.thorough
@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize("from_token", [0, 9])
def test_seven_others_give_their_usual_replies(model, monkeypatch, from_token, looks_ahead):
    asked = list(zip(story_prompts(model, 7), OTHERS, strict=True))
    expected = [decode(model, [prompt], **SAMPLED, **options)[0] for prompt, options in asked]
    break_steps(
        monkeypatch, lambda requests: any(is_faulty(request, from_token) for request in requests)
    )
    engine = Engine(model)
    engine.stepper.looks_ahead = looks_ahead
    requests = [engine.add(prompt, **SAMPLED, **options) for prompt, options in asked[:3]]
    faulty = engine.add(FAULTY, **SAMPLED, mode="ar")
    requests += [engine.add(prompt, **SAMPLED, **options) for prompt, options in asked[3:]]
    done = run(engine)
    assert (done[faulty].finish_reason, str(done[faulty].error)) == ("error", "a faulty step")
    for request, usual in zip(requests, expected, strict=True):
        assert (done[request].token_ids, done[request].text) == (usual.token_ids, usual.text)
        assert scores(done[request]) == pytest.approx(scores(usual), abs=1e-4)


def test_steps_that_fail_only_in_a_large_batch_fail_no_request(model, monkeypatch):
    prompts, options = story_prompts(model, 4), {"max_new_tokens": 9, "mode": "ar"}
    expected = decode(model, prompts, **options)
    break_steps(monkeypatch, lambda requests: len(requests) > 2)
    assert decode(model, prompts, **options) == expected


@pytest.mark.parametrize("where", ["device", "host"])
def test_decode_raises_the_error_with_the_other_completions(model, monkeypatch, where):
    options, real = {"max_new_tokens": 9, "mode": "ar"}, Reply.extend
    expected = decode(model, [[1], [2]], **options)

    def extend(reply, *arguments, **more):
        if reply._prompt_len == len(FAULTY):
            raise RuntimeError("a faulty step")
        return real(reply, *arguments, **more)

    if where == "device":
        break_steps(monkeypatch, lambda requests: any(map(is_faulty, requests)))
    else:
        monkeypatch.setattr(Reply, "extend", extend)
    with pytest.raises(RuntimeError, match="a faulty step") as caught:
        decode(model, [[1], FAULTY, [2]], **options)
    assert caught.value.completions[::2] == expected
