"""Guesses at JSON's next token that both a drafter trained on prose and prompt lookup miss.

A name from the prompt has no leading space inside a JSON string, so it is tokenized differently.
And tokens such as ` ["` and `"},` combine forced punctuation with some that the model chooses.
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
NEARLY_FORCED, LIST_OPENING, QUOTE_CONTINUES, VALUE_ENDS = 0.9, 0.45, (0.5, 0.8), 0.25
"""Rough probabilities, which the planner calibrates. A quotation is less sure for two letters."""


def in_a_string(written: bytes) -> bool:
    return bool(OPEN_VALUE.search(written))


def continuations(context: bytes, written: bytes, forced: bytes) -> Iterator[tuple[bytes, float]]:
    """Yields texts that may follow `written`, with their probabilities. The grammar checks them."""
    if forced.endswith(b"["):
        yield from ((forced + more, LIST_OPENING) for more in IN_A_LIST)
    elif forced:
        yield forced, NEARLY_FORCED
    elif (value := OPEN_VALUE.search(written)) and (at := context.find(b" " + value[1])) >= 0:
        following = context[at + 1 + len(value[1]) :][:LOOKAHEAD]
        may_end = len(value[1]) < SHORT_VALUE and not following.lstrip()[:1].isupper()
        ends = VALUE_ENDS * (may_end and not following[:1].isalnum())
        yield from ((closing, ends) for closing in AFTER_A_VALUE if ends)
        if following:
            yield following, QUOTE_CONTINUES[len(value[1]) > 2] - ends
