"""The inner request, into which every API's body is translated."""

import dataclasses
import functools
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import PromptTooLongError, chat_tokens, encode, make_request
from tidar_jax.engine.request import Caller, Request
from tidar_jax.serving.apis.fields import Body, Json
from tidar_jax.serving.apis.response_store import ResponseStore
from tidar_jax.text.truncation import shortened


class Defaults(NamedTuple):
    """The values from the command line, used where a request does not set them."""

    options: Json
    system: str | None = None


class Context(NamedTuple):
    """What a translation needs besides the body."""

    model: Model
    name: str
    """The model's name for clients."""
    defaults: Defaults
    client: str = ""
    """Identifies the sender. With a request's `cache_salt`, it is the caller."""
    store: ResponseStore | None = None

    def caller(self, cache_salt: str | None) -> Caller:
        salt = self.defaults.options.get("cache_salt") if cache_salt is None else cache_salt
        return self.client, salt or ""


class CallBody(Body):
    """The body of a request for a reply."""

    model: str | None = None

    def call(self, context: Context) -> "Call":
        """Raises a `UsageError` whose message begins with the path of the field at fault."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Call:
    body: Any
    """The validated body, in which its API's `Answer` finds how to word the reply."""
    prompts: list[Any]
    """Each is a text, token ids, or a chat's messages as `decode` takes them."""
    options: DecodeOptions
    chat: bool = True
    stream: bool = False
    n: int = 1
    """The replies for each prompt."""
    truncates: bool = False
    """Whether a chat that is too long loses its oldest turns, instead of being refused."""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    def requests(self, context: Context) -> Iterator[Request]:
        """Lazily builds one request per choice. Choice i uses the seed plus i."""
        seed = self.options.seed
        first = seed if isinstance(seed, int) else secrets.randbits(32)
        made = self._request_per_prompt(context.model, first)
        each = (request for request in made for _ in range(self.n))
        for index, request in enumerate(each):
            yield dataclasses.replace(request, seed=first + index, client=context.client)

    def count_tokens(self, model: Model) -> int:
        """The length of a chat's prompt, even beyond the context."""
        assert model.tokenizer
        return len(chat_tokens(model.tokenizer, self.prompts[0], self.options))

    def with_separate_reasoning(self) -> "Call":
        """Separates the reasoning of a chat. A plain completion keeps all of its text."""
        options = self.options.model_copy(update={"separate_reasoning": True})
        return dataclasses.replace(self, options=options) if self.chat else self

    def _request_per_prompt(self, model: Model, seed: int) -> Iterator[Request]:
        context, prediction = model.params.config.context_len, None
        for prompt in self.prompts:
            if self.truncates and not self._fits(model, prompt, context - 1):
                room = context - min(self.options.longest_reply, context // 4)
                prompt = shortened(prompt, functools.partial(self._fits, model, tokens=room))
            request = make_request(model, prompt, self.options, seed, prediction)
            if len(request.prompt) == context and self.options.prompt_logprobs is None:
                message = f"the prompt has {context} tokens, which fill the context"
                raise PromptTooLongError(message, context)
            prediction = request.prediction
            yield request

    def _fits(self, model: Model, chat: list[Json], tokens: int) -> bool:
        try:
            encode(chat, model.tokenizer, model.params.config, tokens, self.options)
        except PromptTooLongError:
            return False
        return True
