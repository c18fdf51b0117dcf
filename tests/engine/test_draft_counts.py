"""A reply's counts of drafts add up in every path, and its spans mark the accepted drafts' text."""

import pytest

from tests.chats import TEMPLATES
from tests.engine import writing
from tests.engine.test_references import HOT, PROMPT
from tests.support import story_prompts
from tidar_jax import Engine, stream
from tidar_jax.engine.draft_counts import StepDrafts, by_source
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request, one_request
from tidar_jax.engine.reply import Completion, Reply
from tidar_jax.serving.draft_usage import chunk_drafts, draft_summary, draft_usage
from tidar_jax.serving.metrics import Metrics


def run(engine, requests):
    """Each request's chunks."""
    chunks = {engine.submit(request): [] for request in requests}
    while engine.busy:
        for request, chunk in engine.step():
            chunks[request].append(chunk)
    return list(chunks.values())


def check_counts(chunks):
    done = chunks[-1].completion
    assert not done.error
    from_prefill = not chunks[0].drafts  # only a grammar gives the first step any drafts
    assert len(done.token_ids) == from_prefill + done.steps + sum(done.accepted.values())
    assert all(done.accepted[source] <= count for source, count in done.drafted.items())
    assert sum(done.drafted.values()) >= sum(len(chunk.drafts) for chunk in chunks)
    return done


def sources(counts):
    return {source for source, count in counts.items() if count}


def marked(text, spans):
    for start, end, _ in reversed(spans):
        text = f"{text[:start]}[{text[start:end]}]{text[end:]}"
    return text


def test_a_reply_that_is_cut_counts_only_the_tokens_that_it_keeps(drafter_model):
    prompt, options = story_prompts(drafter_model, 3)[2], {"draft_len": 12, "ignore_eos": True}
    chunks = list(stream(drafter_model, prompt, **options, max_new_tokens=60))
    whole = check_counts(chunks)
    assert sum(whole.drafted.values()) == 11 * whole.steps
    assert sources(whole.accepted) == {"drafter", "prompt_lookup"}
    for chunk in chunks:
        accepted = drafter_model.tokenizer.decode(chunk.token_ids[:-1])
        assert "".join(chunk.text[start:end] for start, end, _ in chunk.accepted_spans) == accepted
    cuts = [{"max_new_tokens": limit} for limit in range(1, 12)]
    cuts += [{"stop": whole.text[at : at + 4]} for at in range(0, 60, 5)]
    for cut in cuts:
        check_counts(list(stream(drafter_model, prompt, **options, **cut)))
    assert not sources(check_counts(list(stream(drafter_model, prompt, mode="ar"))).drafted)


@pytest.mark.thorough
@pytest.mark.suffix_index
@pytest.mark.parametrize("layout", ["tree", pytest.param("linear", marks=pytest.mark.slow)])
def test_the_suffix_index_is_told_from_prompt_lookup(drafter_model, layout):
    engine = Engine(drafter_model)

    def ask(prompt, **more):
        options = DecodeOptions(**HOT | {"layout": layout, "draft_len": 12} | more)
        return check_counts(*run(engine, [one_request(drafter_model, prompt, options)]))

    first, again = ask(PROMPT), ask(PROMPT)
    assert not first.drafted["suffix_index"] and again.accepted["suffix_index"] > 45
    repeating = ask(PROMPT, temperature=0, reuse_cache=False)
    assert repeating.accepted["prompt_lookup"] and not repeating.drafted["suffix_index"]


@pytest.mark.slow
def test_a_joint_model_s_separate_drafting_pass_is_a_step_too(joint_model):
    *_, last = stream(joint_model, "Otto the bear", layout="linear", draft_len=4, max_new_tokens=40)
    done = last.completion
    assert (
        len(done.token_ids) == 1 + done.steps / 2 + sum(done.accepted.values()) > done.steps / 2 + 1
    )


@pytest.mark.thorough
def test_a_grammar_s_drafts_are_its_own(drafter_model):
    done = check_counts(list(stream(drafter_model, "a", regex="One day the cat [a-z]{9} ran home")))
    assert done.accepted["grammar"] >= 6


@pytest.mark.slow
@pytest.mark.bursts
def test_bursts_count_as_single_steps_do(drafter_model, monkeypatch):
    prompt = story_prompts(drafter_model, 3)[2]
    options = {"draft_len": 12, "ignore_eos": True, "max_new_tokens": 60}
    monkeypatch.setattr("tidar_jax.engine.stepper.SHORT_BURST_MS", 1e6)
    in_bursts = check_counts(list(stream(drafter_model, prompt, **options)))
    check_counts(list(stream(drafter_model, prompt, **options, stop=in_bursts.text[40:46])))
    monkeypatch.setattr("tidar_jax.engine.stepper.SHORT_BURST_MS", 1e-3)
    one_by_one = check_counts(list(stream(drafter_model, prompt, **options)))
    assert draft_usage([in_bursts]) == draft_usage([one_by_one])


def test_usage_the_log_and_the_metrics_add_up_the_replies():
    replies = [
        Completion("", [], "stop", 3, drafted=by_source(drafted), accepted=by_source(accepted))
        for drafted, accepted in (
            ({"drafter": 9, "prediction": 4}, {"drafter": 2}),
            ({"drafter": 1}, {"drafter": 1}),
        )
    ]
    assert draft_usage(replies)["drafting"]["accepted"] == by_source({"drafter": 3})
    assert draft_summary(replies) == "6 steps, drafts accepted: drafter 3 of 10, prediction 0 of 4"
    assert draft_summary([Completion("", [], "stop", 3)]) == "3 steps, no drafts"
    metrics = Metrics(1)
    for reply in replies:
        metrics.count_reply(reply)
    names = (f"tidar_{kind}_tokens_total" for kind in ("accepted", "drafted"))
    assert [metrics.registry.get_sample_value(n, {"source": "drafter"}) for n in names] == [3, 10]


def scripted(model, prompt, steps, **options):
    """The chunks of steps that each accept a text and then add one token of the model's own."""
    reply = Reply(model, make_request(model, prompt, DecodeOptions(**options), 0))
    for accepted, own in steps:
        accepted, [own] = (
            model.tokenizer.encode(t, add_special_tokens=False) for t in (accepted, own)
        )
        names = ["drafter"] * len(accepted)
        drafts = StepDrafts(accepted, names, names, len(reply.token_ids))
        yield reply.extend([*accepted, own], 0, ending=None, drafts=drafts)


def test_text_that_was_held_back_keeps_its_source(drafter_model):
    steps = [("é one", "x"), ("y", "q"), ("two x", "y"), ("", "!")]
    chunks = list(scripted(drafter_model, "a", steps, stop="xyz"))
    found = [marked(chunk.text, chunk.accepted_spans) for chunk in chunks]
    assert found == ["[é one]", "x[y]q", "[two ]", "[x]y!"]
    assert chunk_drafts(chunks[1]) == {"tokens": 2, "content": [[1, 2, "drafter"]], "reasoning": []}


def test_reasoning_has_its_own_spans(drafter_model):
    model = writing.with_added_tokens(drafter_model, TEMPLATES["qwen"])
    steps = [("<think>\nso", "!"), (" yes\n</think>\n\nyes", "."), ("no", "?")]
    chunks = list(scripted(model, writing.CHAT, steps, separate_reasoning=True))
    assert "".join(marked(c.reasoning, c.accepted_reasoning_spans) for c in chunks) == "[so]![ yes]"
    assert "".join(marked(c.text, c.accepted_spans) for c in chunks) == "[yes].[no]?"
