"""Reads a GGUF file's tokenizer (byte-level BPE or SentencePiece) and its chat template.

The file stores the tokens and their merges or scores, but only the name of the pre-tokenizer.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import tokenizers
from gguf import TokenType
from pydantic import BaseModel, Field, NonNegativeInt, model_validator
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from tidar_jax.errors import UsageError, first_line, validated
from tidar_jax.text import markers
from tidar_jax.text.tokenizer import Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
WORDS_WITH_MARKS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
SIGNS_WITHOUT_MARKS = r" ?[^\s\p{L}\p{M}\p{N}]+"
SIGNS, BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"


class Splitting(NamedTuple):
    """A pre-tokenizer: how text is split into pieces before BPE."""

    patterns: tuple[str, ...]
    """Applied in order, each to the pieces from the previous one."""
    whole_words: bool = False
    """A piece that is in the vocabulary skips the merges. Also implies a start token by default."""
    composes: bool = False
    """Text is first normalised to NFC, as the model's original tokenizer does."""


LLAMA3 = (rf"{WORDS}|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{BLANKS}",)
SPLITTINGS = {
    ("gpt-2", "phi-2", "olmo"): Splitting((GPT2_WORDS,)),
    ("smollm", "starcoder", "refact", "command-r"): Splitting((r"\p{N}", GPT2_WORDS)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): Splitting(LLAMA3, whole_words=True),
    ("smaug-bpe", "dbrx"): Splitting(LLAMA3),
    ("qwen2", "deepseek-r1-qwen", "megrez"): Splitting(
        (rf"{WORDS}|\p{{N}}|{SIGNS}[\r\n]*|{BLANKS}",), composes=True
    ),
    ("qwen35",): Splitting(
        (rf"{WORDS_WITH_MARKS}|\p{{N}}|{SIGNS_WITHOUT_MARKS}[\r\n]*|{BLANKS}",), composes=True
    ),
    ("tekken", "pixtral"): Splitting(
        (rf"{CASED_WORDS}|\p{{N}}|{SIGNS}[\r\n/]*|{BLANKS}",), whole_words=True
    ),
    ("gpt-4o",): Splitting(
        (rf"(?:{CASED_WORDS}){ENDING}|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{BLANKS}",)
    ),
}
"""The pre-tokenizers, by their names in `tokenizer.ggml.pre`."""
UNSPLIT = "sarvam-moe"
"""The `pre` of a BPE that works like SentencePiece: on whole lines, with SPACE for a space."""
GEMMA4 = "gemma4"
"""Like UNSPLIT, as a `model` or a `pre`. A text always gets a start token, since llama.cpp adds one
whatever the file says, and early files said otherwise."""
SHOWN_CONTROL = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
"""Control tokens of Gemma 4 that its files mark as user-defined, so that llama.cpp's parser sees
them. We restore their type, or a message could contain them."""
END_KEYS = ("eos", "eot", "eom")
FILE_END_KEYS = ("fim_pad", "fim_rep", "fim_sep")
TEMPLATE_KEY = "tokenizer.chat_template"
SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)


class Vocabulary(BaseModel):
    """The keys that begin with `tokenizer.ggml.`."""

    model: str = "none"
    pre: str = "default"
    tokens: list[str] = []
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    """For SentencePiece: a space goes before a text, and after each special token in it."""
    prepend_scheme: Literal["never", "first", "always"] | None = Field(
        default=None, alias="metaspace.prepend_scheme"
    )
    """For UNSPLIT. With "first", a space is added only at the start of a text."""
    strips_after_special: bool = Field(default=False, exclude=True)
    """Phi-3's special tokens absorb following white space. llama.cpp detects it by model name."""
    ids: dict[str, NonNegativeInt] = Field(default={})
    """The special tokens' ids, by the prefix of their keys, such as `bos`."""

    @model_validator(mode="after")
    def _check(self) -> "Vocabulary":
        self.token_type = self.token_type or [TokenType.NORMAL] * len(self.tokens)
        self.scores = self.scores or [0.0] * len(self.tokens)
        if not len(self.tokens) == len(self.token_type) == len(self.scores):
            raise ValueError("tokens, token_type and scores differ in length")
        if GEMMA4 in (self.model, self.pre):
            self.model, self.pre, self.add_bos_token = "gpt2", GEMMA4, True
        if self.tokens:  # some files use the largest integer for "none"
            self.ids = {name: at for name, at in self.ids.items() if at < len(self.tokens)}
        return self

    @property
    def has_text_tokens(self) -> bool:
        """Whether the tokens are stored as text, and not in byte-level encoding."""
        return self.model == "llama" or self.pre in (UNSPLIT, GEMMA4)

    def ends_by_text(self) -> list[int]:
        ids = {token: at for at, token in enumerate(self.tokens)}
        return markers.end_tokens(ids.get, lambda at: self.token_type[at] == TokenType.CONTROL)


def read(metadata: Mapping[str, Any], where: Any) -> Tokenizer | None:
    vocabulary = _vocabulary(metadata, where)
    if vocabulary.model in ("none", "no_vocab"):
        return None
    template = metadata.get(TEMPLATE_KEY)
    template = template if isinstance(template, str) else None
    named = {
        key.removeprefix(f"{TEMPLATE_KEY}."): text
        for key, text in metadata.items()
        if key.startswith(f"{TEMPLATE_KEY}.") and isinstance(text, str)
    }
    vocabulary.token_type = _types_with_markers(vocabulary, [template or "", *named.values()])
    try:
        backend = backend_of(vocabulary)
    except UsageError as error:
        raise UsageError(f"{where} has {error}") from None
    except Exception as error:  # tokenizers raises a bare Exception
        raise UsageError(f"{where} has a damaged tokenizer: {first_line(error)}") from None
    ids = vocabulary.ids
    special = {name: vocabulary.tokens[ids[key]] for name, key in SPECIAL.items() if key in ids}
    return Tokenizer(backend, template, special, named_templates=named)


def end_tokens(metadata: Mapping[str, Any], where: Any) -> tuple[int, ...]:
    """The end tokens that the file declares, plus those that are recognised by their text."""
    vocabulary = _vocabulary(metadata, where)
    ids = vocabulary.ids
    turn_ends, file_ends = (
        [ids[key] for key in keys if key in ids] for keys in (END_KEYS, FILE_END_KEYS)
    )
    return tuple(dict.fromkeys([*turn_ends, *vocabulary.ends_by_text(), *file_ends]))


def _types_with_markers(vocabulary: Vocabulary, templates: list[str]) -> list[int]:
    """Corrects the types of chat markers, which are split if a converter marks them as normal."""
    tokens, types = vocabulary.tokens, list(vocabulary.token_type)
    known, ends = set(tokens), set(vocabulary.ends_by_text())
    named = set(vocabulary.ids.values())
    written = {"<start_of_turn>"}.union(*map(markers.MARKER_SHAPE.findall, templates))

    def is_merged(token: str) -> bool:
        """Whether merges can produce the token. A byte-level BPE cannot: it splits at brackets."""
        cuts = range(1, len(token)) if vocabulary.has_text_tokens else ()
        return any(token[:cut] in known and token[cut:] in known for cut in cuts)

    for at, token in enumerate(tokens):
        if token in SHOWN_CONTROL:
            types[at] = TokenType.CONTROL
        if types[at] not in (TokenType.NORMAL, TokenType.UNUSED):
            continue
        is_named = at in named and markers.MARKER_SHAPE.fullmatch(token)
        if at in ends or is_named or markers.CONTROL_SHAPE.fullmatch(token):
            types[at] = TokenType.CONTROL
        elif token in written and not is_merged(token):
            # Pairs such as <think> and </think> are part of a reply's text, and must stay visible.
            tag = token.lstrip("</")
            is_paired = f"<{tag}" in known and f"</{tag}" in known and tag != "s>"
            types[at] = TokenType.USER_DEFINED if is_paired else TokenType.CONTROL
    return types


def _vocabulary(metadata: Mapping[str, Any], where: Any) -> Vocabulary:
    values = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    ids = {
        key.removesuffix("_token_id"): values[key] for key in values if key.endswith("_token_id")
    }
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if values.get("model") == "llama" else {}
    name = str(metadata.get("general.name")).lower()
    values["strips_after_special"] = "phi-3" in name or "phi3" in name
    return validated(Vocabulary, values | {"ids": defaults | ids}, f"{where}, tokenizer: ")


def backend_of(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    tokens = vocabulary.tokens
    ids = {token: index for index, token in enumerate(tokens)}
    if vocabulary.model == "gpt2" and vocabulary.has_text_tokens:
        backend, adds_start = _unsplit(vocabulary, ids), False
    elif vocabulary.model == "gpt2":
        backend, adds_start = _byte_level(vocabulary, ids)
    elif vocabulary.model == "llama":
        backend, adds_start = _sentencepiece(vocabulary, ids), True
    else:
        raise UsageError(f"the tokenizer {vocabulary.model!r}, which is not implemented")
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                token,
                special=kind in HIDDEN,
                normalized=False,
                rstrip=vocabulary.strips_after_special and token not in NEVER_STRIP,
            )
            for token, kind in zip(tokens, vocabulary.token_type, strict=True)
            if kind in (*HIDDEN, TokenType.USER_DEFINED)
        ]
    )
    adds_start = adds_start if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    wanted = {"bos": adds_start, "eos": vocabulary.add_eos_token}
    added = {key: vocabulary.ids[key] for key in wanted if wanted[key] and key in vocabulary.ids}
    backend.post_processor = processors.TemplateProcessing(
        single=[piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")],
        special_tokens=[
            {"id": key, "ids": [at], "tokens": [tokens[at]]} for key, at in added.items()
        ],
    )
    return backend


def _byte_level(vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    splitting = next((rule for names, rule in SPLITTINGS.items() if vocabulary.pre in names), None)
    if splitting is None:
        known = ", ".join(names[0] for names in SPLITTINGS)
        raise UsageError(
            f"the pre-tokenizer {vocabulary.pre!r}, which is not implemented; these are: {known}"
        )
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, _merges(vocabulary), ignore_merges=splitting.whole_words)
    )
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [
        pre_tokenizers.Split(tokenizers.Regex(rule), "isolated") for rule in splitting.patterns
    ]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.whole_words


def _sentencepiece(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    """SentencePiece as a BPE: it merges the adjacent pair that gives the highest-scoring token."""
    by_score = sorted(ids, key=lambda token: -vocabulary.scores[ids[token]])
    merges = [
        (token[:cut], token[cut:])
        for token in by_score
        if vocabulary.token_type[ids[token]] == TokenType.NORMAL
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = vocabulary.tokens[vocabulary.ids["unknown"]]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    prefixed = vocabulary.add_space_prefix
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
    )
    backend.decoder = _text_decoder(prefixed)
    return backend


def _unsplit(vocabulary: Vocabulary, ids: dict[str, int]) -> tokenizers.Tokenizer:
    unknown = vocabulary.tokens[vocabulary.ids["unknown"]] if "unknown" in vocabulary.ids else None
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, _merges(vocabulary), unk_token=unknown, byte_fallback=True)
    )
    scheme = vocabulary.prepend_scheme or "never"
    lines = pre_tokenizers.Split(tokenizers.Regex(r"\n+"), "isolated")
    spaces = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([spaces, lines])
    backend.decoder = _text_decoder(scheme != "never")
    return backend


def _merges(vocabulary: Vocabulary) -> Any:
    return [tuple(merge.split(" ", 1)) for merge in vocabulary.merges]


def _text_decoder(prefixed: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", int(prefixed))])
