"""A reply as it grows: the chunks that are streamed, and the completion that they add up to."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from tidar_jax.engine.draft_counts import Span, StepDrafts, TextSources, by_source
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.prediction import Follower
from tidar_jax.engine.request import Request
from tidar_jax.errors import UsageError
from tidar_jax.text.reply_parser import Parts
from tidar_jax.text.reply_reader import ReplyReader

FinishReason = Literal["stop", "length", "tool_calls", "error"]


class TokenLogprob(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest token ids with their log-probabilities, in descending order."""


@dataclass(frozen=True)
class Completion:
    text: str
    """The reply, without its end token or stop string. Empty if the model has no tokenizer."""
    token_ids: list[int]
    """The reply, including its end token or the token that completed the stop string."""
    finish_reason: FinishReason
    steps: int = field(compare=False)
    """The full forward passes after the prefill. With the default plan, it depends on timings."""
    logprobs: list[TokenLogprob] | None = None
    """One for each token, if they were asked for."""
    cached_tokens: int = field(default=0, compare=False)
    """The prompt tokens that were already in the KV cache, and so were not computed again."""
    tool_calls: list[dict[str, Any]] | None = None
    """The tool calls in OpenAI's format, if there are any. Their arguments are JSON text."""
    reasoning: str | None = None
    """The model's reasoning before its answer, if it was separated from the text."""
    prompt_logprobs: list[TokenLogprob | None] | None = None
    """One for each of the prompt's tokens, if they were asked for. The first is None."""
    error: Exception | None = field(default=None, compare=False)
    """Why the request failed, with the finish reason "error". A `UsageError` means that the
    request was at fault, and anything else that the engine was."""
    stop_string: str | None = None
    """The stop string that ended the reply, if one did."""
    drafted: dict[str, int] = field(default_factory=by_source, compare=False)
    """For each source: its drafts that were verified."""
    accepted: dict[str, int] = field(default_factory=by_source, compare=False)
    """For each source: the tokens that it supplied. A step's last token never counts, since AR's
    step would have given a token too."""
    accepted_prediction_tokens: int = field(default=0, compare=False)
    """The tokens of the `prediction` that appeared in the reply."""
    rejected_prediction_tokens: int = field(default=0, compare=False)
    """Those that did not."""


@dataclass(frozen=True)
class Chunk:
    text: str
    """It may lag behind the tokens. The texts of a reply's chunks join into its completion's."""
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    drafts: list[int]
    """The drafts that the step verified. Those that begin `token_ids` were accepted."""
    completion: Completion | None
    """Only the last chunk has it."""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Pieces of tool calls, as OpenAI streams them."""
    prompt_logprobs: list[TokenLogprob | None] | None = None
    """Only the first chunk has them."""
    accepted_spans: list[Span] = field(default_factory=list)
    """The parts of `text` that came from accepted drafts."""
    accepted_reasoning_spans: list[Span] = field(default_factory=list)
    """The same for `reasoning`."""


class Reply:
    def __init__(self, model: Model, request: Request) -> None:
        self.options = options = request.options
        self.end_tokens = () if options.ignore_eos else model.params.config.end_tokens
        self.reader = model.tokenizer and ReplyReader(
            model.tokenizer,
            request.form,
            options.stop,
            continues=request.continues,
            min_tokens=options.min_tokens,
            ignore_eos=options.ignore_eos,
            call_id_seed=request.prompt.tobytes(),  # so that one seed gives one completion
        )
        self.text, self.steps, self._prompt_len = "", 0, len(request.prompt)
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprob] = []
        self.prompt_logprobs: list[TokenLogprob | None] | None = (
            None if options.prompt_logprobs is None else [None]
        )
        predicted = request.prediction
        self.follower = Follower(predicted) if options.prediction and predicted else None
        self._drafted, self._accepted = Counter[str](), Counter[str]()
        self._text_sources = TextSources()

    def score_prompt(self, start: int, logprobs: Any) -> None:
        """Adds the log-probabilities of the prompt's tokens after position `start`. A preempted
        request prefills its prompt and its reply again, and those repeats are dropped."""
        if self.prompt_logprobs is not None:
            scored = _token_logprobs(logprobs, self._prompt_len, self.options.prompt_logprobs or 0)
            self.prompt_logprobs += scored[len(self.prompt_logprobs) - start - 1 :]
            del self.prompt_logprobs[self._prompt_len :]

    def extend(
        self,
        token_ids: list[int],
        steps: int,
        *,
        ending: FinishReason | None,
        cached_tokens: int = 0,
        logprobs: Any = None,
        drafts: StepDrafts | None = None,
    ) -> Chunk:
        """Adds one step's tokens, and drops any after a stop string. The reply fails if a tool call
        or the answer does not match its schema."""
        has_end, parts = bool(token_ids) and token_ids[-1] in self.end_tokens, Parts()
        ending = "stop" if has_end else ending
        if reader := self.reader:
            try:
                parts, taken = reader.read(token_ids[: -1 if has_end else None], last=bool(ending))
                if reader.stopped:
                    token_ids, ending = token_ids[:taken], "stop"
                if ending == "stop":
                    reader.check_end()
                    ending = "tool_calls" if reader.calls else ending
            except UsageError as error:
                return self.fail(error)

        top, prompt_logprobs = (
            self.options.logprobs,
            None if self.token_ids else self.prompt_logprobs,
        )
        scored = None if top is None else _token_logprobs(logprobs, len(token_ids), top)
        drafts = drafts or StepDrafts()
        spans = self._count(token_ids, drafts, parts)
        self.text, self.steps = self.text + parts.text, steps
        self.token_ids += token_ids
        self.logprobs += scored or []
        completion = self._completion(ending, cached_tokens) if ending else None
        more = (parts.reasoning, parts.tool_calls, prompt_logprobs)
        return Chunk(parts.text, token_ids, scored, drafts.branch, completion, *more, *spans)

    def _count(
        self, token_ids: list[int], drafts: StepDrafts, parts: Parts
    ) -> tuple[list[Span], list[Span]]:
        """Counts the drafts among the reply's new tokens, and finds them in the emitted text and
        reasoning. A request that has restarted may have left out the step's first tokens."""
        accepted = drafts.accepted[len(self.token_ids) - drafts.start :][: len(token_ids[1:])]
        self._drafted.update(drafts.drafted)
        self._accepted.update(accepted)
        if self.follower:
            self.follower.extend(token_ids)
        if self.reader:
            self._text_sources.add(self.reader.pieces[len(self.token_ids) :], accepted)
        in_reasoning, in_text = map(self._text_sources.take, (parts.reasoning, parts.text))
        if parts.tool_calls:
            self._text_sources.clear()
        return in_text, in_reasoning

    def fail(self, error: Exception) -> Chunk:
        """Returns the last chunk of a reply that has failed. It holds no tool calls."""
        completion = replace(self._completion("error", 0), tool_calls=None, error=error)
        return Chunk("", [], None, [], completion)

    def _completion(self, reason: FinishReason, cached_tokens: int) -> Completion:
        predicted = len(self.follower.prediction.tokens) if self.follower else 0
        appeared = self.follower.appeared if self.follower else 0
        return Completion(
            self.text,
            self.token_ids,
            reason,
            self.steps,
            logprobs=None if self.options.logprobs is None else self.logprobs,
            cached_tokens=cached_tokens,
            tool_calls=(self.reader.calls or None) if self.reader else None,
            reasoning=self.reader.reasoning if self.reader else None,
            prompt_logprobs=self.prompt_logprobs,
            stop_string=self.reader.stop_string if self.reader else None,
            drafted=by_source(self._drafted),
            accepted=by_source(self._accepted),
            accepted_prediction_tokens=appeared,
            rejected_prediction_tokens=predicted - appeared,
        )


def _token_logprobs(logprobs: Any, count: int, top: int) -> list[TokenLogprob]:
    ids, values = (x[:count, : 1 + top].tolist() for x in (logprobs.token_ids, logprobs.values))
    return [
        TokenLogprob(value[0], list(zip(token[1:], value[1:], strict=True)))
        for token, value in zip(ids, values, strict=True)
    ]
