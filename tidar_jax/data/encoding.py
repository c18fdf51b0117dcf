"""Turns documents into tokens, and says which of them the loss counts."""

import dataclasses
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.data.sources import Document
from tidar_jax.errors import UsageError
from tidar_jax.text import chat
from tidar_jax.text.tokenizer import Tokenizer

CHARACTERS_AT_ONCE = 1 << 18
FIXED_DAY = datetime(2025, 1, 1)


class Encoded(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray
    is_chat: bool = False


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with its own chat template or, if it has none, with a plain one."""
    template = tokenizer.chat_template or chat.PLAIN_TEMPLATE
    return dataclasses.replace(tokenizer, chat_template=template)


def undated(tokenizer: Tokenizer | None) -> Tokenizer | None:
    """Some templates write today's date, and a run's data must be the same on any day."""
    return tokenizer and dataclasses.replace(tokenizer, today=FIXED_DAY)


def tokenizer_facts(tokenizer: Tokenizer | None) -> Any:
    """All that decides its tokens, for a cache key."""
    if tokenizer is None:
        return None
    return [tokenizer.backend.to_str(), for_chat(tokenizer).chat_template, tokenizer.special_tokens]


def encode(
    documents: Iterable[Document], tokenizer: Tokenizer, end: list[int]
) -> Iterator[Encoded]:
    """All of a text counts, and `end` follows it. Of a chat, only the assistant's turns count."""
    texts: list[str] = []
    characters = 0
    for document in documents:
        is_text = isinstance(document.content, str)
        if is_text:
            texts.append(document.content)
            characters += len(document.content)
        if characters >= CHARACTERS_AT_ONCE or not is_text:
            yield from _encode_texts(texts, tokenizer, end)
            texts, characters = [], 0
        if not is_text:
            yield _encode_chat(document, for_chat(tokenizer))
    yield from _encode_texts(texts, tokenizer, end)


def _encode_texts(texts: list[str], tokenizer: Tokenizer, end: list[int]) -> Iterator[Encoded]:
    for ids in tokenizer.encode_all(texts):
        yield Encoded(np.array(ids + end, np.int32), np.ones(len(ids) + len(end), bool))


def _encode_chat(document: Document, tokenizer: Tokenizer) -> Encoded:
    assert tokenizer.chat_template is not None
    try:
        variables = tokenizer.template_variables(FIXED_DAY)
        text, replies = chat.transcript(tokenizer.chat_template, document.content, variables)
        ids, offsets = tokenizer.encode_with_offsets(text)
    except UsageError as error:
        raise UsageError(f"{document.where}: {error}") from None
    starts, stops = np.array(offsets).reshape(-1, 2).T
    scored = np.zeros(len(ids), bool)
    for first, closing in replies:
        scored |= (stops > first) & (starts <= closing)
    return Encoded(np.array(ids, np.int32), scored, is_chat=True)
