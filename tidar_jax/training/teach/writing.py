"""A lesson's first part: the model answers prompts until its time is up."""

import itertools
import json
import logging
import random
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tidar_jax import files
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.data import sources
from tidar_jax.data.readers import warn_of_skipped_files
from tidar_jax.data.reading import Reading, in_words
from tidar_jax.engine.decode import decode
from tidar_jax.engine.model import Model
from tidar_jax.errors import UsageError
from tidar_jax.progress import progress
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.answers import Answer, TakeStates, answer, own_prompt
from tidar_jax.training.distillation.prompts import SAMPLING, Prompt, Unwritten, tokens_of

log = logging.getLogger(__name__)
MOST_PROMPTS, MOST_HELD_OUT = 100_000, 64
HELD_OUT_NUMBERS = 1 << 24
"""The model's own held-out prompts have numbers from this on, which no answer reaches."""


class Prompts(NamedTuple):
    to_answer: list[list[int]]
    held_out: list[list[int]]


def read_prompts(path: str, model: StoredModel, config: TrainConfig) -> Prompts:
    """A chat model gets a line of text as a user's turn. The prompts come shuffled, since a short
    lesson reaches only some, and a file may be sorted by topic."""
    tokenizer, room = model.tokenizer, config.data.seq_len - config.answers.max_new_tokens
    found, too_long, reading = dict[tuple[int, ...], None](), 0, Reading()
    warn_of_skipped_files(path)
    documents = sources.read_prompts(sources.Source(source=path), reading)
    for prompt in itertools.islice(documents, MOST_PROMPTS):
        if isinstance(prompt.content, str) and tokenizer and tokenizer.chat_template:
            prompt = prompt._replace(content=[{"role": "user", "content": prompt.content}])
        if tokens := tokens_of(prompt, tokenizer, model.config, room):
            found[tuple(tokens)] = None
        else:
            too_long += 1
    if reading.left_out:
        log.info("%s: %s", path, in_words(reading.left_out))
    if not found:
        raise UsageError(f"every prompt in {path} has over {room} tokens")
    if too_long:
        log.warning("Skipped %d prompts of over %d tokens", too_long, room)
    if next(documents, None):
        log.warning("Only the first %d prompts of %s are read", MOST_PROMPTS, path)
    prompts = list(map(list, found))
    random.Random(0).shuffle(prompts)
    count = min(len(prompts) // sources.HELD_OUT_EVERY, MOST_HELD_OUT)
    return Prompts(prompts[count:], prompts[:count])


def read_answers(path: Path) -> list[Answer]:
    """Also mends a last line that a kill cut short."""
    files.write_log(path, rows := files.read_log(path))
    return [Answer.of(row["prompt"], row["reply"]) for row in rows]


def own_held_out(
    stored: StoredModel, model: Model, config: TrainConfig, count: int
) -> list[list[int]]:
    numbers = range(HELD_OUT_NUMBERS, HELD_OUT_NUMBERS + count)
    starts = [own_prompt(stored, config, number) for number in numbers]
    options = SAMPLING | {"seed": list(numbers)}
    longest = min(start.longest for start in starts)
    middles = decode(model, [start.before for start in starts], max_new_tokens=longest, **options)
    return [
        start.completed(middle.token_ids, stored.config.end_tokens)
        for start, middle in zip(starts, middles, strict=True)
    ]


def write_until(
    deadline: float,
    stored: StoredModel,
    model: Model,
    config: TrainConfig,
    prompts: list[list[int]],
    path: Path,
    take_states: TakeStates | None,
) -> None:
    """Adds at least one answer to those in `path`: to these prompts, and then to its own."""
    numbers = [row["index"] for row in files.read_log(path)]
    began, tokens, new = time.monotonic(), 0, 0
    first = max(numbers, default=-1) + 1
    started: dict[int, float] = {}
    latency = 0.0

    def asked() -> Iterator[tuple[int, Prompt]]:
        own = (own_prompt(stored, config, n) for n in itertools.count(first + len(prompts)))
        every: Iterator[list[int] | Unwritten] = itertools.chain(prompts, own)
        for number, prompt in enumerate(every, first):
            # Rows that begin later would not end in time. The last ones are the quicker for it.
            if new and time.monotonic() + latency / 2 > deadline:
                return
            started[number] = time.monotonic()
            yield number, prompt

    seconds = max(round(deadline - began), 1)
    bar = progress(None, "Writing answers", seconds, bar_format="{l_bar}{bar}| {elapsed}{postfix}")
    with files.writing(path), path.open("a", buffering=1) as file, bar:
        for written in answer(model, asked(), config, take_states):
            now = time.monotonic()
            if written:
                file.write(json.dumps(written.as_row()) + "\n")
                new, tokens = new + 1, tokens + len(written.reply)
                latency += (now - started.pop(written.number) - latency) / min(new, 16)
                bar.set_postfix(answers=len(numbers) + new, refresh=False)
            bar.update(min(round(now - began), seconds) - bar.n)
            if new and now > deadline:
                break
    log.info("Wrote %d answers, of %d tokens in all", new, tokens)
