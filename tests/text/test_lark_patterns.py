import itertools

import llguidance
import pytest

from tidar_jax.engine.grammars.vocabulary import vocabulary_of
from tidar_jax.text.json_schema import patterns
from tidar_jax.text.lark_patterns import pattern_of

GRAMMARS = [
    'start: "a" ("+" "1")* ["."] // a comment',
    'start: item+ LF?\n\n?item: "a"i -> letter\n  | /1\\/?/\n%import common.LF',
    'start: DIGIT~2..3 "a"{1,2} | "\\x41" "+".."/"\nDIGIT: "0".."9"',
    "start: NUMBER (LF WORD)?\n%import common (NUMBER, LF, WORD)",
    'start: "a" PAIR+\nPAIR: "1" "."\n%ignore "+"',
    'start: "+" /./s /a/i',
]


@pytest.mark.parametrize("grammar", GRAMMARS, ids=range(len(GRAMMARS)))
def test_the_pattern_takes_the_texts_that_llguidance_s_parser_takes(joint_model, grammar):
    pattern, tokenizer = patterns.compiled(pattern_of(grammar)), joint_model.tokenizer
    grammar = '%llguidance {"allow_initial_skip": true}\n' + grammar  # as in Lark itself
    start = llguidance.LLMatcher(vocabulary_of(joint_model).tokens, grammar, log_level=0)
    assert not start.get_error()
    token = {char: tokenizer.encode(char)[0] for char in "aA1+./\n"}
    outcomes = set()
    for chars in itertools.chain(*(itertools.product(token, repeat=n) for n in range(5))):
        matcher, tokens = start.deep_copy(), [token[char] for char in chars]
        is_valid = matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()
        assert bool(pattern.fullmatch("".join(chars))) == is_valid, chars
        outcomes.add(is_valid)
    assert outcomes == {True, False}


def test_priorities_and_comments_between_alternatives_change_nothing():
    assert pattern_of('start.2: "a"\n  # or\n\n  | "b"') == pattern_of('start: "a" | "b"')


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('start: "(" start? ")"', "refers to itself"),
        ("start: other", "other is not defined"),
        ('start: ("a"', "the end of a rule is unexpected"),
        ("start: %json {}", "not defined"),
        ('%declare A\nstart: "a"', "not supported"),
        ("start: " + "(" * 5000, "nested too deeply"),
        ('start: r40\nr0: "a"\n' + "".join(f"r{n + 1}: r{n} r{n}\n" for n in range(40)), "expands"),
        (f'A: "{"a" * 300}"\nB: ' + "A " * 100 + "\n%ignore B" * 300 + "\nstart:", "expands"),
    ],
    ids=range(8),
)
def test_a_grammar_with_no_pattern_is_refused_with_the_cause(grammar, cause):
    with pytest.raises(ValueError, match=cause):
        pattern_of(grammar)
