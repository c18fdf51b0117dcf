"""A tokenizer as a GGUF file's metadata: the inverse of `gguf_tokenizer`."""

import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

from gguf import TokenType

from tidar_jax.errors import UsageError
from tidar_jax.text.gguf_tokenizer import SPECIAL, SPLITTINGS, Vocabulary, backend_of
from tidar_jax.text.tokenizer import Tokenizer

PROBE = "It'S said:\n\n  we'll pay 1234567.89€ for a camelCase/\ncafé,\tor 東京 (🙂)...\r\n  1 + 1 "
"""A text that each way of splitting splits in its own way."""
END_KEYS = ("eos", "eot", "eom")


def metadata_of(
    tokenizer: Tokenizer | None, vocab_size: int, end_tokens: tuple[int, ...]
) -> dict[str, Any]:
    vocabulary = _vocabulary(tokenizer, vocab_size) if tokenizer else Vocabulary()
    # Templates write `eos_token`, so that one keeps its place.
    ends = sorted(end_tokens, key=lambda token: token != vocabulary.ids.get("eos"))
    if left_out := ends[len(END_KEYS) :]:
        warnings.warn(f"GGUF has room for three end tokens, and not for {left_out}", stacklevel=1)
    ids = vocabulary.ids | dict(zip(END_KEYS, ends, strict=False))
    values = vocabulary.model_dump(exclude={"ids"}) | {f"{key}_token_id": ids[key] for key in ids}
    values["scores"] = values["scores"] if vocabulary.model == "llama" else []
    metadata = {f"tokenizer.ggml.{key}": v for key, v in values.items() if v not in (None, [])}
    template = tokenizer and tokenizer.chat_template
    return metadata | ({"tokenizer.chat_template": template} if template else {})


def _vocabulary(tokenizer: Tokenizer, vocab_size: int) -> Vocabulary:
    """The file can only name a way of splitting, so each is tried against the tokenizer itself."""
    own = tokenizer.backend
    for vocabulary in _candidates(tokenizer, vocab_size):
        backend = backend_of(vocabulary)
        splits = vocabulary.model == "llama" or _pieces(backend) == _pieces(own)
        if splits and backend.encode(PROBE).ids == own.encode(PROBE).ids:
            return vocabulary
    raise UsageError(
        "GGUF has no form that we know for this tokenizer: it would split text otherwise"
    )


def _pieces(backend: Any) -> list[Any]:
    return backend.pre_tokenizer.pre_tokenize_str(PROBE) if backend.pre_tokenizer else []


def _candidates(tokenizer: Tokenizer, vocab_size: int) -> Iterator[Vocabulary]:
    own = tokenizer.backend
    model, added = json.loads(own.to_str())["model"], own.get_added_tokens_decoder()
    if model["type"] != "BPE":
        return

    def kind_of(index: int, token: str | None) -> int:
        if token is None:
            return TokenType.UNUSED
        if token == model["unk_token"]:
            return TokenType.UNKNOWN
        if index in added:
            return TokenType.CONTROL if added[index].special else TokenType.USER_DEFINED
        is_byte = model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    tokens = list(map(own.id_to_token, range(vocab_size)))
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
    if model["byte_fallback"] and "unknown" in ids:
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(token or "", len(model["merges"]))) for token in tokens]
        for prefixed in (True, False):
            yield Vocabulary(model="llama", scores=scores, add_space_prefix=prefixed, **shared)
        return
    merges, pieces = [" ".join(pair) for pair in model["merges"]], _pieces(own)
    for names, splitting in SPLITTINGS.items():
        bare = Vocabulary(model="gpt2", pre=names[0], add_space_prefix=False)
        if splitting.whole_words == model["ignore_merges"] and _pieces(backend_of(bare)) == pieces:
            yield bare.model_copy(update=shared | {"merges": merges})
