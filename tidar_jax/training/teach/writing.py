"""The model answers prompts until its time is up."""

import itertools
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from tidar_jax import files
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.engine.loading.model import Model
from tidar_jax.progress import progress
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.answers import Answer, TakeStates, answer, own_prompt
from tidar_jax.training.distillation.prompts import Prompt, Unwritten

log = logging.getLogger(__name__)
MOST_TRIES = 1000
"""For one answer to learn from, once the time is up."""


def read_answers(path: Path) -> list[Answer]:
    """Also mends a last line that a kill cut short."""
    files.write_log(path, rows := files.read_log(path))
    return [Answer.of(row["prompt"], row["reply"]) for row in rows]


def write_until(
    deadline: float,
    stored: StoredModel,
    model: Model,
    config: TrainConfig,
    prompts: list[list[int]],
    held_out: list[list[int]],
    path: Path,
    take_states: TakeStates | None,
) -> None:
    """Adds answers to those in `path`: to these prompts, and then to its own.

    It writes at least one that a drafter can learn from, even past the deadline. One of its own
    prompts may by chance be among the held-out ones, and that answer is dropped.
    """
    numbers = [row["index"] for row in files.read_log(path)]
    began, tokens, new = time.monotonic(), 0, 0
    first = max(numbers, default=-1) + 1
    started: dict[int, float] = {}
    latency, ended, may_stop = 0.0, 0, False

    def asked() -> Iterator[tuple[int, Prompt]]:
        own = (own_prompt(stored, config, n) for n in itertools.count(first + len(prompts)))
        every: Iterator[list[int] | Unwritten] = itertools.chain(prompts, own)
        for number, prompt in enumerate(every, first):
            # Rows that begin later would not end in time. The last ones are the quicker for it.
            if may_stop and time.monotonic() + latency / 2 > deadline:
                return
            started[number] = time.monotonic()
            yield number, prompt

    seconds = max(round(deadline - began), 1)
    bar = progress(None, "Writing answers", seconds, bar_format="{l_bar}{bar}| {elapsed}{postfix}")
    with files.writing(path), path.open("a", buffering=1) as file, bar:
        for written in answer(model, asked(), config, take_states):
            now = time.monotonic()
            if written:
                ended += 1
                latency += (now - started.pop(written.number) - latency) / min(ended, 16)
                if written.prompt not in held_out:
                    file.write(json.dumps(written.as_row()) + "\n")
                    new, tokens = new + 1, tokens + len(written.reply)
                    may_stop |= not Answer.of(written.prompt, written.reply).is_empty
                    bar.set_postfix(answers=len(numbers) + new, refresh=False)
                may_stop |= ended >= MOST_TRIES
            bar.update(min(round(now - began), seconds) - bar.n)
            if may_stop and now > deadline:
                break
    log.info("Wrote %d answers, of %d tokens in all", new, tokens)
