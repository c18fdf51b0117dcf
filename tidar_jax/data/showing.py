"""Shows packed rows as text, so that a user can check what a model will learn from."""

import itertools
from collections.abc import Iterator

from tidar_jax.data.packing import Row
from tidar_jax.text.tokenizer import Tokenizer

OPEN, CLOSE = "⟦", "⟧"
COLUMNS = ("tokens", "scored")
LEGEND = f"Scored tokens are between {OPEN} and {CLOSE}."


def documents_in(row: Row, tokenizer: Tokenizer | None) -> Iterator[str]:
    """Yields each document with its scored tokens marked. The first token is never scored."""
    for number in range(1, row["document"].max() + 1):
        tokens, scored = (row[key][row["document"] == number].tolist() for key in COLUMNS)
        text, start = "", 0
        for counts, run in itertools.groupby([False, *scored[1:]]):
            stop = start + len(list(run))
            words = _words(tokens[start:stop], tokenizer, continues=start > 0)
            text, start = text + (f"{OPEN}{words}{CLOSE}" if counts else words), stop
        yield "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _words(tokens: list[int], tokenizer: Tokenizer | None, continues: bool) -> str:
    if tokenizer is None:
        return str(tokens)
    decode = tokenizer.decode_continuation if continues else tokenizer.decode
    return decode(tokens, special_tokens=True)
