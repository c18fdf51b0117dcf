import dataclasses

import numpy as np
import pytest

from tidar_jax.data.batches import batches, stream
from tidar_jax.data.documents import Document
from tidar_jax.data.encoding import encode
from tidar_jax.data.packing import pack
from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import train_tokenizer

BYTES = train_tokenizer([], 257)
END = "<|endoftext|>"
# As Qwen3's and Llama 3's do, it trims turns and keeps the reasoning of the last one only.
REWRITING = (
    "{% for m in messages %}<{{ m.role }}>"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] | trim }}"
    "{{ eos_token }}\n{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def encoded(*contents, tokenizer=BYTES):
    return list(encode([Document("line 7", "", content) for content in contents], tokenizer, [0]))


def test_packing_loses_nothing_and_marks_documents_and_padding():
    rows = list(pack(encoded("ab", "cdefgh"), seq_len=4))
    tokens, document, scored = (np.concatenate([row[key] for row in rows]) for key in rows[0])
    assert tokens.tolist() == [*BYTES.encode("ab"), 0, *BYTES.encode("cdefgh"), 0, 0, 0]
    assert document.tolist() == [1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 0, 0]
    assert scored.tolist() == [True] * 10 + [False] * 2


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, f"assistant{END}hm</think> naïve {END}user{END}"),
        (REWRITING, f"assistant{END}hm</think> naïve {END}user{END}"),
    ],
    ids=["plain", "rewriting"],
)
def test_only_the_assistants_words_and_their_end_are_scored(template, expected):
    tokenizer = dataclasses.replace(BYTES, chat_template=template)
    turns = chat("assistant", "assistant", "猫?", "hm</think> naïve ", "more", "user")
    scored = [tokens[counts] for tokens, counts, *_ in encoded(turns, tokenizer=tokenizer)]
    assert tokenizer.decode(np.concatenate(scored).tolist(), special_tokens=True) == expected


def test_a_chat_is_one_document_in_one_row_and_the_users_turn_is_part_of_it():
    documents = encoded("some text", chat("Why?", "So."), chat("no reply, so no row"))
    size = len(documents[1].tokens)
    _, row = pack(documents, seq_len=size + 2)
    assert row["document"].tolist() == [1] * size + [0] * 2
    assert BYTES.decode(row["tokens"][row["scored"]].tolist()) == "So."


def test_a_template_that_writes_the_date_gives_the_same_rows_on_any_day():
    dated = dataclasses.replace(BYTES, chat_template="{{ strftime_now('%Y') }}" + REWRITING)
    [(tokens, *_)] = encoded(chat("a", "b"), tokenizer=dated)
    assert BYTES.decode(tokens.tolist())[:4] == "2025" != dated.render_chat(chat("a"))[:4]


def test_a_bad_chat_is_reported_with_its_location():
    with pytest.raises(UsageError, match="line 7: each chat message needs"):
        encoded([{"from": "human", "value": "Hi"}])


def numbered(first, count):
    return [{"n": np.array(first + number)} for number in range(count)]


@pytest.mark.parametrize("size", [1, 5, 13])
def test_each_epoch_has_every_row_and_any_batch_can_be_the_first(size):
    def take(first, offsets=range(size)):
        starts = range(first * size, 25 * size, size)
        return np.array(
            [b["n"] for b in batches(stream([(numbered(0, 12), 1.0)], 0), starts, offsets)]
        )

    rows = take(0).ravel().tolist()
    assert len(rows) == 25 * size
    assert sorted(rows[:12]) == sorted(rows[12:24]) == list(range(12)) and rows[:12] != rows[12:24]
    np.testing.assert_array_equal(take(4), take(0)[4:])
    np.testing.assert_array_equal(take(0, offsets=[size - 1]), take(0)[:, -1:])


def test_a_mixture_follows_its_weights_whatever_the_sizes():
    weights = [67.0, 17.0, 11.0, 4.5, 0.5]
    rows = stream([(numbered(100 * i, 3 + 20 * i), w) for i, w in enumerate(weights)], 0)
    counts = np.bincount([rows[index]["n"] // 100 for index in range(200)])
    np.testing.assert_allclose(counts, 2 * np.array(weights), atol=2)
