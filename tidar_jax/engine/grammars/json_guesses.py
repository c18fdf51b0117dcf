"""Guesses at JSON's next token that a drafter of prose, and copying by token, both miss.

A name that a value quotes has no space before it there, so its tokens are not the prompt's. And
tokens such as ` ["` and `"},` join the punctuation that is forced with some that is chosen.
"""

import re
from collections.abc import Iterator

LOOKAHEAD, SHORT_VALUE = 32, 32
"""In bytes."""
OPEN_VALUE = re.compile(rb'(?:[:,] |\[)"([^"]+)\Z')
IN_A_LIST = (b'"', b'{"', b"],")
AFTER_A_VALUE = (b'",', b'"},', b'"],')
AFTER_A_SENTENCE = (b'.",', b'."')
SENTENCE_ENDS_VALUE = 0.7
NEARLY_FORCED, EACH_WAY, QUOTE_GOES_ON, VALUE_ENDS = 0.9, 0.45, (0.5, 0.8), 0.25
"""Rough chances, which a row's record corrects. A quotation has one for its first two letters."""


def in_a_string(written: bytes) -> bool:
    return bool(OPEN_VALUE.search(written))


def continuations(context: bytes, written: bytes, forced: bytes) -> Iterator[tuple[bytes, float]]:
    """Texts that may follow what is `written`, each with its chance. The grammar checks them."""
    if forced.endswith(b"["):
        yield from ((forced + more, EACH_WAY) for more in IN_A_LIST)
    elif forced:
        yield forced, NEARLY_FORCED
    elif (value := OPEN_VALUE.search(written)) and (at := context.find(b" " + value[1])) >= 0:
        following = context[at + 1 + len(value[1]) :][:LOOKAHEAD]
        may_end = len(value[1]) < SHORT_VALUE and not following.lstrip()[:1].isupper()
        ends = VALUE_ENDS * (may_end and not following[:1].isalnum())
        yield from ((closing, ends) for closing in AFTER_A_VALUE if ends)
        if following:
            yield following, QUOTE_GOES_ON[len(value[1]) > 2] - ends
