"""The prompts with which a code model writes the text between a prefix and a suffix."""

from typing import NamedTuple

from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import Tokenizer

PREFIX, SUFFIX = "PREFIX", "SUFFIX"
BAR = "\uff5c"
FORMS = (
    # Qwen, CodeGemma and Granite 4
    ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),
    # StarCoder and Granite 3
    ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),
    # DeepSeek
    (f"<{BAR}fim▁begin{BAR}>", PREFIX, f"<{BAR}fim▁hole{BAR}>", SUFFIX, f"<{BAR}fim▁end{BAR}>"),
    # Code Llama
    ("▁<PRE>", PREFIX, "▁<SUF>", SUFFIX, "▁<MID>"),
    # Codestral
    ("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX),
)
"""Each is the order of its tokens and the two texts."""
ENDINGS = (
    *("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    *("<fim_pad>", "<file_sep>", "▁<EOT>"),
)
"""A model may end the middle with any of these, although its config lists none as an end token."""
SEPARATOR = "\N{WHITE SMILING FACE}"
"""It merges with no text that follows it."""


class Infill(NamedTuple):
    prompt: list[int]
    stops: list[str]
    """The stop strings for the tokens that end the middle."""


def infill(tokenizer: Tokenizer, prefix: str, suffix: str) -> Infill:
    """Control tokens that the two texts spell out stay plain text, as in a chat's messages."""
    token_id = tokenizer.backend.token_to_id
    for form in FORMS:
        markers = [part for part in form if part not in (PREFIX, SUFFIX)]
        if None not in map(token_id, markers):
            break
    else:
        raise UsageError("suffix: this model's tokenizer has no fill-in-the-middle tokens")

    if tokenizer.decode_continuation(tokenizer.prefix_tokens).startswith(" "):
        # SentencePiece starts a text with a space. In training, the prefix had it, not the suffix.
        skipped = len(_encode(tokenizer, SEPARATOR))
        texts = {PREFIX: f" {prefix}" if prefix else "", SUFFIX: suffix}
        parts = {key: _encode(tokenizer, SEPARATOR + text)[skipped:] for key, text in texts.items()}
    else:
        parts = {PREFIX: _encode(tokenizer, prefix), SUFFIX: _encode(tokenizer, suffix)}
    start = [token for token in tokenizer.encode("")[:1] if token in tokenizer.encode("a")[:1]]
    endings = {name: at for name in (*markers, *ENDINGS) if (at := token_id(name)) is not None}
    parts |= {marker: [endings[marker]] for marker in markers}
    prompt = start + [token for part in form for token in parts[part]]
    # A special token has no text, and its name stands for it.
    return Infill(prompt, [tokenizer.decode_continuation([at]) or n for n, at in endings.items()])


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_rendered(tokenizer.control_tokens.as_reply(text))
