"""A reply as it grows: the chunks that are streamed, and the completion that they add up to."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.text.detokenizer import Detokenizer


class TokenLogprob(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest token ids with their log-probabilities, the best first."""


@dataclass(frozen=True)
class Completion:
    text: str
    """Without the end token or stop string. Empty for a model with no tokenizer."""
    token_ids: list[int]
    """With the end token, or the token that completed the stop string."""
    finish_reason: Literal["stop", "length"]
    steps: int = field(compare=False)
    """Full-depth forward passes after the prefill. Under the default plan it follows timings."""
    logprobs: list[TokenLogprob] | None = None
    """One a token, if they were asked for."""
    cached_tokens: int = field(default=0, compare=False)
    """Of the prompt: those that were in the pool already, and so were not computed."""


@dataclass(frozen=True)
class Chunk:
    text: str
    """It may lag behind the tokens. The texts of a reply's chunks join into its completion's."""
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    drafts: list[int]
    """What the latest step verified. Those that begin its tokens were accepted."""
    completion: Completion | None
    """In the last chunk."""


class Reply:
    def __init__(self, model: Model, options: DecodeOptions) -> None:
        self.end_tokens, self.top = model.params.config.end_tokens, options.logprobs
        self.detokenizer = Detokenizer(model.tokenizer, options.stop) if model.tokenizer else None
        self.text = ""
        self.steps = 0
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprob] = []

    def extend(
        self,
        token_ids: list[int],
        steps: int,
        *,
        ended: bool,
        cached_tokens: int = 0,
        logprobs: Any = None,
        drafts: list[int] | None = None,
    ) -> Chunk:
        """With one step's tokens. Those past a stop string are dropped."""
        stopped, text = bool(token_ids) and token_ids[-1] in self.end_tokens, ""
        if self.detokenizer:
            taken = self.detokenizer.feed(token_ids[:-1] if stopped else token_ids)
            if self.detokenizer.stopped:
                token_ids, stopped = token_ids[:taken], True
            text = self.detokenizer.take(last=ended or stopped)

        scored = None if self.top is None else _listed(logprobs, len(token_ids), self.top)
        self.text += text
        self.token_ids += token_ids
        self.logprobs += scored or []
        self.steps, completion = steps, None
        if ended or stopped:
            reason: Any = "stop" if stopped else "length"
            whole = None if self.top is None else self.logprobs
            completion = Completion(self.text, self.token_ids, reason, steps, whole, cached_tokens)
        return Chunk(text, token_ids, scored, drafts or [], completion)


def _listed(logprobs: Any, count: int, top: int) -> list[TokenLogprob]:
    ids, values = (x[:count, : 1 + top].tolist() for x in (logprobs.token_ids, logprobs.values))
    return [
        TokenLogprob(value[0], list(zip(token[1:], value[1:], strict=True)))
        for token, value in zip(ids, values, strict=True)
    ]
