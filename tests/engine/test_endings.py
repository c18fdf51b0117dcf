"""A reply must end where AR's does, also when that is inside an accepted draft."""

import pytest

from tidar_jax import decode

pytestmark = pytest.mark.bursts
PROMPT, K = "Mina had a red kite. One windy day she", 5


def one(model, prompt=PROMPT, **options):
    return decode(model, [prompt], **{"draft_len": K, "max_new_tokens": 40} | options)[0]


@pytest.fixture(scope="module")
def reply(joint_model):
    return one(joint_model, mode="ar").token_ids


@pytest.fixture(scope="module")
def mid_draft(joint_model, reply):
    """The index of a token, new to the reply, that is emitted in one step with both neighbours."""
    steps = [one(joint_model, max_new_tokens=count).steps for count in range(1, len(reply) + 1)]
    inside = [i for i in range(2, len(reply) - 1) if steps[i - 1] == steps[i + 1]]
    return next(i for i in inside if reply[i] not in reply[:i])


def test_the_token_limit(joint_model, reply, mid_draft):
    for limit in (1, mid_draft + 1):
        completion = one(joint_model, max_new_tokens=limit)
        assert (completion.token_ids, completion.finish_reason) == (reply[:limit], "length")


def test_any_of_several_end_tokens(joint_model, reply, mid_draft):
    model = joint_model.with_config(end_tokens=(0, reply[mid_draft]))
    completion = one(model)
    assert (completion.token_ids, completion.finish_reason) == (reply[: mid_draft + 1], "stop")
    assert completion.text == model.tokenizer.decode(reply[:mid_draft])

    at_once = one(model, model.tokenizer.encode(PROMPT) + reply[:mid_draft])
    assert (at_once.token_ids, at_once.text, at_once.steps) == ([reply[mid_draft]], "", 0)


@pytest.mark.parametrize("mode", ["ar", "tidar"])
def test_a_stop_string_across_two_tokens(joint_model, reply, mid_draft, mode):
    before = joint_model.tokenizer.decode(reply[:mid_draft])
    stop = before[-3:] + joint_model.tokenizer.decode([reply[mid_draft]])[0]
    completion = one(joint_model, mode=mode, stop=["never", stop])
    assert (completion.token_ids, completion.finish_reason) == (reply[: mid_draft + 1], "stop")
    assert completion.text == before[:-3]
    assert completion.steps == one(joint_model, mode=mode, max_new_tokens=mid_draft + 1).steps


def test_the_end_of_the_context(joint_model, reply):
    prompt = joint_model.tokenizer.encode(PROMPT)
    text = prompt + reply
    model = joint_model.with_config(context_len=32)
    for length in range(len(prompt), 33):
        completion = one(model, text[:length])
        assert (completion.token_ids, completion.finish_reason) == (text[length:32], "length")
    with pytest.raises(ValueError, match="33 tokens; the context holds 32"):
        one(model, text[:33])
