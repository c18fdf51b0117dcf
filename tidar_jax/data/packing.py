"""Packs documents end to end into rows of one length."""

from collections.abc import Sequence

import numpy as np

from tidar_jax.text.tokenizer import Tokenizer

Row = dict[str, np.ndarray]
DOCUMENTS_AT_ONCE = 1024


def pack(documents: Sequence[str], tokenizer: Tokenizer, end: list[int], seq_len: int) -> list[Row]:
    """A document that does not fit goes on in the next row. Each row has:

    tokens    the ids, with `end` after each document and zeros after the last
    document  which document each token is in: this alone decides what it attends to
    scored    whether predicting it counts in the loss
    """
    encoded = [
        np.array(ids + end, np.int32)
        for first in range(0, len(documents), DOCUMENTS_AT_ONCE)
        for ids in tokenizer.encode_all(list(documents[first : first + DOCUMENTS_AT_ONCE]))
    ]
    owners = np.repeat(np.arange(1, len(encoded) + 1, dtype=np.int32), list(map(len, encoded)))

    def in_rows(flat: np.ndarray) -> np.ndarray:
        return np.pad(flat, (0, -len(flat) % seq_len)).reshape(-1, seq_len)

    return [
        {"tokens": tokens, "document": document, "scored": document > 0}
        for tokens, document in zip(in_rows(np.concatenate(encoded)), in_rows(owners), strict=True)
    ]
