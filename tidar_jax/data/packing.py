"""Packs documents end to end into rows of one length."""

from collections.abc import Iterable, Iterator

import numpy as np

from tidar_jax.data.encoding import Encoded
from tidar_jax.data.read_stats import ReadStats

Row = dict[str, np.ndarray]
COLUMNS = {"tokens": np.int32, "document": np.int32, "scored": np.bool_}


def fitted(documents: Iterable[Encoded], seq_len: int, stats: ReadStats) -> Iterator[Encoded]:
    """Truncates chats and completions to one row, and drops those with nothing to score.

    Continuing in the next row would separate a reply from its question. `stats` counts both
    cases.
    """
    for document in documents:
        tokens, scored, *_ = document
        if not document.has_prompt:
            yield document
        elif not scored.any():
            stats.left_out["with no assistant's turn to score"] += 1
        elif not scored[:seq_len].any():
            stats.left_out["whose prompt fills data.seq_len"] += 1
        else:
            stats.cut_short += len(tokens) > seq_len and bool(scored[seq_len:].any())
            yield document._replace(tokens=tokens[:seq_len], scored=scored[:seq_len])


def pack(documents: Iterable[Encoded], seq_len: int, *, whole: bool = False) -> Iterator[Row]:
    """Each row has:

    tokens    the ids, and zeros after the last
    document  which document each token is in, or 0: this alone decides what it attends to
    scored    whether predicting it counts in the loss

    A text that does not fit continues in the next row. A chat or a completion, or with `whole` any
    document, starts a new row instead. Rows with no scored token are dropped.
    """

    def rows() -> Iterator[Row]:
        row, used = empty_row(seq_len), 0
        for tokens, scored, _, has_prompt in documents:
            if used and (whole or has_prompt) and used + len(tokens) > seq_len:
                yield row
                row, used = empty_row(seq_len), 0
            while size := min(len(tokens), seq_len - used):
                span = slice(used, used + size)
                row["tokens"][span], row["scored"][span] = tokens[:size], scored[:size]
                row["document"][span] = row["document"][used - 1] + 1
                tokens, scored, used = tokens[size:], scored[size:], used + size
                if used == seq_len:
                    yield row
                    row, used = empty_row(seq_len), 0
        yield row

    return (row for row in rows() if row["scored"][1:].any())


def empty_row(seq_len: int) -> Row:
    return {name: np.zeros(seq_len, dtype) for name, dtype in COLUMNS.items()}
