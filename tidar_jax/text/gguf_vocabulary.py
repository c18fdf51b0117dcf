"""Writes a tokenizer as GGUF metadata: the inverse of `gguf_tokenizer`."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from tidar_jax.errors import UsageError
from tidar_jax.text.gguf_tokenizer import (
    END_KEYS,
    GEMMA4,
    NEVER_STRIP,
    SHOWN_CONTROL,
    SPECIAL,
    SPLITTINGS,
    TEMPLATE_KEY,
    UNSPLIT,
    Vocabulary,
    backend_of,
)
from tidar_jax.text.tokenizer import Tokenizer

PROBE = (
    "It'S said:\n\n  we'll pay 1234567.89€ for a camelCase/\ncafé,\tor 東京 (🙂)...\r\n  1 + 1 "
    "हिन्दी "
)
"""A test text that every known pre-tokenizer splits differently."""
CHAT = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi!"},
    {"role": "user", "content": "Why?"},
]
STRIPPING_NAME = "phi3"
"""For a model with this name, llama.cpp's special tokens absorb the white space after them."""


def metadata_of(
    tokenizer: Tokenizer | None, vocab_size: int, end_tokens: tuple[int, ...]
) -> dict[str, Any]:
    vocabulary = _vocabulary(tokenizer, vocab_size) if tokenizer else Vocabulary()
    ids = vocabulary.ids | _end_ids(vocabulary, end_tokens)
    values = vocabulary.model_dump(exclude={"ids"}, by_alias=True)
    values |= {f"{key}_token_id": ids[key] for key in ids}
    values["scores"] = values["scores"] if vocabulary.model == "llama" else []
    metadata = {f"tokenizer.ggml.{key}": v for key, v in values.items() if v not in (None, [])}
    if vocabulary.strips_after_special:
        metadata["general.name"] = STRIPPING_NAME
    if tokenizer and tokenizer.chat_template:
        metadata[TEMPLATE_KEY] = tokenizer.chat_template
    if tokenizer and (named := tokenizer.named_templates):
        metadata |= {f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()}
        metadata["tokenizer.chat_templates"] = list(named)
    return metadata


def _end_ids(vocabulary: Vocabulary, end_tokens: tuple[int, ...]) -> dict[str, int]:
    """Assigns end tokens to GGUF's three keys. llama.cpp recognises some others by their text."""
    # Templates write `eos_token`, so that one keeps its place.
    ends = sorted(end_tokens, key=lambda token: token != vocabulary.ids.get("eos"))
    known = vocabulary.ends_by_text()
    named = [*ends[:1], *(token for token in ends[1:] if token not in known)]
    if left_out := named[len(END_KEYS) :]:
        raise UsageError(
            f"a GGUF file can name three end tokens, so llama.cpp would not stop at {left_out}; "
            "export a folder, or shorten eos_token_id in generation_config.json"
        )
    return dict(zip(END_KEYS, named, strict=False))


def _vocabulary(tokenizer: Tokenizer, vocab_size: int) -> Vocabulary:
    """GGUF only names its pre-tokenizer, so each candidate is tested against the tokenizer."""
    probes = _probes(tokenizer)
    wanted = [tokenizer.backend.encode(text).ids for text in probes]
    for vocabulary in _candidates(tokenizer, vocab_size):
        backend = backend_of(vocabulary)
        if [backend.encode(text).ids for text in probes] == wanted:
            return vocabulary
    raise UsageError(
        "GGUF has no form that we know for this tokenizer: llama.cpp would split text "
        "otherwise; export a folder"
    )


def _probes(tokenizer: Tokenizer) -> list[str]:
    """Plain text, text around a special token, and a chat as the model's template writes it."""
    added = tokenizer.backend.get_added_tokens_decoder().values()
    special = [token.content for token in added if token.special][-1:]
    probes = [PROBE, *(f"{token}Hello{token}again" for token in special)]
    with contextlib.suppress(UsageError):  # there is no template, or it rejects this chat
        probes.append(tokenizer.render_chat(CHAT))
    return probes


def _pieces(backend: Any) -> list[Any]:
    return backend.pre_tokenizer.pre_tokenize_str(PROBE) if backend.pre_tokenizer else []


def _candidates(tokenizer: Tokenizer, vocab_size: int) -> Iterator[Vocabulary]:
    backend = tokenizer.backend
    model, added = json.loads(backend.to_str())["model"], backend.get_added_tokens_decoder()
    if model["type"] != "BPE":
        return

    def kind_of(index: int, token: str | None) -> int:
        if token is None:
            return TokenType.UNUSED
        if token == model["unk_token"]:
            return TokenType.UNKNOWN
        if index in added:
            is_hidden = added[index].special and token not in SHOWN_CONTROL
            return TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
        is_byte = model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    tokens = list(map(backend.id_to_token, range(vocab_size)))
    named = {key: tokenizer.special_tokens.get(name) for name, key in SPECIAL.items()}
    named["unknown"] = model["unk_token"] or named["unknown"]
    ids = {key: tokens.index(token) for key, token in named.items() if token and token in tokens}
    around = tokenizer.encode("")
    shared: dict[str, Any] = {
        "tokens": [token or f"[PAD{index}]" for index, token in enumerate(tokens)],
        "token_type": [int(kind_of(index, token)) for index, token in enumerate(tokens)],
        "ids": ids,
        "add_bos_token": around[:1] == [ids.get("bos")],
        "add_eos_token": around[around[:1] == [ids.get("bos")] :] == [ids.get("eos")],
    }
    # llama.cpp refuses a model of STRIPPING_NAME that lacks one of these tokens.
    can_strip = {*NEVER_STRIP, "</s>"} <= {*tokens} and any(t.rstrip for t in added.values())
    for strips in (True, False) if can_strip else (False,):
        forms = (
            _text_forms(model, tokens) if model["byte_fallback"] else _byte_forms(backend, model)
        )
        for form in forms:
            if form["model"] != "llama" or "unknown" in ids:
                yield Vocabulary(**form, **shared, strips_after_special=strips)


def _text_forms(model: dict[str, Any], tokens: list[str | None]) -> Iterator[dict[str, Any]]:
    """llama.cpp's SentencePiece adds a space after every special token, or none at all. A tokenizer
    that adds one only at the start, as Mistral's does, must be written as a BPE."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    scores = [-float(ranks.get(token or "", len(model["merges"]))) for token in tokens]
    for prefixed in (True, False):
        yield {"model": "llama", "scores": scores, "add_space_prefix": prefixed}
    if not any("\n" in merged for merged in ranks):  # it would split the text at line ends
        yield _bpe_form(UNSPLIT, model) | {"metaspace.prepend_scheme": "first"}
    yield _bpe_form(GEMMA4, model)


def _byte_forms(backend: Any, model: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for names, splitting in SPLITTINGS.items():
        same_pieces = _pieces(backend_of(Vocabulary(model="gpt2", pre=names[0]))) == _pieces(
            backend
        )
        if same_pieces and splitting.whole_words == model["ignore_merges"]:
            yield _bpe_form(names[0], model)


def _bpe_form(pre: str, model: dict[str, Any]) -> dict[str, Any]:
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gpt2", "pre": pre, "merges": merges, "add_space_prefix": False}
