"""A model's tokens as llguidance sees them: each is either text, or a special token with no text.

By default, llguidance treats every added token of the form `<…>` as special, and so bans
`<table>` or `<think>` wherever a grammar asks for text. Here a token that shows in a reply is text.
"""

import functools

import tokenizers
from llguidance import LLTokenizer, TokenizerWrapper

from tidar_jax.engine.grammars.constraint import Vocabulary
from tidar_jax.engine.loading.model import Model
from tidar_jax.errors import UsageError, first_line
from tidar_jax.text import harmony
from tidar_jax.text.reply_parser import ALL_MARKERS

PLACEHOLDER_END = "<|tidar-jax has no end token|>"
SPECIAL_PREFIX = b"\xff"
"""llguidance marks a special token with this byte, which no text holds."""


def vocabulary_of(model: Model) -> Vocabulary:
    """The first call for a tokenizer takes a second or so."""
    assert model.tokenizer
    config = model.params.config
    return _vocabulary(model.tokenizer.backend, config.vocab_size, config.end_tokens)


def silent_tokens(model: Model) -> list[int]:
    """The special tokens that neither show in a reply nor end it."""
    assert model.tokenizer
    config = model.params.config
    special = _special_tokens(model.tokenizer.backend)
    return [t for t in special if t not in config.end_tokens and t < config.vocab_size]


@functools.lru_cache(maxsize=4)
def _special_tokens(backend: tokenizers.Tokenizer) -> list[int]:
    added = backend.get_added_tokens_decoder().items()
    return [
        number
        for number, token in added
        if (token.special and token.content not in ALL_MARKERS) or token.content in harmony.MARKERS
    ]


@functools.lru_cache(maxsize=4)
def _vocabulary(backend: tokenizers.Tokenizer, size: int, ends: tuple[int, ...]) -> Vocabulary:
    placeholder_end = None
    if not (known := [token for token in ends if backend.id_to_token(token) is not None]):
        backend = tokenizers.Tokenizer.from_str(backend.to_str())  # llguidance needs an end token
        backend.add_special_tokens([PLACEHOLDER_END])
        placeholder_end = backend.get_vocab_size() - 1
        known = [placeholder_end]
    try:
        tokens = LLTokenizer(TokenizerWrapper(_TokenBytes(backend, size, known)), eos_token=known)
    except ValueError as error:
        raise UsageError(f"this tokenizer cannot follow a grammar: {first_line(error)}") from None
    return Vocabulary(tokens, size, placeholder_end)


class _TokenBytes:
    """The tokenizer that llguidance would make, with our choice of special tokens. Its attributes
    are those that `TokenizerWrapper` reads."""

    def __init__(self, backend: tokenizers.Tokenizer, size: int, ends: list[int]) -> None:
        size = max(size, backend.get_vocab_size())
        self._default = default = LLTokenizer(backend.to_str(), size, ends, slices=[])
        self._special = {*_special_tokens(backend), *ends}
        self.eos_token_id, self.bos_token_id = ends[0], None
        self.tokens = [default.decode_bytes([number]) for number in range(size)]
        for number, token in backend.get_added_tokens_decoder().items():
            if default.is_special_token(number) or not token.content.isascii():
                self.tokens[number] = token.content.encode()
        for number in range(size):
            if number in self._special or backend.id_to_token(number) is None:
                self.tokens[number] = SPECIAL_PREFIX + self.tokens[number]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text that a grammar forces. A special token spelled out in it stays text."""
        tokens = []
        for token in self._default.tokenize_bytes(text):
            if token in self._special:
                tokens += self._default.greedy_tokenize(self.tokens[token][1:].decode())
            else:
                tokens.append(token)
        return tokens
