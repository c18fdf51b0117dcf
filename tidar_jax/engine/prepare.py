"""Prepares requests: checks the options, tokenizes the prompts, and compiles any grammar."""

import itertools
import numbers
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tidar_jax.decoding.tokens import check_diffusion
from tidar_jax.engine.grammars import grammar
from tidar_jax.engine.grammars.reply_form import reply_form
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import ANSWER_OPTIONS, DecodeOptions
from tidar_jax.engine.prediction import Prediction
from tidar_jax.engine.request import Request
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.text import harmony
from tidar_jax.text.chat import Messages, Rendered
from tidar_jax.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Messages

# No token is longer than this, so a text that is far too long is refused before it is tokenized.
MAX_CHARACTERS_PER_TOKEN = 256
LIKELY_CHARACTERS_PER_TOKEN, SLICE_LEN = 16, 1 << 18
PROMPT_END = 32
"""How many of a prompt's last tokens are inspected to see how it ends."""


class PromptTooLongError(UsageError):
    def __init__(self, message: str, tokens: int | None = None) -> None:
        super().__init__(message)
        self.tokens = tokens
        """The prompt's length. None if it was too long to be worth tokenizing."""


def one_request(model: Model, prompt: Any, options: DecodeOptions) -> Request:
    seed = secrets.randbits(32) if options.seed is None else options.seed
    if isinstance(seed, list) and len(seed) != 1:
        raise UsageError(f"seed has {len(seed)} values for 1 prompt")
    return make_request(model, prompt, options, seed[0] if isinstance(seed, list) else seed)


def make_requests(model: Model, prompts: Any, options: DecodeOptions) -> list[Request]:
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping):
        raise UsageError("prompts must be a string or a list of prompts")
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if _is_list_of(Mapping, prompts):
        raise UsageError("prompts is one chat, and must be a list of them: [chat]")
    seeds = secrets.randbits(32) if options.seed is None else options.seed
    seeds = list(range(seeds, seeds + len(prompts))) if isinstance(seeds, int) else seeds
    if len(seeds) != len(prompts):
        raise UsageError(f"seed has {len(seeds)} values for {len(prompts)} prompts")

    check_options(model, options)
    requests: list[Request] = []
    for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        shared = requests[0].prediction if requests else None
        try:
            requests.append(make_request(model, prompt, options, seed, shared))
        except UsageError as error:
            raise UsageError(f"prompts[{index}]: {error}") from None
    return requests


def make_request(
    model: Model,
    prompt: Any,
    options: DecodeOptions,
    seed: int,
    prediction: Prediction | None = None,
) -> Request:
    """The prompts of one call can share the first one's `prediction`, so it is tokenized once."""
    negative = check_options(model, options)
    tokens = encode(prompt, model.tokenizer, model.params.config, options=options)
    unconditional = tokens[-1:] if negative is None else negative
    request = Request(tokens, options, seed, None if options.guidance_scale == 1 else unconditional)
    if not (tokenizer := model.tokenizer):
        return request
    end = tokens[-PROMPT_END:].tolist()
    is_chat = _is_list_of(Mapping, prompt)
    in_text = not is_chat or options.continue_final_message
    # To a grammar, a token's leading space is part of the reply, even at its start.
    continues = bool(options.answer_option or (in_text and tokenizer.decode_continuation(end)))
    form = reply_form(tokenizer, end, prompt if is_chat else None, options)
    compiled = grammar.compiled(model, options, form) if form and options.constrained else None
    if options.prediction and not prediction:
        prediction = _prediction(tokenizer, options.prediction, model.params.config.vocab_size)
    return replace(request, continues=continues, form=form, grammar=compiled, prediction=prediction)


def _prediction(tokenizer: Tokenizer, text: str, vocab_size: int) -> Prediction:
    """It is never cached, since the time that this saved would show what another caller sent."""
    try:
        tokens = tokenizer.encode(text, add_special_tokens=False)
    except UsageError as error:
        raise UsageError(f"prediction: {error}") from None
    # A tokenizer may have added tokens that the model has no embedding for.
    return Prediction([token for token in tokens if token < vocab_size])


def check_options(model: Model, options: DecodeOptions) -> np.ndarray | None:
    """Refuses what this model cannot do. Returns the negative prompt's tokens, if it has any."""
    for name in ("stop", "tools", "prediction", *ANSWER_OPTIONS) if model.tokenizer is None else ():
        if getattr(options, name) not in (None, []):
            raise UsageError(f"{name} needs a tokenizer, and this model has none")
    if max(options.logit_bias or [0]) >= (vocab_size := model.params.config.vocab_size):
        raise UsageError(f"logit_bias: token ids must be from 0 to {vocab_size - 1}")
    if options.mode == "diffusion":
        check_diffusion(model.params)
    if options.ar_mix < 1 and not model.params.drafter.trains_backbone:
        raise UsageError(
            "ar_mix needs a model of the joint recipe, whose masks also predict the anchor"
        )
    negative = options.negative_prompt
    if negative is None or (isinstance(negative, str | list) and not negative):
        return None
    try:
        return encode(negative, model.tokenizer, model.params.config, options=options)
    except UsageError as error:
        raise UsageError(f"negative_prompt: {error}") from None


def encode(
    prompt: Any,
    tokenizer: Tokenizer | None,
    config: BackboneConfig,
    most: int | None = None,
    options: DecodeOptions | None = None,
) -> np.ndarray:
    """Converts any form of prompt to token ids. It refuses more than `most`, or the context."""
    most = most or config.context_len
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(prompt, str) or _is_list_of(Mapping, prompt):
        prompt = _tokenize(tokenizer, prompt, most, options or DecodeOptions())
    elif not _is_list_of(numbers.Integral, prompt) and prompt != []:
        raise UsageError("a prompt is a string, a list of token ids or a list of chat messages")
    if not prompt:
        raise UsageError("the prompt is empty")
    if len(prompt) > most:
        message = f"the prompt has {len(prompt)} tokens; the context holds {most}"
        raise PromptTooLongError(message, len(prompt))
    if not 0 <= min(prompt) <= max(prompt) < config.vocab_size:
        raise UsageError(f"token ids must be from 0 to {config.vocab_size - 1}")
    return np.array(prompt, np.int32)


def chat_tokens(tokenizer: Tokenizer, messages: Messages, options: DecodeOptions) -> list[int]:
    """The tokens that the model reads for this chat, with no limit on their number."""
    return tokenizer.encode_rendered(_chat_prompt(tokenizer, messages, options))


def _chat_prompt(tokenizer: Tokenizer, messages: Messages, options: DecodeOptions) -> Rendered:
    effort: str | None = options.reasoning_effort
    if effort and harmony.is_in(tokenizer.template_for(options.callable_tools) or ""):
        effort = harmony.effort(effort)
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return tokenizer.chat_prompt(
        messages,
        tools=options.tools if options.callable_tools else None,
        variables=variables | (options.chat_template_kwargs or {}),
        continue_final_message=options.continue_final_message,
    )


def _tokenize(
    tokenizer: Tokenizer | None, prompt: Any, most: int, options: DecodeOptions
) -> list[int]:
    if tokenizer is None:
        raise UsageError("this model has no tokenizer, so a prompt must be token ids")
    rendered = None if isinstance(prompt, str) else _chat_prompt(tokenizer, prompt, options)
    text = rendered.text if rendered else prompt
    # Each spelled-out control token takes several tokens, and is slow to encode.
    spells_too_many = rendered and len(rendered.literal_starts) > most
    if spells_too_many or _is_far_too_long(tokenizer, text, most):
        raise PromptTooLongError(
            f"the prompt has {len(text)} characters; the context holds {most} tokens"
        )
    return tokenizer.encode_rendered(rendered) if rendered else tokenizer.encode(text)


def _is_far_too_long(tokenizer: Tokenizer, text: str, most: int) -> bool:
    """Tokenizing takes about a second and 90 MB for each MiB. So a text that is unlikely to fit is
    first counted in slices, until they have twice the tokens that are allowed."""
    if len(text) > MAX_CHARACTERS_PER_TOKEN * most:
        return True
    if len(text) <= max(SLICE_LEN, LIKELY_CHARACTERS_PER_TOKEN * most):
        return False
    slices = (text[at : at + SLICE_LEN] for at in range(0, len(text), SLICE_LEN))
    totals = itertools.accumulate(len(tokenizer.encode(part)) for part in slices)
    return any(total > 2 * most for total in totals)


def _is_list_of(kind: type, prompt: Any) -> bool:
    is_list = isinstance(prompt, list | tuple | range) and len(prompt) > 0
    return is_list and all(isinstance(item, kind) and not isinstance(item, bool) for item in prompt)
