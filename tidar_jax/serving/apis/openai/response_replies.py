"""A reply in the shape of OpenAI's Responses API: a list of items, and the events that build it."""

import copy
import functools
import itertools
from collections.abc import Iterable
from typing import Any

from tidar_jax.engine.reply import Chunk
from tidar_jax.engine.request import Request
from tidar_jax.serving.apis.answer import Answer, Event
from tidar_jax.serving.apis.call import Context
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.openai.errors import openai_error
from tidar_jax.serving.apis.openai.response_requests import ResponseCall
from tidar_jax.serving.apis.openai.tools import CallReader
from tidar_jax.serving.apis.refusals import Refusal
from tidar_jax.serving.draft_usage import draft_usage

TEXTS = {"message": "output_text", "reasoning": "reasoning_text"}
PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}
ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "previous_response_id": None,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
"""The request fields that a response echoes, with their defaults."""


def input_tokens(count: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": count}


class ResponseAnswer(Answer):
    call: ResponseCall

    def __init__(self, call: ResponseCall, requests: list[Request], context: Context) -> None:
        super().__init__(call, requests, context)
        self._items: list[Json] = []
        self._events: list[Event] = []
        self._numbers = itertools.count()
        self._last_call: CallReader | None = None
        self._is_stored = bool(call.body.store and context.store and context.store.max_bytes)

    @classmethod
    def refuses_in_stream(cls, refusal: Refusal) -> bool:
        """Codex shortens its prompt only if it learns of the overflow from `response.failed`."""
        return refusal.overflow is not None

    def first_events(self) -> Iterable[Event]:
        self._send("created", response=self.whole())
        return self.waiting_events()

    def waiting_events(self) -> Iterable[Event]:
        if not self._items:  # Codex's timeout counts events, and not comments
            self._send("in_progress", response=self.whole())
        return self._take_events()

    def chunk_events(self, index: int, chunk: Chunk) -> Iterable[Event]:
        for kind, text in (("reasoning", chunk.reasoning), ("message", chunk.text)):
            if text:
                self._add_text(kind, text)
        for piece in chunk.tool_calls:
            self._add_call(piece)
        if done := chunk.completion:
            status = "incomplete" if done.finish_reason == "length" else "completed"
            if status == "completed" and not (done.text or done.tool_calls):
                self._add_text("message", "")
            self._close(status)
            if self._is_stored and (store := self.context.store):
                self._is_stored = store.put(self.requests[0].caller, self.whole(), self.call.items)
            self._send(status, response=self.whole())
        return self._take_events()

    def failure_events(self, refusal: Refusal) -> Iterable[Event]:
        for item in self._items[-1:]:
            item["status"] = "incomplete"
        error = openai_error(refusal)["error"]
        code = error["code"] or ("server_error" if refusal.status == 500 else "invalid_prompt")
        failure = {"status": "failed", "error": {"code": code, "message": error["message"]}}
        self._send("failed", response=self.whole() | failure | {"store": False})
        return self._take_events()

    def whole(self) -> Json:
        done, options = self.completions.get(0), self.call.options
        truncated = done is not None and done.finish_reason == "length"
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.context.name,
            "status": "in_progress" if not done else "incomplete" if truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "error": None,
            "output": copy.deepcopy(self._items),
            **{key: self.call.body.given.get(key) or default for key, default in ECHOED.items()},
            "parallel_tool_calls": options.parallel_tool_calls,
            "temperature": options.temperature,
            "top_p": options.top_p or 1,
            "store": self._is_stored,
            "usage": done and self._final_usage,
        }

    @functools.cached_property
    def _final_usage(self) -> Json:
        prompts, cached, written = self.usage
        drafts = draft_usage(self.completions.values())
        thought = self.tokenizer.encode(
            self.completions[0].reasoning or "", add_special_tokens=False
        )
        return {
            "input_tokens": prompts,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {
                "reasoning_tokens": min(len(thought), written),
                **drafts["completion_tokens_details"],
            },
            "total_tokens": prompts + written,
            "drafting": drafts["drafting"],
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
            self._last_call = CallReader(function["name"], self.call.offers)
            name, namespace, is_custom = self._last_call.offer
            kind = "custom_tool_call" if is_custom else "function_call"
            fields = {CALL_TEXTS[kind]: ""} | ({"namespace": namespace} if namespace else {})
            self._open(kind, call_id=piece["id"], name=name, **fields)
        assert self._last_call
        if text := self._last_call.read(function["arguments"]):
            kind = self._items[-1]["type"]
            self._items[-1][CALL_TEXTS[kind]] += text
            self._send_item_event(f"{kind}_{CALL_TEXTS[kind]}.delta", delta=text)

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
                key = CALL_TEXTS[item["type"]]
                call = {"name": item["name"], key: item[key]}
                self._send_item_event(f"{item['type']}_{key}.done", **call)
            self._send("output_item.done", output_index=len(self._items) - 1, item=item)

    def _send_item_event(self, kind: str, **contents: Any) -> None:
        item = self._items[-1]
        contents |= {"content_index": 0} if item["type"] in TEXTS else {}
        contents |= {"logprobs": []} if kind.startswith("output_text") else {}
        self._send(kind, item_id=item["id"], output_index=len(self._items) - 1, **contents)

    def _send(self, kind: str, **contents: Any) -> None:
        if self.call.stream:
            event = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
            growing = {key: contents[key] for key in ("item", "part") if key in contents}
            self._events.append(event | contents | copy.deepcopy(growing))

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events
