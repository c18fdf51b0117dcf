import numpy as np
import pytest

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


@pytest.mark.parametrize("batch_size", [1, 5, 30])
def test_each_epoch_has_every_row_and_any_batch_can_be_the_first(batch_size):
    def take(first):
        return np.concatenate(list(batches(range(12), batch_size, 0, first, 25))).tolist()

    rows = take(0)
    assert len(rows) == 25 * batch_size
    assert sorted(rows[:12]) == sorted(rows[12:24]) == list(range(12)) and rows[:12] != rows[12:24]
    assert take(4) == rows[4 * batch_size :]
