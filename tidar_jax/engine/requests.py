"""From the caller's prompts to requests, and from finished rows to completions."""

import numbers
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.text.chat import Messages
from tidar_jax.text.stop import cut_at_stop
from tidar_jax.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Messages

# No token is longer than this, so longer text is refused without the wait for the tokenizer.
MAX_CHARACTERS_A_TOKEN = 256


class PromptTooLongError(UsageError):
    pass


@dataclass(frozen=True)
class Request:
    prompt: np.ndarray
    options: DecodeOptions
    seed: int


@dataclass(frozen=True)
class Completion:
    text: str
    """Without the end token or stop string. Empty for a model with no tokenizer."""
    token_ids: list[int]
    """With the end token, or the token that completed the stop string."""
    finish_reason: Literal["stop", "length"]
    steps: int
    """Full-depth forward passes after the prefill."""


def make_requests(model: Model, prompts: Any, options: DecodeOptions) -> list[Request]:
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping):
        raise UsageError("prompts must be a string or a list of prompts")
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    seeds = secrets.randbits(32) if options.seed is None else options.seed
    seeds = list(range(seeds, seeds + len(prompts))) if isinstance(seeds, int) else seeds
    if len(seeds) != len(prompts):
        raise UsageError(f"seed has {len(seeds)} values for {len(prompts)} prompts")

    requests = []
    for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        try:
            requests.append(make_request(model, prompt, options, seed))
        except UsageError as error:
            raise UsageError(f"prompts[{index}]: {error}") from None
    return requests


def make_request(model: Model, prompt: Any, options: DecodeOptions, seed: int) -> Request:
    if options.stop and model.tokenizer is None:
        raise UsageError("stop needs a tokenizer, and this model has none")
    return Request(encode(prompt, model.tokenizer, model.params.config), options, seed)


def encode(
    prompt: Any, tokenizer: Tokenizer | None, config: BackboneConfig, most: int | None = None
) -> np.ndarray:
    """Any form of prompt as token ids: as many as the context holds, or at most `most`."""
    most = most or config.context_len
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str) or _is_list_of(Mapping, prompt):
        prompt = _tokenize(tokenizer, prompt, most)
    elif not _is_list_of(numbers.Integral, prompt) and prompt != []:
        raise UsageError("a prompt is a string, a list of token ids or a list of chat messages")
    if not prompt:
        raise UsageError("the prompt is empty")
    if len(prompt) > most:
        raise PromptTooLongError(f"the prompt has {len(prompt)} tokens; the context holds {most}")
    if not 0 <= min(prompt) <= max(prompt) < config.vocab_size:
        raise UsageError(f"token ids must be from 0 to {config.vocab_size - 1}")
    return np.array(prompt, np.int32)


def complete(
    model: Model, request: Request, token_ids: list[int], step_of_token: list[int]
) -> Completion:
    """The completion that these tokens make, cut at a stop string if they hold one."""
    stopped = bool(token_ids) and token_ids[-1] in model.params.config.end_tokens
    text = ""
    if model.tokenizer:
        spoken = token_ids[:-1] if stopped else token_ids
        if cut := cut_at_stop(model.tokenizer, spoken, request.options.stop):
            (token_ids, text), stopped = cut, True
        else:
            text = model.tokenizer.decode(spoken)
    steps = step_of_token[len(token_ids) - 1] if token_ids else 0
    return Completion(text, token_ids, "stop" if stopped else "length", steps)


def _tokenize(tokenizer: Tokenizer | None, prompt: Any, most: int) -> list[int]:
    if tokenizer is None:
        raise UsageError("this model has no tokenizer, so a prompt must be token ids")
    raw = isinstance(prompt, str)
    text = prompt if raw else tokenizer.render_chat(prompt)
    if len(text) > MAX_CHARACTERS_A_TOKEN * most:
        raise PromptTooLongError(
            f"the prompt has {len(text)} characters; the context holds {most} tokens"
        )
    return tokenizer.encode(text, add_special_tokens=raw)


def _is_list_of(kind: type, prompt: Any) -> bool:
    is_list = isinstance(prompt, list | tuple | range) and len(prompt) > 0
    return is_list and all(isinstance(item, kind) and not isinstance(item, bool) for item in prompt)
