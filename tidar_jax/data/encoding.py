"""Tokenizes documents, and marks the tokens that count in the loss ("scored" tokens)."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.data.documents import Document
from tidar_jax.data.read_stats import ReadStats
from tidar_jax.errors import UsageError
from tidar_jax.text import chat
from tidar_jax.text.conversation import plain_turns
from tidar_jax.text.reasoning import split_reasoning
from tidar_jax.text.tokenizer import Tokenizer
from tidar_jax.text.transcript import is_scored

log = logging.getLogger(__name__)
BATCH_CHARACTERS = 1 << 18
FIXED_DAY = datetime(2025, 1, 1)
EMPTY_REPLY, MAX_ROWS_LOGGED = "with an empty reply", 20


class Encoded(NamedTuple):
    tokens: np.ndarray
    scored: np.ndarray
    is_chat: bool = False
    has_prompt: bool = False
    """Whether the scored tokens depend on a prompt, so that the document must not be split."""


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer with its own chat template or, if it has none, with a plain one."""
    template = tokenizer.chat_template or chat.PLAIN_TEMPLATE
    return dataclasses.replace(tokenizer, chat_template=template)


def undated(tokenizer: Tokenizer | None) -> Tokenizer | None:
    """Fixes the date that some templates render, so that a run's data is the same on any day."""
    return tokenizer and dataclasses.replace(tokenizer, today=FIXED_DAY)


def tokenizer_facts(tokenizer: Tokenizer | None) -> Any:
    """Everything that determines the tokenizer's output, for use in a cache key."""
    if tokenizer is None:
        return None
    templates = [for_chat(tokenizer).chat_template, tokenizer.named_templates]
    return [tokenizer.backend.to_str(), *templates, tokenizer.special_tokens]


def encode(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    end: list[int],
    stats: ReadStats | None = None,
) -> Iterator[Encoded]:
    """Tokenizes documents. `stats` counts the chats that are left out.

    A text is scored in full, and `end` is appended to it. In a chat, only the assistant's turns are
    scored. In a prompt with a completion, only the completion is.
    """
    texts: list[str] = []
    characters, roles, stats = 0, set(chat.ROLES), stats or ReadStats()
    for document in documents:
        is_text = isinstance(document.content, str) and not document.prompt
        if is_text:
            texts.append(document.content)
            characters += len(document.content)
        if characters >= BATCH_CHARACTERS or not is_text:
            yield from _encode_texts(texts, tokenizer, end)
            texts, characters = [], 0
        if document.prompt:
            yield _encode_completion(document, tokenizer, end)
        elif not is_text:
            for role in {str(chat.role_of(turn)) for turn in document.content} - roles:
                notice = "%s: the role %r is unknown, so its turns are not scored"
                log.warning(notice, document.where, role)
                roles.add(role)
            try:
                if any(map(_is_empty_reply, plain_turns(document.content))):
                    _leave_out(document, stats)
                else:
                    yield from _encode_chat(document.content, document.tools, tokenizer)
            except UsageError as error:
                raise UsageError(f"{document.where}: {error}") from None
    yield from _encode_texts(texts, tokenizer, end)


def turn_end(tokenizer: Tokenizer) -> int | None:
    """The token with which the template closes the assistant's turn, if it has one for that."""
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    try:
        [(tokens, scored, *_)] = _encode_chat(turns, None, tokenizer)
    except UsageError:  # the template rejects this minimal chat
        return None
    last = tokens[scored][-1:].tolist()
    return next((t for t in last if t in tokenizer.backend.get_added_tokens_decoder()), None)


def _is_empty_reply(turn: chat.Turn) -> bool:
    """Logs have empty replies where a request failed. They would teach a model to be silent."""
    if not is_scored(turn) or "tool_calls" in turn:
        return False
    return not split_reasoning(turn)[1]["content"].strip()


def _leave_out(document: Document, stats: ReadStats) -> None:
    stats.left_out[EMPTY_REPLY] += 1
    if (count := stats.left_out[EMPTY_REPLY]) <= MAX_ROWS_LOGGED:
        more = "; further such rows are only counted" if count == MAX_ROWS_LOGGED else ""
        log.warning("%s is left out: an assistant's turn has no content%s", document.where, more)


def _encode_texts(texts: list[str], tokenizer: Tokenizer, end: list[int]) -> Iterator[Encoded]:
    ending = tokenizer.decode(end, special_tokens=True)
    trimmed = [_strip_after(ending, text) for text in texts]
    encoded = [_with_end(ids, end) for ids in tokenizer.encode_all(trimmed)]
    return (Encoded(np.array(ids, np.int32), np.ones(len(ids), bool)) for ids in encoded)


def _encode_completion(document: Document, tokenizer: Tokenizer, end: list[int]) -> Encoded:
    """Encodes prompt and completion as one text, so that they join as they do in decoding."""
    text = document.prompt + _strip_after(
        tokenizer.decode(end, special_tokens=True), document.content
    )
    ids, (text_ids, offsets) = tokenizer.encode(text), tokenizer.encode_with_offsets(text)
    added = next(at for at in range(len(ids)) if ids[at : at + len(text_ids)] == text_ids)
    first = added + sum(stop <= len(document.prompt) for _, stop in offsets)
    tokens = np.array(_with_end(ids, end), np.int32)
    return Encoded(tokens, np.arange(len(tokens)) >= first, has_prompt=True)


def _strip_after(ending: str, text: str) -> str:
    """Strips trailing white space if the text itself ends with the end token."""
    return text.rstrip() if ending and text.rstrip().endswith(ending) else text


def _with_end(ids: list[int], end: list[int]) -> list[int]:
    return ids if ids[-1:] == end else ids + end


def _encode_chat(
    messages: chat.Messages, tools: list[dict[str, Any]] | None, tokenizer: Tokenizer
) -> Iterator[Encoded]:
    """Yields one document, or several if the template drops the reasoning of earlier replies."""
    tokenizer = dataclasses.replace(for_chat(tokenizer), today=FIXED_DAY)
    for transcript in tokenizer.transcripts(messages, tools):
        ids, offsets = tokenizer.encode_with_offsets(transcript)
        starts, stops = np.array(offsets).reshape(-1, 2).T
        scored = np.zeros(len(ids), bool)
        for first, closing in transcript.replies:
            scored |= (stops > first) & (starts <= closing)
        yield Encoded(np.array(ids, np.int32), scored, is_chat=True, has_prompt=True)
