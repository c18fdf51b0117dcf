import itertools

import numpy as np

from tidar_jax.data.batches import batches
from tidar_jax.data.packing import pack
from tidar_jax.text.tokenizer import train_tokenizer


def test_packing_loses_nothing_and_marks_documents_and_padding():
    tokenizer = train_tokenizer([], 257)
    rows = pack(["ab", "cdefg"], tokenizer, [0], seq_len=4)
    tokens, document, scored = (np.concatenate([row[key] for row in rows]) for key in rows[0])
    assert tokens.tolist() == [*tokenizer.encode("ab"), 0, *tokenizer.encode("cdefg"), 0, 0, 0, 0]
    assert document.tolist() == [1, 1, 1, 2, 2, 2, 2, 2, 2, 0, 0, 0]
    assert scored.tolist() == [True] * 9 + [False] * 3


def test_each_epoch_has_every_row_and_any_batch_can_be_the_first():
    def take(first, count):
        return np.concatenate(
            list(itertools.islice(batches(range(12), 4, 0, first), count))
        ).tolist()

    both = take(0, 6)
    assert sorted(both[:12]) == sorted(both[12:]) == list(range(12)) and both[:12] != both[12:]
    assert take(4, 2) == both[16:]
