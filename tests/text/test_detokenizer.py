import numpy as np
import pytest

from tidar_jax.text.detokenizer import INCOMPLETE, Detokenizer
from tidar_jax.text.tokenizer import END_OF_TEXT, train_tokenizer

TEXT = "the café served 日本茶 🍵🍵 to the cat, and the cat said: «merci» 👩‍👩‍👧"


@pytest.fixture(scope="module")
def tokenizer():
    """It has merges for English only, so every other character is split into bytes."""
    return train_tokenizer(["the cat said to the cat, and served"] * 4, 280)


def spell(tokenizer, token_ids, stops, rng):
    """The pieces of text for random groups of tokens, and how many tokens were taken."""
    detokenizer, pieces, taken = Detokenizer(tokenizer, stops), [], 0
    while taken < len(token_ids) and not detokenizer.stopped:
        taken += detokenizer.feed(token_ids[taken : taken + rng.integers(1, 5)])
        pieces.append(detokenizer.take(last=detokenizer.stopped or taken == len(token_ids)))
    return pieces, taken


def test_no_piece_has_half_a_character(tokenizer):
    token_ids = tokenizer.encode(TEXT)
    assert any(INCOMPLETE in tokenizer.decode([token]) for token in token_ids)
    for seed in range(20):
        pieces, _ = spell(tokenizer, token_ids, [], np.random.default_rng(seed))
        assert "".join(pieces) == TEXT and sum(map(bool, pieces)) > 5


def test_any_stop_strings_end_the_text_where_a_search_of_the_whole_would(tokenizer):
    rng, token_ids = np.random.default_rng(0), tokenizer.encode(TEXT)
    texts = [tokenizer.decode(token_ids[:count]) for count in range(len(token_ids) + 1)]
    for _ in range(300):
        stops = [TEXT[at : at + rng.integers(1, 9)] for at in rng.integers(len(TEXT), size=2)]
        count = next(n for n, text in enumerate(texts) if any(stop in text for stop in stops))
        end = min(texts[count].find(stop) for stop in stops if stop in texts[count])
        pieces, taken = spell(tokenizer, token_ids, [*stops, "the cab"], rng)
        assert ("".join(pieces), taken) == (TEXT[:end], count)


def test_text_is_held_only_while_it_may_begin_a_stop_string(tokenizer):
    detokenizer = Detokenizer(tokenizer, ["cat said"])
    detokenizer.feed(tokenizer.encode("the cat"))
    assert detokenizer.take() == "the "
    detokenizer.feed(tokenizer.encode(" served cat"))
    assert (detokenizer.take(), detokenizer.take(last=True)) == ("cat served ", "cat")


def test_a_special_token_can_be_a_stop_string(tokenizer):
    before = tokenizer.encode("the cat")
    pieces, taken = spell(tokenizer, [*before, 0, *before], [END_OF_TEXT], np.random.default_rng(0))
    assert ("".join(pieces), taken) == ("the cat", len(before) + 1)


def test_a_reply_truncated_inside_a_character_ends_as_the_tokenizer_decodes_it(tokenizer):
    token_ids = tokenizer.encode("the 🍵")[:-1]
    pieces, _ = spell(tokenizer, token_ids, [], np.random.default_rng(0))
    assert "".join(pieces) == f"the {INCOMPLETE}"
