"""Completions and chunks in the shapes of OpenAI's completions and chat completions."""

from collections.abc import Iterable

from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.request import Request
from tidar_jax.serving.apis.answer import Answer, Event
from tidar_jax.serving.apis.call import Call, Context
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.openai.chat_requests import ChatCall
from tidar_jax.serving.apis.openai.errors import openai_error
from tidar_jax.serving.apis.openai.logprobs import LogprobsWriter
from tidar_jax.serving.apis.openai.tools import CallReader
from tidar_jax.serving.apis.refusals import Refusal
from tidar_jax.serving.draft_usage import chunk_drafts, draft_usage


class CompletionAnswer(Answer):
    def __init__(self, call: Call, requests: list[Request], context: Context) -> None:
        super().__init__(call, requests, context)
        ends = context.model.params.config.end_tokens
        self._hidden_tokens = () if call.options.ignore_eos else ends
        self._writers: dict[int, LogprobsWriter] = {}
        self._last_calls: dict[int, CallReader] = {}

    def chunk_events(self, index: int, chunk: Chunk) -> Iterable[Event]:
        news = (chunk.text, chunk.reasoning, chunk.tool_calls, chunk.logprobs, chunk.completion)
        wanted = self.call.body.stream_options
        if not self.call.stream or not (
            any(news) or chunk.prompt_logprobs or wanted.include_drafts
        ):
            return []
        usage = {"usage": None} if wanted.include_usage else {}
        # OpenAI's client needs a chat's choices to begin in order.
        earlier = [at for at in range(index * self.call.chat) if at not in self._writers]
        choices = [self._choice(at, Chunk("", [], None, [], None), None) for at in earlier]
        drafts = {"drafts": chunk_drafts(chunk)} if wanted.include_drafts else {}
        choices.append(self._choice(index, chunk, chunk.completion) | drafts)
        return [self._response([choice]) | usage for choice in choices]

    def last_events(self) -> Iterable[Event]:
        if self.call.body.stream_options.include_usage:
            yield self._response([]) | {"usage": self._usage()}
        yield "[DONE]"

    def failure_events(self, refusal: Refusal) -> Iterable[Event]:
        """The events that end a failed stream. OpenAI's client raises them as an error."""
        return [openai_error(refusal)]

    def whole(self) -> Json:
        choices = [self._choice(i, done, done) for i, done in sorted(self.completions.items())]
        return self._response(choices) | {"usage": self._usage()}

    def _response(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self.call.stream else "chat.completion"
        head = {"id": f"cmpl-{self.id}", "object": "text_completion"}
        if self.call.chat:
            head = {"id": f"chatcmpl-{self.id}", "object": kind}
            if choices and "prompt_logprobs" in choices[0]:  # vLLM puts them at the top level
                head["prompt_logprobs"] = choices[0]["prompt_logprobs"]
        return head | {"created": self.created, "model": self.context.name, "choices": choices}

    def _usage(self) -> Json:
        prompts, cached, generated = self.usage
        return {
            "prompt_tokens": prompts,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens": generated,
            "total_tokens": prompts + generated,
            **draft_usage(self.completions.values()),
        }

    def _choice(self, index: int, part: Chunk | Completion, done: Completion | None) -> Json:
        first, prompt = index not in self._writers, self.requests[index].prompt
        if first:
            self._writers[index] = LogprobsWriter(self.tokenizer, self.requests[index].continues)
        writer = self._writers[index]
        scored = list(zip(part.token_ids, part.logprobs or [], strict=False))
        extras: Json = {"reasoning_content": part.reasoning, "reasoning": part.reasoning}
        extras["tool_calls"] = [self._tool_call(index, piece) for piece in part.tool_calls or []]
        extras = {key: item for key, item in extras.items() if item}
        if self.call.chat:
            content = None if part.tool_calls and not part.text else part.text
            message = ({"role": "assistant"} if first else {}) | {"content": content} | extras
            body: Json = {"delta" if self.call.stream else "message": message}
            visible = [
                (token, scores) for token, scores in scored if token not in self._hidden_tokens
            ]
            logprobs = writer.for_chat(visible)
        else:
            echoes = first and self.call.body.echo
            echo = self._prompt_text(index) if echoes else ""
            body = {"text": echo + part.text} | extras
            if echoes and part.logprobs is not None:
                prompt_scores = zip(prompt.tolist(), part.prompt_logprobs or [], strict=False)
                writer.echo(echo, list(prompt_scores))
            logprobs = writer.for_completion(scored)
        if part.prompt_logprobs and "prompt_logprobs" in self.call.body.given:
            body["prompt_logprobs"] = writer.for_prompt(prompt.tolist(), part.prompt_logprobs)
        return {
            "index": index,
            **body,
            "logprobs": None if part.logprobs is None else logprobs,
            "finish_reason": done.finish_reason if done else None,
        }

    def _tool_call(self, index: int, piece: Json) -> Json:
        """A call, or a piece of one. A custom tool's has its input in place of arguments."""
        function = piece["function"]
        if "name" in function:
            offers = self.call.offers if isinstance(self.call, ChatCall) else {}
            self._last_calls[index] = CallReader(function["name"], offers)
        if not (reader := self._last_calls[index]).offer.is_custom:
            return piece
        custom = {"name": function["name"]} if "name" in function else {}
        head: Json = {key: piece[key] for key in ("index", "id") if key in piece}
        head |= {"type": "custom"} if custom else {}
        return head | {"custom": custom | {"input": reader.read(function["arguments"])}}

    def _prompt_text(self, index: int) -> str:
        given = self.call.prompts[index // self.call.n]
        if isinstance(given, str):
            return given
        return self.tokenizer.decode(self.requests[index].prompt.tolist())
