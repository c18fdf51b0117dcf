"""Generates distillation data: the backbone's replies to prompts, stored in the run folder.

The config and the run folder call these examples `answers`.
"""

import functools
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tidar_jax import files
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_request
from tidar_jax.engine.request import Request
from tidar_jax.errors import UsageError
from tidar_jax.model.cache import TextStates
from tidar_jax.progress import progress
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.prompts import SAMPLING, PartialPrompt, Prompt, partial_prompt

log = logging.getLogger(__name__)
USUAL_EMPTY_SHARE = 0.1
TakeStates = Callable[[np.ndarray, TextStates], None]
"""Receives a new example's tokens, and the KV cache that was filled while generating it."""


class Example(NamedTuple):
    """A prompt and the backbone's reply to it."""

    tokens: np.ndarray
    """The prompt and then the reply."""
    prompt_len: int

    @classmethod
    def of(cls, prompt: list[int], reply: list[int]) -> "Example":
        return cls(np.array(prompt + reply, np.int32), len(prompt))

    @property
    def prompt(self) -> tuple[int, ...]:
        return tuple(self.tokens[: self.prompt_len].tolist())

    @property
    def is_empty(self) -> bool:
        """A reply's first token is never drafted, so a one-token reply has no training target."""
        return len(self.tokens) - self.prompt_len <= 1


class Generated(NamedTuple):
    number: int
    prompt: list[int]
    reply: list[int]

    def as_row(self) -> dict[str, Any]:
        return {"index": self.number, "prompt": self.prompt, "reply": self.reply}


def generate_examples(
    stored: StoredModel,
    generator: Callable[[], Model],
    prompts: list[list[int]] | None,
    config: TrainConfig,
    path: Path,
    take_states: TakeStates | None = None,
) -> list[Example]:
    """Generates the replies that `path` lacks, and appends each to it as soon as it ends."""
    rows, backbone = files.read_log(path), stored.fingerprint()[:16]
    count = config.answers.count if prompts is None else len(prompts)
    for row in rows:
        if row["backbone"] != backbone:
            raise UsageError(
                f"the weights of {config.model.pretrained} changed after they generated {path}; "
                "give another --run-dir"
            )
        if prompts and row["index"] < count and row["prompt"] != prompts[row["index"]]:
            raise UsageError(
                f"data.train has changed: prompt {row['index'] + 1} differs from the one in "
                f"{path}; put it back, or give another --run-dir"
            )
    files.write_log(path, rows)
    if missing := sorted(set(range(count)) - {row["index"] for row in rows}):
        if prompts is None:
            log.info("No data.train: the model generates %d prompts itself", len(missing))
        numbered_prompts = (
            (i, prompts[i] if prompts else synthetic_prompt(stored, config, i)) for i in missing
        )
        generated = filter(None, generate(generator(), numbered_prompts, config, take_states))
        with files.writing(path), path.open("a", buffering=1) as file:
            for new in progress(generated, "Generating", count, initial=len(rows), smoothing=0):
                rows.append(new.as_row())
                file.write(json.dumps(rows[-1] | {"backbone": backbone}) + "\n")
    rows = sorted(rows, key=lambda row: row["index"])[:count]
    examples = [Example.of(row["prompt"], row["reply"]) for row in rows]
    check_for_empty(examples, "a `prompt` is raw text, so give a chat model rows of `messages`")
    return examples


def check_for_empty(examples: list[Example], advice: str) -> None:
    """Training on empty examples alone would succeed silently, and give an untrained drafter."""
    empty, count = sum(example.is_empty for example in examples), len(examples)
    if empty == count:
        raise UsageError(f"every reply is empty, so there is nothing to learn from; {advice}")
    if empty > USUAL_EMPTY_SHARE * count:
        log.warning("%d of %d replies are empty, and are of no use; %s", empty, count, advice)


def synthetic_prompt(stored: StoredModel, config: TrainConfig, number: int) -> PartialPrompt:
    room = config.data.seq_len - config.answers.max_new_tokens
    return partial_prompt(stored.tokenizer, stored.config, room, config.seed, number)


def generate(
    model: Model,
    prompts: Iterable[tuple[int, Prompt]],
    config: TrainConfig,
    take_states: TakeStates | None = None,
) -> Iterator[Generated | None]:
    """Yields each example as it ends, and None after each engine step. A prompt is read only when
    a row is free, and its number seeds all of its random choices."""
    engine, waiting = Engine(model), iter(prompts)
    unfinished: dict[Request, tuple[int, Prompt]] = {}
    caches: dict[int, TextStates] = {}

    def submit(number: int, prompt: Prompt) -> None:
        if isinstance(prompt, PartialPrompt):
            options = DecodeOptions(max_new_tokens=prompt.longest, **SAMPLING)
            seed = config.seed - 1 - number  # shares no sampling noise with the replies
            request = make_request(model, prompt.before, options, seed)
        else:
            request = make_request(model, prompt, _options(config, number), config.seed + number)
            receive = functools.partial(caches.__setitem__, number) if take_states else None
            request = replace(request, receive_cache=receive)
        unfinished[engine.submit(request)] = (number, prompt)

    while True:
        while len(unfinished) < engine.sizes.max_rows and (new := next(waiting, None)):
            submit(*new)
        if not unfinished:
            return
        for request, chunk in engine.step():
            if not chunk.completion:
                continue
            if chunk.completion.error:
                raise chunk.completion.error
            (number, prompt), tokens = unfinished.pop(request), chunk.completion.token_ids
            if isinstance(prompt, PartialPrompt):
                submit(number, prompt.completed(tokens, model.params.config.end_tokens))
                continue
            if take_states:
                take_states(np.array(prompt + tokens, np.int32), caches.pop(number))
            yield Generated(number, prompt, tokens)
        yield None


def _options(config: TrainConfig, number: int) -> DecodeOptions:
    """Sampled replies are spread evenly, so the total count does not change which are sampled."""
    settings = config.answers
    sampled = int((number + 1) * settings.sampled_share) > int(number * settings.sampled_share)
    temperature = settings.temperature if sampled else 0
    return DecodeOptions(mode="ar", max_new_tokens=settings.max_new_tokens, temperature=temperature)
