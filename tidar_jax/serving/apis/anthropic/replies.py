"""The reply of `/v1/messages`, whole or as events.

A stream has one block open at a time, and the blocks are numbered in order:

    message_start
    content_block_start, content_block_delta…, content_block_stop    for each block
    message_delta, message_stop
"""

import json
from collections.abc import Iterable, Iterator

import pydantic_core

from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request
from tidar_jax.serving.apis.answer import Answer, Event
from tidar_jax.serving.apis.anthropic.errors import anthropic_error
from tidar_jax.serving.apis.anthropic.signatures import signature_of
from tidar_jax.serving.apis.call import Call, Context
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.refusals import Refusal
from tidar_jax.serving.draft_usage import draft_usage


class MessagesAnswer(Answer):
    def __init__(self, call: Call, requests: list[Request], context: Context) -> None:
        super().__init__(call, requests, context)
        thinking = call.body.thinking
        self._omits_thinking = bool(thinking and thinking.display == "omitted")
        self._only_caches = call.body.max_tokens == 0
        self._index, self._open_type = -1, ""
        self._omitted = ""
        """The open block's reasoning, if the client is not shown it."""

    def whole(self) -> Json:
        content = [] if self._only_caches else list(self._blocks())
        return self._message(content, self._ending(), self._final_usage())

    def first_events(self) -> Iterable[Event]:
        """The cached tokens are not known yet. The usage in `message_delta` replaces this one."""
        ending = {"stop_reason": None, "stop_sequence": None}
        usage = _usage(len(self.requests[0].prompt), cached=0, generated=0)
        return [{"type": "message_start", "message": self._message([], ending, usage)}]

    def waiting_events(self) -> Iterable[Event]:
        return [{"type": "ping"}]

    def chunk_events(self, index: int, chunk: Chunk) -> Iterable[Event]:
        return list(self._events(chunk)) if self.call.stream and not self._only_caches else []

    def last_events(self) -> Iterable[Event]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._final_usage()}
        return [*self._close(), ending, {"type": "message_stop"}]

    def failure_events(self, refusal: Refusal) -> Iterable[Event]:
        return [anthropic_error(refusal)]

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant"}
        return {**head, "model": self.context.name, "content": content, **ending, "usage": usage}

    def _blocks(self) -> Iterator[Json]:
        reply = self.completions[0]
        if reasoning := reply.reasoning:
            shown, omitted = ("", reasoning) if self._omits_thinking else (reasoning, "")
            yield {"type": "thinking", "thinking": shown, "signature": signature_of(omitted)}
        if reply.text:
            yield {"type": "text", "text": reply.text}
        for call in reply.tool_calls or []:
            yield _tool_use(call, _input(call["function"]["arguments"]))

    def _ending(self) -> Json:
        reply = self.completions[0]
        if self._only_caches:
            reason = "max_tokens"
        elif reply.finish_reason == "length":
            at_limit = len(reply.token_ids) >= self.call.options.max_new_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif reply.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if reply.stop_string else "end_turn"
        stop = reply.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _final_usage(self) -> Json:
        prompt, cached, generated = self.usage
        counts = _usage(prompt, cached, 0 if self._only_caches else generated)
        return counts | {"drafting": draft_usage(self.completions.values())["drafting"]}

    def _events(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.reasoning:
            if self._open_type != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            if self._omits_thinking:
                self._omitted += chunk.reasoning
            else:
                yield self._delta("thinking_delta", thinking=chunk.reasoning)
        if chunk.text:
            if self._open_type != "text":
                yield from self._open({"type": "text", "text": ""})
            yield self._delta("text_delta", text=chunk.text)
        for piece in chunk.tool_calls:
            if "id" in piece:
                yield from self._open(_tool_use(piece, {}))
            if arguments := piece["function"]["arguments"]:
                yield self._delta("input_json_delta", partial_json=arguments)

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index, self._open_type = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        delta = {"type": kind, **fields}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _close(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            yield self._delta("signature_delta", signature=signature_of(self._omitted))
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}
        self._open_type = self._omitted = ""


def token_count(tokens: int) -> Json:
    return {"input_tokens": tokens}


def _usage(prompt: int, cached: int, generated: int) -> Json:
    """Unlike OpenAI's, this API's input tokens leave out the cached ones."""
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }


def _tool_use(call: Json, arguments: Json) -> Json:
    name = call["function"]["name"]
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _input(arguments: str) -> Json:
    """A call that the token limit truncated keeps the arguments that are complete."""
    try:
        return json.loads(arguments)
    except ValueError:
        return pydantic_core.from_json(arguments or "{}", allow_partial=True)
