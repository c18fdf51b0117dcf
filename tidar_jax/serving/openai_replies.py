"""Completions and chunks in the shapes of OpenAI's completions and chat completions."""

import time
import uuid
from collections.abc import Iterable

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.request import Request
from tidar_jax.serving.openai_logprobs import LogprobsWriter
from tidar_jax.serving.openai_requests import Call, Json

Event = Json | str


def error(status: int, message: str, code: str | None = None) -> Json:
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class Answer:
    """The response to one call.

    Pass every chunk of every choice to `add`. When streaming, send the events that it returns;
    otherwise send `whole()` at the end.
    """

    def __init__(self, call: Call, requests: list[Request], name: str, model: Model) -> None:
        assert model.tokenizer
        self.call, self.requests, self.tokenizer = call, requests, model.tokenizer
        self.completions: dict[int, Completion] = {}
        self.failed = False
        self.head = {"created": int(time.time()), "model": name}
        self.id = uuid.uuid4().hex
        self._hidden_tokens = () if call.options.ignore_eos else model.params.config.end_tokens
        self._writers: dict[int, LogprobsWriter] = {}

    @property
    def usage(self) -> tuple[int, int, int]:
        """The prompt, cached and generated token counts. A prompt counts once for all choices."""
        n, done = self.call.envelope.n, self.completions
        prompts = sum(len(request.prompt) for request in self.requests[::n])
        cached = sum(reply.cached_tokens for index, reply in done.items() if not index % n)
        return prompts, cached, sum(len(reply.token_ids) for reply in done.values())

    def add(self, index: int, chunk: Chunk) -> Iterable[Event]:
        if chunk.completion:
            self.completions[index] = chunk.completion
        news = (chunk.text, chunk.reasoning, chunk.tool_calls, chunk.logprobs, chunk.completion)
        if not self.call.envelope.stream or not (any(news) or chunk.prompt_logprobs):
            return []
        usage = {"usage": None} if self.call.envelope.stream_options.include_usage else {}
        # OpenAI's client needs a chat's choices to begin in order.
        earlier = [at for at in range(index * self.call.chat) if at not in self._writers]
        choices = [self._choice(at, Chunk("", [], None, [], None), None) for at in earlier]
        choices.append(self._choice(index, chunk, chunk.completion))
        return [self._response([choice]) | usage for choice in choices]

    def last_events(self) -> Iterable[Event]:
        if self.call.envelope.stream_options.include_usage:
            yield self._response([]) | {"usage": self._usage()}
        yield "[DONE]"

    def failure_events(self, status: int, message: str) -> Iterable[Event]:
        """The events that end a failed stream. OpenAI's client raises them as an error."""
        return [error(status, message)]

    def whole(self) -> Json:
        choices = [self._choice(i, done, done) for i, done in sorted(self.completions.items())]
        return self._response(choices) | {"usage": self._usage()}

    def _response(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self.call.envelope.stream else "chat.completion"
        head = {"id": f"cmpl-{self.id}", "object": "text_completion"}
        if self.call.chat:
            head = {"id": f"chatcmpl-{self.id}", "object": kind}
            if choices and "prompt_logprobs" in choices[0]:  # vLLM puts them at the top level
                head["prompt_logprobs"] = choices[0]["prompt_logprobs"]
        return head | self.head | {"choices": choices}

    def _usage(self) -> Json:
        prompts, cached, generated = self.usage
        return {
            "prompt_tokens": prompts,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": generated,
            "total_tokens": prompts + generated,
        }

    def _choice(self, index: int, part: Chunk | Completion, done: Completion | None) -> Json:
        first, prompt = index not in self._writers, self.requests[index].prompt
        if first:
            self._writers[index] = LogprobsWriter(self.tokenizer, self.requests[index].continues)
        writer = self._writers[index]
        scored = list(zip(part.token_ids, part.logprobs or [], strict=False))
        extras: Json = {"reasoning_content": part.reasoning, "reasoning": part.reasoning}
        extras = {
            key: item for key, item in (extras | {"tool_calls": part.tool_calls}).items() if item
        }
        if self.call.chat:
            content = None if part.tool_calls and not part.text else part.text
            message = ({"role": "assistant"} if first else {}) | {"content": content} | extras
            body: Json = {"delta" if self.call.envelope.stream else "message": message}
            visible = [
                (token, scores) for token, scores in scored if token not in self._hidden_tokens
            ]
            logprobs = writer.for_chat(visible)
        else:
            echoes = first and self.call.envelope.echo
            echo = self._prompt_text(index) if echoes else ""
            body = {"text": echo + part.text} | extras
            if echoes and part.logprobs is not None:
                prompt_scores = zip(prompt.tolist(), part.prompt_logprobs or [], strict=False)
                writer.echo(echo, list(prompt_scores))
            logprobs = writer.for_completion(scored)
        if part.prompt_logprobs and "prompt_logprobs" in self.call.body:
            body["prompt_logprobs"] = writer.for_prompt(prompt.tolist(), part.prompt_logprobs)
        return {
            "index": index,
            **body,
            "logprobs": None if part.logprobs is None else logprobs,
            "finish_reason": done.finish_reason if done else None,
        }

    def _prompt_text(self, index: int) -> str:
        given = self.call.prompts[index // self.call.envelope.n]
        if isinstance(given, str):
            return given
        return self.tokenizer.decode(self.requests[index].prompt.tolist())
