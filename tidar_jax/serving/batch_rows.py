"""Turns a batch file's rows into requests and results. A bad row becomes an error result."""

import logging
import secrets
from dataclasses import dataclass, field
from typing import Any

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import over_defaults
from tidar_jax.engine.prepare import PromptTooLongError, make_request
from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.request import Request
from tidar_jax.errors import UsageError, first_line
from tidar_jax.serving.apis.answer import Answer
from tidar_jax.serving.apis.call import Context, Defaults
from tidar_jax.serving.apis.endpoints import ENDPOINTS
from tidar_jax.serving.apis.fields import Json, parsed
from tidar_jax.serving.batch_input import PROMPT_KEYS, InputRow
from tidar_jax.text.conversation import with_system

log = logging.getLogger(__name__)
MAX_CHOICES, MAX_WARNINGS = 256, 20
RAW_PROMPTS = "Prompts go to this chat model as raw text; --as-chat sends each as a user's message"


def result_row(completion: Completion) -> Json:
    row = {key: getattr(completion, key) for key in ("text", "token_ids", "finish_reason", "steps")}
    for key in ("reasoning", "tool_calls"):
        row |= {} if (value := getattr(completion, key)) is None else {key: value}
    for key in ("logprobs", "prompt_logprobs"):
        if (scored := getattr(completion, key)) is not None:
            row[key] = [entry and entry._asdict() for entry in scored]
    return row


@dataclass
class Row:
    input: InputRow
    reply: Json = field(default_factory=dict)
    """The reply fields of the output row. Empty until the row has finished."""
    requests: list[Request] = field(default_factory=list)

    def add(self, index: int, chunk: Chunk) -> None:
        if chunk.completion:
            self.reply = result_row(chunk.completion)

    def fail(self, error: Exception) -> None:
        message, code = str(error), "invalid_request"
        if isinstance(error, PromptTooLongError):
            code = "context_length_exceeded"
        if not isinstance(error, UsageError):
            log.error("The row with the id %r failed", self.input.id, exc_info=error)
            message, code = f"the engine failed: {first_line(error)}", "server_error"
        self.reply, self.requests = self._error_fields(message, code), []

    def _error_fields(self, message: str, code: str) -> Json:
        return {"error": message}


@dataclass
class OpenAIRow(Row):
    """A row in OpenAI's batch format. Its result is written in that format too."""

    answer: Answer | None = None

    def add(self, index: int, chunk: Chunk) -> None:
        assert self.answer
        self.answer.add(index, chunk)
        if len(self.answer.completions) == len(self.requests):
            response = {"status_code": 200, "request_id": self.answer.id}
            self.reply = {"response": response | {"body": self.answer.whole()}, "error": None}

    def _error_fields(self, message: str, code: str) -> Json:
        return {"response": None, "error": {"code": code, "message": message}}


class RowParser:
    def __init__(self, model: Model, name: str, defaults: Defaults, *, as_chat: bool) -> None:
        self.model, self.name, self.defaults = model, name, defaults
        self.as_chat = as_chat or defaults.system is not None
        self.first_seed = defaults.options.get("seed", secrets.randbits(32))
        self._warned: set[str] = set()

    def parse(self, index: int, source: InputRow) -> Row:
        row = OpenAIRow(source) if source.is_openai else Row(source)
        options = self.defaults.options | {"seed": self.first_seed + index}
        try:
            if isinstance(source.request, UsageError):
                raise source.request
            if isinstance(row, OpenAIRow):
                self._openai_request(row, source.request, self.defaults._replace(options=options))
            else:
                row.requests = [self._request(dict(source.request), options)]
        except Exception as error:  # record any error, or a resumed job would stop on it again
            row.fail(error)
        return row

    def _request(self, row: Json, defaults: Json) -> Request:
        if len(prompts := [row.pop(key) for key in PROMPT_KEYS if key in row]) != 1:
            raise UsageError("a row needs either 'prompt' or 'messages'")
        options = over_defaults(defaults, row)
        if not isinstance(options.seed, int):
            raise UsageError("seed: a row takes one seed")
        return make_request(self.model, self._prompt(prompts[0]), options, options.seed)

    def _prompt(self, prompt: Any) -> Any:
        if isinstance(prompt, str) and self.as_chat:
            prompt = [{"role": "user", "content": prompt}]
        elif isinstance(prompt, str) and self.model.has_chat_template:
            self._warn_once(RAW_PROMPTS)
        is_chat = isinstance(prompt, list) and prompt and all(isinstance(t, dict) for t in prompt)
        return with_system(prompt, self.defaults.system) if is_chat else prompt

    def _openai_request(self, row: OpenAIRow, fields: Json, defaults: Defaults) -> None:
        endpoint = ENDPOINTS.get(str(fields.get("url")))
        if not endpoint or str(fields.get("method", "POST")).upper() != "POST":
            raise UsageError(f"a row must be a POST to one of {', '.join(ENDPOINTS)}")
        if self.model.tokenizer is None:
            raise UsageError("OpenAI's format needs a model with a tokenizer")
        context, unknown = Context(self.model, self.name, defaults), set[str]()
        call = parsed(endpoint.body, fields["body"], unknown).call(context)
        for key in sorted(unknown)[: max(MAX_WARNINGS - len(self._warned), 0)]:
            self._warn_once(f"The unknown key {key!r} is ignored in the bodies of rows")
        if call.stream or call.choices > MAX_CHOICES:
            raise UsageError(f"a row cannot stream, nor have more than {MAX_CHOICES} choices")
        if call.body.model not in (None, self.name):
            self._warn_once(f"{self.name} also answers the rows that name another model")
        row.requests = list(call.requests(context))
        row.answer = endpoint.answer(call, row.requests, context)

    def _warn_once(self, notice: str) -> None:
        if notice not in self._warned:
            self._warned.add(notice)
            log.warning("%s", notice)
