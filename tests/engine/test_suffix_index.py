"""The suffix index on the host: what it finds, what it forgets, and for whom."""

import tracemalloc

import numpy as np
import pytest

from tidar_jax.engine import suffix_index
from tidar_jax.engine.suffix_index import MAX_MATCH, MIN_MATCH, PASSAGE_STRIDE, SuffixIndex

ANN, BOB, EVE = ("ann", ""), ("bob", ""), ("ann", "another salt")


def text(seed, length=100, vocabulary=50_000):
    return np.random.default_rng(seed).integers(vocabulary, size=length).tolist()


def has(index, caller, tokens):
    return bool(index.search(caller, tokens[-20:-10], 1))


def occurs(part, whole):
    return any(whole[at : at + len(part)] == part for at in range(len(whole)))


def test_the_first_passage_continues_the_longest_then_latest_match():
    index, texts = SuffixIndex(), [text(seed, 20 + 90 * seed, 6) for seed in range(5)]
    for tokens in texts:
        index.add(ANN, tokens)
    for seed in range(40):
        suffix = text(100 + seed, 10, 7) + texts[4][seed : 2 * seed] * (seed % 2)
        found = [
            (size, number, end)
            for number, tokens in enumerate(texts)
            for end in range(MIN_MATCH, len(tokens))
            if tokens[end - 1] == suffix[-1]
            for size in range(MIN_MATCH, min(end, len(suffix), MAX_MATCH) + 1)
            if tokens[end - size : end] == suffix[-size:]
        ]
        passages = index.search(ANN, suffix, 3)
        assert bool(passages) == bool(found)
        if found:
            _, number, end = max(found)
            expected = texts[number][max(end - 12, 0) : end + PASSAGE_STRIDE]
            assert occurs(expected, passages[0].tokens.tolist())


def test_matches_that_continue_alike_take_one_place():
    index, shared, endings = SuffixIndex(), text(0, 10), [text(1), text(2)]
    for seed, ending in enumerate([0, 1, 1, 1]):
        index.add(ANN, text(10 + seed, 5) + shared + endings[ending])
    assert [p.tokens[15:].tolist() for p in index.search(ANN, shared, 4)] == endings[::-1]


def test_a_caller_finds_only_its_own_texts():
    index = SuffixIndex()
    index.add(ANN, text(0))
    index.add(BOB, text(1))
    assert [has(index, caller, text(0)) for caller in (ANN, BOB, EVE)] == [True, False, False]


def test_a_chat_that_is_sent_again_with_each_turn_is_stored_about_once():
    index, chat = SuffixIndex(), text(0, 20_000)
    for end in [*range(1000, len(chat) + 1, 1000), len(chat)]:
        index.add(ANN, chat[:end])
    assert len(chat) <= index.size < 1.1 * len(chat)
    assert all(has(index, ANN, chat[:end]) for end in range(20, len(chat), 37))


@pytest.mark.parametrize("use", [has, SuffixIndex.add])
def test_a_full_caller_loses_its_least_recently_used_texts_and_nobody_else_s(use, monkeypatch):
    monkeypatch.setattr(suffix_index, "MAX_TOKENS_PER_CALLER", 800)
    index = SuffixIndex()
    index.add(BOB, text(99))
    for seed in range(30):
        index.add(ANN, text(seed))
        assert index.size <= 900
        use(index, ANN, text(0))
    kept = [seed for seed in range(30) if has(index, ANN, text(seed))]
    assert len(kept) >= 6 and kept == [0, *range(31 - len(kept), 30)]
    assert has(index, BOB, text(99))

    index.add(ANN, long := text(50, 5000))
    assert index.size <= 900 and has(index, ANN, long) and not has(index, ANN, long[:100])


@pytest.mark.parametrize(("limit", "value"), [("MAX_TOKENS", 250), ("MAX_CALLERS", 2)])
def test_a_full_index_loses_its_least_recently_used_caller(limit, value, monkeypatch):
    monkeypatch.setattr(suffix_index, limit, value)
    index = SuffixIndex()
    index.add(ANN, text(0))
    index.add(BOB, text(0))
    assert has(index, ANN, text(0))
    index.add(EVE, text(0))
    assert [has(index, caller, text(0)) for caller in (ANN, BOB, EVE)] == [True, False, True]


@pytest.mark.parametrize("length", [2, 65, 1000])
def test_a_token_of_the_limit_takes_at_most_24_bytes(length, monkeypatch):
    monkeypatch.setattr(suffix_index, "MAX_TOKENS_PER_CALLER", limit := 8192)
    texts = [text(seed, length) for seed in range(3 * limit // max(length, 64))]
    tracemalloc.start()
    try:
        index, most = SuffixIndex(), 0
        for tokens in texts:
            index.add(ANN, tokens)
            most = max(most, tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert limit < most < 24 * limit
