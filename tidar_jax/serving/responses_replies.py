"""A reply in the shape of OpenAI's Responses API: a list of items, and the events that build it."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request
from tidar_jax.serving.openai_replies import Answer, Event
from tidar_jax.serving.openai_requests import Call, Json

TEXTS = {"message": "output_text", "reasoning": "reasoning_text"}
PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
}
"""The request fields that a response echoes, with their defaults."""


class ResponsesAnswer(Answer):
    def __init__(self, call: Call, requests: list[Request], name: str, model: Model) -> None:
        super().__init__(call, requests, name, model)
        self._items: list[Json] = []
        self._events: list[Event] = []
        self._numbers = itertools.count()
        self._send("created", response=self.whole())
        self._send("in_progress", response=self.whole())

    def add(self, index: int, chunk: Chunk) -> Iterable[Event]:
        for kind, text in (("reasoning", chunk.reasoning), ("message", chunk.text)):
            if text:
                self._add_text(kind, text)
        for piece in chunk.tool_calls:
            self._add_call(piece)
        if done := chunk.completion:
            self.completions[index], truncated = done, done.finish_reason == "length"
            if not truncated and not (done.text or done.tool_calls):
                self._add_text("message", "")
            self._close("incomplete" if truncated else "completed")
            self._send("incomplete" if truncated else "completed", response=self.whole())
        events, self._events = self._events, []
        return events

    def last_events(self) -> Iterable[Event]:
        return []

    def failure_events(self, status: int, message: str) -> Iterable[Event]:
        for item in self._items[-1:]:
            item["status"] = "incomplete"
        error = {"code": "server_error" if status == 500 else "invalid_prompt", "message": message}
        self._send("failed", response=self.whole() | {"status": "failed", "error": error})
        return self._events

    def whole(self) -> Json:
        done, options = self.completions.get(0), self.call.options
        truncated = done is not None and done.finish_reason == "length"
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.head["created"],
            "model": self.head["model"],
            "status": "in_progress" if not done else "incomplete" if truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "error": None,
            "output": self._items,
            **{key: self.call.body.get(key) or default for key, default in ECHOED.items()},
            "parallel_tool_calls": options.parallel_tool_calls,
            "temperature": options.temperature,
            "top_p": options.top_p or 1,
            "store": False,
            "usage": done and self._usage(),
        }

    def _usage(self) -> Json:
        prompts, cached, written = self.usage
        thought = self.tokenizer.encode(
            self.completions[0].reasoning or "", add_special_tokens=False
        )
        return {
            "input_tokens": prompts,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(len(thought), written)},
            "total_tokens": prompts + written,
        }

    def _add_text(self, kind: str, text: str) -> None:
        if not self._items or self._items[-1]["type"] != kind:
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            self._open(kind, content=[], **fields)
            part = {"type": TEXTS[kind], "text": ""}
            self._items[-1]["content"].append(
                part | ({"annotations": []} if "role" in fields else {})
            )
            self._send_item_event("content_part.added", part=self._items[-1]["content"][0])
        self._items[-1]["content"][0]["text"] += text
        self._send_item_event(f"{TEXTS[kind]}.delta", delta=text)

    def _add_call(self, piece: Json) -> None:
        function = piece["function"]
        if "id" in piece:
            self._open("function_call", call_id=piece["id"], name=function["name"], arguments="")
        self._items[-1]["arguments"] += function["arguments"]
        self._send_item_event("function_call_arguments.delta", delta=function["arguments"])

    def _open(self, kind: str, **contents: Any) -> None:
        self._close("completed")
        item_id = f"{PREFIXES[kind]}_{self.id}{len(self._items)}"
        self._items.append({"type": kind, "id": item_id, "status": "in_progress", **contents})
        self._send("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _close(self, status: str) -> None:
        for item in self._items[-1:]:
            item["status"] = status
            if item["type"] in TEXTS:
                self._send_item_event(
                    f"{TEXTS[item['type']]}.done", text=item["content"][0]["text"]
                )
                self._send_item_event("content_part.done", part=item["content"][0])
            else:
                call = {key: item[key] for key in ("name", "arguments")}
                self._send_item_event("function_call_arguments.done", **call)
            self._send("output_item.done", output_index=len(self._items) - 1, item=item)

    def _send_item_event(self, kind: str, **contents: Any) -> None:
        item = self._items[-1]
        contents |= {"content_index": 0} if item["type"] in TEXTS else {}
        contents |= {"logprobs": []} if kind.startswith("output_text") else {}
        self._send(kind, item_id=item["id"], output_index=len(self._items) - 1, **contents)

    def _send(self, kind: str, **contents: Any) -> None:
        if self.call.envelope.stream:
            event = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
            self._events.append(event | copy.deepcopy(contents))
