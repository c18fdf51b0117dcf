"""Stop strings, which may begin and end anywhere within tokens and drafts."""

import bisect
from collections.abc import Sequence

from tidar_jax.text.tokenizer import Tokenizer


def cut_at_stop(
    tokenizer: Tokenizer, token_ids: list[int], stops: Sequence[str]
) -> tuple[list[int], str] | None:
    """The tokens up to the one that completes a stop string, and the text before that string."""
    if not stops:
        return None
    # Special tokens are no part of the text, unless one is itself a stop string.
    special = any(not tokenizer.decode(tokenizer.encode(stop)) for stop in stops)

    def has_stop(count: int) -> bool:
        text = tokenizer.decode(token_ids[:count], special_tokens=special)
        return any(stop in text for stop in stops)

    if not has_stop(len(token_ids)):
        return None
    kept = token_ids[: bisect.bisect_left(range(len(token_ids)), True, key=has_stop)]
    text = tokenizer.decode(kept, special_tokens=special)
    return kept, text[: min(text.index(stop) for stop in stops if stop in text)]
