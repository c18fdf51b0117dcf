"""Follows a schema's grammar byte by byte, with no model."""

import functools

import numpy as np
from llguidance import LLMatcher, LLTokenizer


@functools.cache
def _bytes():
    return LLTokenizer("byte", slices=[])


def _matcher(lark):
    matcher = LLMatcher(_bytes(), lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def allows(lark, text):
    matcher = _matcher(lark)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def random_texts(lark, count, seed=0, closers=b'"]}'):
    """Texts that the grammar allows. A walk that enters a dead end fails."""
    start, rng = _matcher(lark), np.random.default_rng(seed)
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while not matcher.is_stopped():
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:256].nonzero()[0]
            if not len(allowed) or (matcher.is_accepting() and rng.random() < 0.3):
                break
            possible = [byte for byte in closers if byte in allowed]
            closes = possible and rng.random() < min(0.15 + len(text) / 300, 0.7)
            text.append(possible[0] if closes else allowed[rng.integers(len(allowed))])
            assert matcher.consume_token(text[-1]) and len(text) < 5000, text
        assert matcher.is_accepting(), (text, matcher.get_error())
        yield text.decode()
