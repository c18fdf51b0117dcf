"""The prompts of a teaching run: those to answer, and those held out to judge the drafter on."""

import heapq
import logging
import random
import time
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.data import sources
from tidar_jax.data.documents import Document
from tidar_jax.data.readers import warn_of_skipped_files
from tidar_jax.data.reading import Reading, in_words
from tidar_jax.engine.decode import decode
from tidar_jax.engine.loading.model import Model
from tidar_jax.errors import UsageError
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.answers import own_prompt
from tidar_jax.training.distillation.prompts import SAMPLING, tokens_of

log = logging.getLogger(__name__)
SAMPLE_SIZE = 100_000
"""Of a larger source, a run takes a random sample with about this many unanswered prompts."""
MOST_HELD_OUT, ENOUGH_GIVEN = 64, 16
"""The model's own prompts are added to a user's held-out ones only to reach the second number."""
HELD_OUT_NUMBERS = range(1 << 24, (1 << 24) + 256)
"""The model's own held-out prompts have these numbers, which no answer reaches."""
WRITTEN_AT_ONCE = 8
PromptSet = Set[tuple[int, ...]]


class Prompts(NamedTuple):
    to_answer: list[list[int]]
    held_out: list[list[int]]


def read_prompts(
    path: str, model: StoredModel, config: TrainConfig, answered: PromptSet, deadline: float
) -> Prompts:
    """Those that are not answered yet. A chat model gets a line of text as a user's turn.

    They come shuffled, since a short run reaches only some, and a file may be sorted by topic.
    """
    tokenizer, room = model.tokenizer, config.data.seq_len - config.answers.max_new_tokens
    found, too_long, reading = dict[tuple[int, ...], None](), 0, Reading()
    warn_of_skipped_files(path)
    documents = sources.read_prompts(sources.Source(source=path), reading)
    for prompt in _random_sample(documents, SAMPLE_SIZE + len(answered), deadline):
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
    prompts = [list(prompt) for prompt in found if prompt not in answered]
    count = min(len(found) // sources.HELD_OUT_EVERY, MOST_HELD_OUT)
    return Prompts(prompts[count:], prompts[:count])


def _random_sample(documents: Iterable[Document], size: int, deadline: float) -> list[Document]:
    """The same one in each run. Once it is full, reading goes on only until the deadline."""

    def in_time() -> Iterator[Document]:
        for count, document in enumerate(documents):
            if count >= size and time.monotonic() > deadline:
                log.warning("There was time to read %d prompts; more --minutes reads more", count)
                return
            yield document

    generator = random.Random(0)
    return heapq.nsmallest(size, in_time(), key=lambda _: generator.random())


def held_out_prompts(
    given: Prompts, stored: StoredModel, model: Model, config: TrainConfig, answered: PromptSet
) -> Iterator[list[int]]:
    """The user's, and then the model's own, written as they are needed. None occurs twice, and
    none has been answered or is about to be."""
    yield from given.held_out
    taken = {*answered, *map(tuple, given.held_out + given.to_answer)}
    for first in range(0, len(HELD_OUT_NUMBERS), WRITTEN_AT_ONCE):
        numbers = list(HELD_OUT_NUMBERS[first : first + WRITTEN_AT_ONCE])
        starts = [own_prompt(stored, config, number) for number in numbers]
        options = SAMPLING | {"seed": numbers, "max_new_tokens": min(s.longest for s in starts)}
        middles = decode(model, [start.before for start in starts], **options)
        for start, middle in zip(starts, middles, strict=True):
            prompt = start.completed(middle.token_ids, stored.config.end_tokens)
            if tuple(prompt) not in taken:
                taken.add(tuple(prompt))
                yield prompt


def most_held_out(given: Prompts) -> int:
    return max(len(given.held_out), ENOUGH_GIVEN) if given.held_out else MOST_HELD_OUT
