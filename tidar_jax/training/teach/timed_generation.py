"""Generates distillation data until a deadline."""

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
from tidar_jax.training.distillation.generation import (
    Example,
    Generated,
    TakeStates,
    generate,
    synthetic_prompt,
)
from tidar_jax.training.distillation.prompts import PartialPrompt, Prompt

log = logging.getLogger(__name__)
MAX_TRIES = 1000
"""After the deadline, this many prompts are tried in search of one reply that is not empty."""


def read_examples(path: Path) -> list[Example]:
    """Also repairs the file if a killed process left its last line incomplete."""
    files.write_log(path, rows := files.read_log(path))
    return [Example.of(row["prompt"], row["reply"]) for row in rows]


def add_examples(path: Path, earlier: list[Example], examples: list[Example]) -> list[Example]:
    """Appends those that `path`, which holds `earlier`, lacks. Returns them."""
    known = {example.tokens.tobytes() for example in earlier}
    distinct = {example.tokens.tobytes(): example for example in examples}
    new = [example for key, example in distinct.items() if key not in known]
    first = max((row["index"] for row in files.read_log(path)), default=-1) + 1
    with files.writing(path), path.open("a") as file:
        for number, (tokens, prompt_len) in enumerate(new, first):
            row = Generated(number, tokens[:prompt_len].tolist(), tokens[prompt_len:].tolist())
            file.write(json.dumps(row.as_row()) + "\n")
    return new


def generate_until(
    deadline: float,
    stored: StoredModel,
    model: Model,
    config: TrainConfig,
    prompts: list[list[int]],
    held_out: list[list[int]],
    path: Path,
    take_states: TakeStates | None,
) -> None:
    """Appends examples to `path`, first for the given prompts and then for synthetic ones.

    At least one non-empty example is generated, even after the deadline. An example whose synthetic
    prompt happens to equal a held-out prompt is dropped.
    """
    numbers = [row["index"] for row in files.read_log(path)]
    began, tokens, new = time.monotonic(), 0, 0
    first = max(numbers, default=-1) + 1
    started: dict[int, float] = {}
    latency, ended, may_stop = 0.0, 0, False

    def numbered_prompts() -> Iterator[tuple[int, Prompt]]:
        synthetic = (
            synthetic_prompt(stored, config, n) for n in itertools.count(first + len(prompts))
        )
        every: Iterator[list[int] | PartialPrompt] = itertools.chain(prompts, synthetic)
        for number, prompt in enumerate(every, first):
            # Later replies would not finish in time, and would slow down the running ones.
            if may_stop and time.monotonic() + latency / 2 > deadline:
                return
            started[number] = time.monotonic()
            yield number, prompt

    seconds = max(round(deadline - began), 1)
    bar = progress(None, "Generating data", seconds, bar_format="{l_bar}{bar}| {elapsed}{postfix}")
    with files.writing(path), path.open("a", buffering=1) as file, bar:
        for generated in generate(model, numbered_prompts(), config, take_states):
            now = time.monotonic()
            if generated:
                ended += 1
                latency += (now - started.pop(generated.number) - latency) / min(ended, 16)
                if generated.prompt not in held_out:
                    file.write(json.dumps(generated.as_row()) + "\n")
                    new, tokens = new + 1, tokens + len(generated.reply)
                    may_stop |= not Example.of(generated.prompt, generated.reply).is_empty
                    bar.set_postfix(examples=len(numbers) + new, refresh=False)
                may_stop |= ended >= MAX_TRIES
            bar.update(min(round(now - began), seconds) - bar.n)
            if may_stop and now > deadline:
                break
    log.info("Generated %d examples, of %d tokens in all", new, tokens)
