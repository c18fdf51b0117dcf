"""End tokens and chat markers that are recognised by their text.

Model files often declare only one of their end tokens. The lists here are llama.cpp's.
"""

import re
from collections.abc import Callable

TURN_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "</s>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
)
FILE_ENDS = (
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    *("<|file_sep|>", "<|plamo:file_separator|>"),
)
"""What a code model writes once it has filled in a gap or finished a file."""
HTML_TAG = "</s>"
"""Ends a reply only where it is a control token. Gemma and Qwen have it as ordinary text."""
CHANNEL_END, CALL_ENDS = "<|end|>", ("<|call|>", "<|calls|>")
"""If a vocabulary has one of `CALL_ENDS`, `CHANNEL_END` ends only one part of a reply."""

CONTROL_SHAPE = re.compile(r"<[|\N{FULLWIDTH VERTICAL LINE}]\S+[|\N{FULLWIDTH VERTICAL LINE}]>")
MARKER_SHAPE = re.compile(r"</?[A-Za-z][\w▁-]*>|\[/?[A-Z][A-Z_]*\]")
"""Such as `<start_of_turn>` or `[INST]`, which may also be ordinary text."""


def end_tokens(
    token_id: Callable[[str], int | None], is_control: Callable[[int], bool]
) -> list[int]:
    """The end tokens that a vocabulary has, with the ends of turns first."""
    found = {text: at for text in (*TURN_ENDS, *FILE_ENDS) if (at := token_id(text)) is not None}
    if HTML_TAG in found and not is_control(found[HTML_TAG]):
        del found[HTML_TAG]
    if any(text in found for text in CALL_ENDS):
        found.pop(CHANNEL_END, None)
    return [found[text] for text in sorted(found, key=lambda t: (t in FILE_ENDS, found[t]))]
