"""What a reply becomes if the model writes a given text. No model runs."""

import dataclasses
import functools

import tokenizers

from tests.chats import TEMPLATES, with_template
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request
from tidar_jax.engine.reply import Reply

CHAT, END = [{"role": "user", "content": "Mina had"}], "<|endoftext|>"
XML = TEMPLATES["qwen"].replace(
    "{{ call.function | tojson }}",
    "<function={{ call.function.name }}>\n{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>",
)
"""A template that writes calls as Qwen3-Coder's does."""
ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<table>", "<code>", "<｜é｜>")  # noqa: RUF001
SPECIAL = "<|image|>"


@functools.cache
def _with_added_tokens(backend):
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.add_tokens(list(ADDED))
    backend.add_special_tokens([SPECIAL])
    return backend


def with_added_tokens(model, template):
    """As in Qwen3 and SmolLM3, the markers are added tokens that are not special."""
    tokenizer = with_template(model, template, special=False).tokenizer
    backend = _with_added_tokens(tokenizer.backend)
    model = model.with_config(vocab_size=backend.get_vocab_size())
    return dataclasses.replace(model, tokenizer=dataclasses.replace(tokenizer, backend=backend))


def _allowed(model, text, chat, ending, options):
    """The request, the tokens that its grammar takes, and why they end. None if it bans one."""
    request = make_request(model, chat, DecodeOptions(**options), 0)
    tokens = model.tokenizer.encode(text, add_special_tokens=False)
    ends = model.params.config.end_tokens
    tokens += [] if ending or (tokens and tokens[-1] in ends) else [ends[0]]
    for count, token in enumerate(tokens if (constraint := request.grammar) else [], 1):
        # Forced text may be split into other tokens than the whole text is.
        in_mask = constraint.mask()[token // 32] >> token % 32 & 1
        if not in_mask and not (constraint.forced_tokens() and constraint.after(token)):
            return None
        if constraint.advance([token])[1]:
            return request, tokens[:count], "stop"
    return request, tokens, ending


def _chunks(model, request, tokens, ending, step):
    reply, chunks = Reply(model, request), []
    for at in range(0, len(tokens), step):
        is_last = at + step >= len(tokens)
        chunks.append(reply.extend(tokens[at : at + step], 0, ending=ending if is_last else None))
        if chunks[-1].completion:
            break
    return chunks


def chunks_of(model, text, *, ending=None, **options):
    """A token at a time. With an `ending`, the text is cut and has no end token."""
    return _chunks(model, *_allowed(model, text, CHAT, ending, options), step=1)


def streamed_arguments(chunks, index=0):
    pieces = (piece for chunk in chunks for piece in chunk.tool_calls if piece["index"] == index)
    return "".join(piece["function"]["arguments"] for piece in pieces)


def written(model, text, chat=CHAT, *, ending=None, **options):
    """The completion, or None if the model may not write this. Its chunks must add up to it."""
    if not (allowed := _allowed(model, text, chat, ending, options)):
        return None
    chunks = _chunks(model, *allowed, step=1)
    done = chunks[-1].completion
    if done.finish_reason == "error":
        return done
    assert done == _chunks(model, *allowed, step=7)[-1].completion
    assert "".join(chunk.text for chunk in chunks) == done.text
    assert "".join(chunk.reasoning for chunk in chunks) == (done.reasoning or "")
    for index, call in enumerate(done.tool_calls or []):
        first = next(p for chunk in chunks for p in chunk.tool_calls if p["index"] == index)
        assert (first["id"], first["function"]["name"]) == (call["id"], call["function"]["name"])
        assert streamed_arguments(chunks, index) == call["function"]["arguments"]
    return done


def calls(completion):
    return [tuple(call["function"].values()) for call in completion.tool_calls or []]
