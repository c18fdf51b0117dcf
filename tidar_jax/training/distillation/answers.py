"""The text that a drafter learns from: the backbone's own answers, kept in the run folder."""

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
from tidar_jax.engine.requests import make_request
from tidar_jax.engine.scheduling.job import Job
from tidar_jax.errors import UsageError
from tidar_jax.model.cache import Pool
from tidar_jax.progress import progress
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.prompts import SAMPLING, Prompt, Unwritten, unwritten

log = logging.getLogger(__name__)
USUAL_EMPTY_SHARE = 0.1
TakeStates = Callable[[np.ndarray, Pool], None]
"""Gets a new answer's tokens, and the cache of the pass that wrote it."""


class Answer(NamedTuple):
    tokens: np.ndarray
    """The prompt and then the reply."""
    prompt_len: int

    @classmethod
    def of(cls, prompt: list[int], reply: list[int]) -> "Answer":
        return cls(np.array(prompt + reply, np.int32), len(prompt))

    @property
    def is_empty(self) -> bool:
        """A reply's first token is never a draft, so one with no more teaches nothing."""
        return len(self.tokens) - self.prompt_len <= 1


class Written(NamedTuple):
    number: int
    prompt: list[int]
    reply: list[int]

    def as_row(self) -> dict[str, Any]:
        return {"index": self.number, "prompt": self.prompt, "reply": self.reply}


def write_answers(
    stored: StoredModel,
    writer: Callable[[], Model],
    prompts: list[list[int]] | None,
    config: TrainConfig,
    path: Path,
    take_states: TakeStates | None = None,
) -> list[Answer]:
    """Answers the prompts that `path` has no answer to yet, appending each as it ends."""
    rows, backbone = files.read_log(path), stored.fingerprint()[:16]
    count = config.answers.count if prompts is None else len(prompts)
    for row in rows:
        if row["backbone"] != backbone:
            raise UsageError(
                f"the weights of {config.model.pretrained} have changed since they wrote {path}; "
                "give another --run-dir"
            )
        if prompts and row["index"] < count and row["prompt"] != prompts[row["index"]]:
            raise UsageError(
                f"data.train has changed: prompt {row['index'] + 1} is not the one answered in "
                f"{path}; put it back, or give another --run-dir"
            )
    files.write_log(path, rows)
    if missing := sorted(set(range(count)) - {row["index"] for row in rows}):
        if prompts is None:
            log.info("No data.train: the model writes %d prompts of its own", len(missing))
        asked = ((i, prompts[i] if prompts else own_prompt(stored, config, i)) for i in missing)
        written = filter(None, answer(writer(), asked, config, take_states))
        with files.writing(path), path.open("a", buffering=1) as file:
            for own in progress(written, "Answering", count, initial=len(rows), smoothing=0):
                rows.append(own.as_row())
                file.write(json.dumps(rows[-1] | {"backbone": backbone}) + "\n")
    rows = sorted(rows, key=lambda row: row["index"])[:count]
    answers = [Answer.of(row["prompt"], row["reply"]) for row in rows]
    check_for_empty(answers, "a `prompt` is raw text, so give a chat model rows of `messages`")
    return answers


def check_for_empty(answers: list[Answer], advice: str) -> None:
    """Training on none but empty answers would end well, and give an untrained drafter."""
    empty, count = sum(answer.is_empty for answer in answers), len(answers)
    if empty == count:
        raise UsageError(f"every answer ends at once, so there is nothing to learn from; {advice}")
    if empty > USUAL_EMPTY_SHARE * count:
        log.warning("%d of %d answers end at once, and teach nothing; %s", empty, count, advice)


def own_prompt(stored: StoredModel, config: TrainConfig, number: int) -> Unwritten:
    room = config.data.seq_len - config.answers.max_new_tokens
    return unwritten(stored.tokenizer, stored.config, room, config.seed, number)


def answer(
    model: Model,
    prompts: Iterable[tuple[int, Prompt]],
    config: TrainConfig,
    take_states: TakeStates | None = None,
) -> Iterator[Written | None]:
    """Yields each answer as it ends, and None after each step. A prompt is taken only when a row is
    free, and its number decides all that is random about it."""
    engine, waiting = Engine(model), iter(prompts)
    open_jobs: dict[Job, tuple[int, Prompt]] = {}
    caches: dict[int, Pool] = {}

    def submit(number: int, prompt: Prompt) -> None:
        if isinstance(prompt, Unwritten):
            options = DecodeOptions(max_new_tokens=prompt.longest, **SAMPLING)
            seed = config.seed - 1 - number  # no noise in common with the answers
            request = make_request(model, prompt.before, options, seed)
        else:
            request = make_request(model, prompt, _options(config, number), config.seed + number)
            receive = functools.partial(caches.__setitem__, number) if take_states else None
            request = replace(request, receive_cache=receive)
        open_jobs[engine.submit(request)] = (number, prompt)

    while True:
        while len(open_jobs) < engine.sizes.max_rows and (new := next(waiting, None)):
            submit(*new)
        if not open_jobs:
            return
        for job, chunk in engine.step():
            if not chunk.completion:
                continue
            if chunk.completion.error:
                raise chunk.completion.error
            (number, prompt), tokens = open_jobs.pop(job), chunk.completion.token_ids
            if isinstance(prompt, Unwritten):
                submit(number, prompt.completed(tokens, model.params.config.end_tokens))
                continue
            if take_states:
                take_states(np.array(prompt + tokens, np.int32), caches.pop(number))
            yield Written(number, prompt, tokens)
        yield None


def _options(config: TrainConfig, number: int) -> DecodeOptions:
    """The sampled answers are spread evenly, and so are the same ones at any count."""
    answers = config.answers
    sampled = int((number + 1) * answers.sampled_share) > int(number * answers.sampled_share)
    temperature = answers.temperature if sampled else 0
    return DecodeOptions(mode="ar", max_new_tokens=answers.max_new_tokens, temperature=temperature)
