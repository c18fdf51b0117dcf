"""Completions and chunks in OpenAI's shapes."""

import time
import uuid
from typing import Any

from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.requests import Request
from tidar_jax.serving.openai_requests import Call
from tidar_jax.text.detokenizer import INCOMPLETE
from tidar_jax.text.tokenizer import Tokenizer

Json = dict[str, Any]


def error(status: int, message: str, code: str | None = None) -> Json:
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class Answer:
    """The response to one call: `add` each chunk of each choice, and then ask for the `whole`."""

    def __init__(
        self, call: Call, requests: list[Request], name: str, tokenizer: Tokenizer
    ) -> None:
        self.call, self.tokenizer = call, tokenizer
        self.prompt_tokens = sum(len(request.prompt) for request in requests[:: call.envelope.n])
        self.completions: dict[int, Completion] = {}
        self._offsets: dict[int, int] = {}
        kind = "chat.completion.chunk" if call.envelope.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if call.chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }

    def add(self, index: int, chunk: Chunk) -> None:
        if chunk.completion:
            self.completions[index] = chunk.completion

    def whole(self) -> Json:
        choices = [self._choice(i, done, done) for i, done in sorted(self.completions.items())]
        return self._head | {"choices": choices, "usage": self._usage()}

    def event(self, index: int, chunk: Chunk) -> Json:
        usage = {"usage": None} if self.call.envelope.stream_options.include_usage else {}
        return self._head | {"choices": [self._choice(index, chunk, chunk.completion)], **usage}

    def usage_event(self) -> Json:
        return self._head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        written = sum(len(completion.token_ids) for completion in self.completions.values())
        # A prompt counts once, however many choices it has, and so do its cached tokens.
        firsts = [done for i, done in self.completions.items() if not i % self.call.envelope.n]
        return {
            "prompt_tokens": self.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
            "completion_tokens": written,
            "total_tokens": self.prompt_tokens + written,
        }

    def _choice(self, index: int, part: Chunk | Completion, done: Completion | None) -> Json:
        role = {} if index in self._offsets else {"role": "assistant"}
        self._offsets.setdefault(index, 0)
        body: Json = {"text": part.text}
        if self.call.chat:
            body = {
                "delta" if self.call.envelope.stream else "message": role | {"content": part.text}
            }
        logprobs = None if part.logprobs is None else self._logprobs(index, part)
        finish = done.finish_reason if done else None
        return {"index": index, **body, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, index: int, part: Chunk | Completion) -> Json:
        scored = list(zip(part.token_ids, part.logprobs or [], strict=True))
        if self.call.chat:
            content = [
                self._entry(token, own) | {"top_logprobs": [self._entry(*other) for other in top]}
                for token, (own, top) in scored
            ]
            return {"content": content, "refusal": None}
        tokens, offsets = [self._spelled(token) for token in part.token_ids], []
        for text in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return {
            "tokens": tokens,
            "token_logprobs": [own for _, (own, _) in scored],
            "top_logprobs": [
                {self._spelled(other): value for other, value in [*top, (token, own)]}
                for token, (own, top) in scored
            ],
            "text_offset": offsets,
        }

    def _entry(self, token: int, logprob: float) -> Json:
        text = self._spelled(token)
        exact = None if INCOMPLETE in text else list(text.encode())
        return {"token": text, "logprob": logprob, "bytes": exact}

    def _spelled(self, token: int) -> str:
        return self.tokenizer.decode([token], special_tokens=True)
