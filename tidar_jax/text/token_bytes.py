"""The bytes of one token, which may be only part of a character."""

import re

from tidar_jax.text.tokenizer import Tokenizer

BYTE_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")
"""How SentencePiece names a byte of a character that is not in its vocabulary."""
_PRINTABLE = [*range(ord("!"), ord("~") + 1), *range(ord("¡"), ord("¬") + 1), *range(ord("®"), 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE}
"""Byte-level BPE writes a printable byte as itself, and the others as the letters from U+0100."""
BYTE_LEVEL |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """The UTF-8 bytes that the token appends to a text."""
    text = tokenizer.decode_continuation([token], special_tokens=True)
    if "\N{REPLACEMENT CHARACTER}" in text and (name := tokenizer.backend.id_to_token(token)):
        if fallback := BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(fallback[1])
        if all(letter in BYTE_LEVEL for letter in name):
            return bytes(BYTE_LEVEL[letter] for letter in name)
    return text.encode()
