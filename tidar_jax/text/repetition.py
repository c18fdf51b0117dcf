"""Looping text is easy to draft, so every acceptance figure comes with a repetition score."""

from collections.abc import Sequence


def repetition(token_ids: Sequence[int]) -> float:
    """The share of a reply's 4-grams that occur earlier in it."""
    grams = [tuple(token_ids[at : at + 4]) for at in range(len(token_ids) - 3)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0
