"""A grammar that is too hard fails its request, and delays no other."""

import threading

import pytest

import tidar_jax
from tidar_jax import Engine, decode, stream
from tidar_jax.engine.grammars import bounded_matcher
from tidar_jax.engine.grammars.bounded_matcher import BoundedMatcher
from tidar_jax.engine.grammars.grammar_drafts import GrammarDrafts

TREE = {"layout": "tree", "draft_len": 4}
PLAIN = {"max_new_tokens": 12, "ignore_eos": True, **TREE}


def tenfold(text):
    """Eight rules, each of which repeats the next ten times."""
    rules = "".join(f"r{at}: {f' r{at + 1}' * 10}\n" for at in range(8))
    return f"{rules}r8: {text}\n"


def finish(engine, steps=10_000):
    done = {}
    for _ in range(steps):
        done |= {request: chunk.completion for request, chunk in engine.step() if chunk.completion}
        if not engine.busy:
            break
    return done


@pytest.mark.parametrize(
    "options",
    [
        {"grammar": "start: r0\n" + tenfold('"hello "')},
        {"grammar": "start: r0\n" + tenfold("/(hello ){9000}/")},
        {"regex": "a{1000000}"},
        {"json_schema": {"type": "array", "minItems": 9000, "items": {"const": "the " * 9000}}},
    ],
    ids=["rules", "rules of long terminals", "regex", "schema"],
)
def test_a_grammar_that_forces_too_much_text_is_refused(drafter_model, options):
    with pytest.raises(ValueError, match=r"cannot be enforced.*forces more than 8192 bytes"):
        Engine(drafter_model).add("One", **options)


@pytest.mark.parametrize("mode", [{"mode": "ar"}, TREE], ids=["ar", "tree"])
@pytest.mark.thorough
def test_a_limit_exceeded_in_mid_reply_is_an_error_of_that_request(drafter_model, mode):
    grammar = 'start: "one" /[0-9]/ r0\n' + tenfold('"hello "')
    engine = Engine(drafter_model)
    hard, plain = engine.add("One", grammar=grammar, **mode), engine.add("One", **PLAIN)
    done = finish(engine)
    assert done[hard].finish_reason == "error" and done[hard].text[:3] == "one"
    assert isinstance(done[hard].error, ValueError) and not engine.scheduler.memory.held
    assert [done[plain]] == decode(drafter_model, "One", **PLAIN)
    with pytest.raises(ValueError, match="too complex"):
        list(stream(drafter_model, "One", grammar=grammar, **mode))


def test_masks_that_overrun_their_time_end_the_reply_with_an_error(drafter_model, monkeypatch):
    engine = Engine(drafter_model)
    engine.add("One", regex="[a-z]{50}", **TREE)
    monkeypatch.setattr(bounded_matcher, "MAX_OVERTIME", -1)
    [reply] = finish(engine).values()
    assert "masks take more than" in str(reply.error) and reply.finish_reason == "error"


@pytest.mark.parametrize(
    ("kind", "method"), [(BoundedMatcher, "_count_time"), (GrammarDrafts, "grow")]
)
@pytest.mark.thorough
def test_other_requests_do_not_wait_for_a_grammar(drafter_model, monkeypatch, kind, method):
    bound = {"regex": "[a-z]{30}", **TREE}
    expected = [decode(drafter_model, "One", **options)[0] for options in (bound, PLAIN)]
    engine, released, real = Engine(drafter_model), threading.Event(), getattr(kind, method)
    slow, plain = engine.add("One", **bound), engine.add("One", **PLAIN)
    engine.add("One", **PLAIN | {"max_new_tokens": 200})  # so that the slow one is never alone
    engines_thread = threading.current_thread()

    def stuck(*arguments):
        assert threading.current_thread() is not engines_thread and released.wait(60)
        return real(*arguments)

    monkeypatch.setattr(kind, method, stuck)
    done = finish(engine, steps=12)
    assert done[plain] == expected[1]
    monkeypatch.undo()
    released.set()
    assert (done | finish(engine))[slow] == expected[0]


@pytest.mark.thorough
def test_slow_grammars_leave_half_of_the_rows_to_others(drafter_model, monkeypatch):
    monkeypatch.setattr(bounded_matcher, "SLOW_MASK", -1)
    engine = Engine(drafter_model, max_rows=2)
    slow = [engine.add("One", regex="[a-z]{9}", mode="ar") for _ in range(4)]
    plain = engine.add("One", max_new_tokens=2, mode="ar")
    engine.step()
    assert list(engine.scheduler.running) == [slow[0], plain]
    assert finish(engine).keys() == {*slow, plain}


@pytest.mark.slow
def test_ambiguous_grammars_end_early_and_leave_a_plain_reply_as_it_is(smollm2):
    model, plain = tidar_jax.load(smollm2), {"max_new_tokens": 24, "mode": "ar"}
    engine, ambiguous = Engine(model, max_rows=8), "start: s\ns: s s | s s s | /[a-z ]/"
    options = {"grammar": ambiguous, "temperature": 1, "min_tokens": 200, "mode": "ar"}
    hard = [engine.add("One day", **options, seed=seed) for seed in range(20)]
    usual = engine.add("One day", **plain)
    done = finish(engine)
    assert all("too complex" in str(done[request].error) for request in hard)
    assert [done[usual]] == decode(model, "One day", **plain)
