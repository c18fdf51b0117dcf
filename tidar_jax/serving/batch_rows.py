"""The rows of a batch file, as requests, and their results. A bad row becomes an error."""

import json
import logging
import secrets
from dataclasses import dataclass, field
from typing import Any

from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions, over_defaults
from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.requests import Request, make_request
from tidar_jax.errors import UsageError, suggestion
from tidar_jax.serving.batch_input import PROMPT_KEYS
from tidar_jax.serving.endpoints import ENDPOINTS
from tidar_jax.serving.openai_replies import Answer
from tidar_jax.serving.openai_requests import Defaults, Json
from tidar_jax.tables import Fields
from tidar_jax.text.conversation import with_system

log = logging.getLogger(__name__)
INPUT_KEYS = ("id", *PROMPT_KEYS, *DecodeOptions.model_fields)
RESULT_KEYS = ("text", "token_ids", "finish_reason", "steps", "error")
OPENAI_KEYS = ("custom_id", "method", "url", "body")
MOST_KEYS_NAMED, MOST_CHOICES = 100, 256
RAW_PROMPTS = "Prompts go to this chat model as raw text; --as-chat sends each as a user's message"


def result_row(completion: Completion) -> Json:
    row = {key: getattr(completion, key) for key in RESULT_KEYS if key != "error"}
    for key in ("reasoning", "tool_calls"):
        row |= {} if (value := getattr(completion, key)) is None else {key: value}
    for key in ("logprobs", "prompt_logprobs"):
        if (scored := getattr(completion, key)) is not None:
            row[key] = [entry and entry._asdict() for entry in scored]
    return row


@dataclass
class Row:
    output: Json
    requests: list[Request] = field(default_factory=list)
    unfinished: int = 0

    def add(self, index: int, chunk: Chunk) -> None:
        self.output |= result_row(chunk.completion) if chunk.completion else {}

    def fail(self, cause: UsageError) -> None:
        self.output["error"], self.requests = str(cause), []


@dataclass
class OpenAIRow(Row):
    """Of OpenAI's batch format, in which it is also answered."""

    answer: Answer | None = None

    def add(self, index: int, chunk: Chunk) -> None:
        assert self.answer
        self.answer.add(index, chunk)
        if len(self.answer.completions) == len(self.requests):
            response = {"status_code": 200, "request_id": self.answer.id}
            self.output["response"] = response | {"body": self.answer.whole()}

    def fail(self, cause: UsageError) -> None:
        self.output["error"], self.requests = {"code": "invalid_request", "message": str(cause)}, []


class RowParser:
    def __init__(
        self, model: Model, name: str, defaults: Defaults, *, as_chat: bool, from_table: bool
    ) -> None:
        self.model, self.name, self.defaults = model, name, defaults
        self.as_chat, self.from_table = as_chat or defaults.system is not None, from_table
        self.first_seed = defaults.options.get("seed", secrets.randbits(32))
        self._said: set[str] = set()

    def parse(self, index: int, number: int, fields: Fields) -> Row:
        row = Row({"id": self.id_of(number, fields)})
        options = self.defaults.options | {"seed": self.first_seed + index}
        try:
            if isinstance(fields, UsageError):
                raise fields
            if _is_openai(fields):
                own = {"custom_id": fields.get("custom_id"), "response": None, "error": None}
                others = {key: value for key, value in fields.items() if key not in OPENAI_KEYS}
                row = OpenAIRow(row.output | own)
                row.output = row.output | self._passed_through(others, ("id", *own))
                self._openai_request(row, fields, self.defaults._replace(options=options))
            else:
                known, others = self._split(fields)
                row.output |= self._passed_through(others, RESULT_KEYS)
                row.requests = [self._request(known, options)]
        except UsageError as error:
            row.fail(error)
        return row

    def id_of(self, number: int, fields: Fields) -> Any:
        if isinstance(fields, UsageError):
            return number
        return (
            f"batch_req_{number}"
            if _is_openai(fields)
            else self._split(fields)[0].get("id", number)
        )

    def _split(self, row: Json) -> tuple[Json, Json]:
        """Our keys and the user's own. Ours may be in another case, if the row has no better."""
        ours = {k for k in row if k.lower() in INPUT_KEYS and (k.islower() or k.lower() not in row)}
        unset = (None, "") if self.from_table else (None,)
        known = {k.lower(): value for k, value in row.items() if k in ours and value not in unset}
        return known, {key: value for key, value in row.items() if key not in ours}

    def _request(self, row: Json, defaults: Json) -> Request:
        row.pop("id", None)
        for key in ("messages", "stop") if self.from_table else ():
            if key in row and (key == "messages" or row[key].startswith('["')):
                try:
                    row[key] = json.loads(row[key])
                except (ValueError, RecursionError) as error:
                    raise UsageError(f"{key} is not valid JSON: {error}") from None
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
            self._say_once(RAW_PROMPTS)
        is_chat = isinstance(prompt, list) and prompt and all(isinstance(t, dict) for t in prompt)
        return with_system(prompt, self.defaults.system) if is_chat else prompt

    def _openai_request(self, row: OpenAIRow, fields: Json, defaults: Defaults) -> None:
        endpoint = ENDPOINTS.get(str(fields.get("url")))
        if not endpoint or str(fields.get("method", "POST")).upper() != "POST":
            raise UsageError(f"a row must be a POST to one of {', '.join(ENDPOINTS)}")
        if self.model.tokenizer is None:
            raise UsageError("OpenAI's format needs a model with a tokenizer")
        call = endpoint.parse(fields["body"], defaults)
        if call.envelope.stream or call.choices > MOST_CHOICES:
            raise UsageError(f"a row cannot stream, nor have more than {MOST_CHOICES} choices")
        if call.envelope.model not in (None, self.name):
            self._say_once(f"{self.name} also answers the rows that name another model")
        row.requests = list(call.requests(self.model))
        row.answer = endpoint.answer(call, row.requests, self.name, self.model)

    def _passed_through(self, others: Json, taken: tuple[str, ...]) -> Json:
        for key in others:
            fate = "is dropped, since results have it" if key in taken else "is passed through"
            if len(self._said) < MOST_KEYS_NAMED and key not in self._said:
                self._said.add(key)
                hint = suggestion(key, INPUT_KEYS)
                log.warning("The key %r is not an option%s, and %s", key, hint, fate)
        return {key: value for key, value in others.items() if key not in taken}

    def _say_once(self, notice: str) -> None:
        if notice not in self._said:
            self._said.add(notice)
            log.warning("%s", notice)


def _is_openai(fields: Json) -> bool:
    """A row with a prompt of its own may have any other keys."""
    has_prompt = any(key.lower() in PROMPT_KEYS for key in fields)
    return isinstance(fields.get("body"), dict) and not has_prompt
