"""The inner reply, which each API's writer extends with its own shapes."""

import abc
import time
import uuid
from collections.abc import Iterable
from typing import NamedTuple

from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.request import Request
from tidar_jax.serving.apis.call import Call, Context
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.refusals import Refusal

Event = Json | str
"""The data of a server-sent event. An object's `type` is also the event's name."""


class Usage(NamedTuple):
    """Counts of tokens. A prompt counts once for all of its choices."""

    prompt: int
    cached: int
    """Those of the prompt that were in the KV cache."""
    generated: int


class Answer(abc.ABC):
    """The response to one call. Every chunk of every choice goes to `add`.

    A stream is `first_events`, what each `add` returns, and `last_events` or `failure_events`.
    Otherwise the response is `whole()`, once every choice has ended.
    """

    def __init__(self, call: Call, requests: list[Request], context: Context) -> None:
        assert context.model.tokenizer
        self.call, self.requests, self.context = call, requests, context
        self.tokenizer = context.model.tokenizer
        self.id, self.created = uuid.uuid4().hex, int(time.time())
        self.completions: dict[int, Completion] = {}
        """The choices that have ended, by index."""
        self.failed = False

    @classmethod
    def refuses_in_stream(cls, refusal: Refusal) -> bool:
        """Whether a streaming client expects this refusal as `failure_events`, not as a status."""
        return False

    @property
    def usage(self) -> Usage:
        n, done = self.call.n, self.completions
        prompts = sum(len(request.prompt) for request in self.requests[::n])
        cached = sum(reply.cached_tokens for index, reply in done.items() if not index % n)
        return Usage(prompts, cached, sum(len(reply.token_ids) for reply in done.values()))

    def add(self, index: int, chunk: Chunk) -> Iterable[Event]:
        if chunk.completion:
            self.completions[index] = chunk.completion
        return self.chunk_events(index, chunk)

    def first_events(self) -> Iterable[Event]:
        """Sent at once, before the prompt is read."""
        return []

    def waiting_events(self) -> Iterable[Event]:
        """Sent after a long silence, so that the client keeps waiting. By default, a comment."""
        return []

    @abc.abstractmethod
    def chunk_events(self, index: int, chunk: Chunk) -> Iterable[Event]:
        """Called for each chunk, in a stream or not, so it must not be a lazy generator."""

    def last_events(self) -> Iterable[Event]:
        return []

    @abc.abstractmethod
    def failure_events(self, refusal: Refusal) -> Iterable[Event]:
        """The events that end a failed stream."""

    @abc.abstractmethod
    def whole(self) -> Json: ...
