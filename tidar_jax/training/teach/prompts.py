"""The prompts of a teaching run: those for training, and those held out for evaluation."""

import heapq
import logging
import random
import time
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.data import sources
from tidar_jax.data.documents import Document, is_chat
from tidar_jax.data.read_stats import ReadStats, describe_left_out
from tidar_jax.data.readers import warn_of_skipped_files
from tidar_jax.engine.decode import decode
from tidar_jax.engine.loading.model import Model
from tidar_jax.errors import UsageError
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.generation import synthetic_prompt
from tidar_jax.training.distillation.prompts import SAMPLING, tokens_of
from tidar_jax.training.teach.held_out_record import HeldOutRecord, digest_of, history_of

log = logging.getLogger(__name__)
SAMPLE_SIZE = 100_000
"""From a larger source, a run takes a random sample of about this many unused prompts."""
MAX_HELD_OUT, ENOUGH_GIVEN = 64, 16
"""Synthetic prompts are added to a user's held-out prompts only to reach `ENOUGH_GIVEN`."""
HELD_OUT_NUMBERS = range(1 << 24, (1 << 24) + 256)
"""Synthetic held-out prompts have these numbers, which training prompts never reach."""
GENERATED_AT_ONCE = 8
PromptSet = Set[tuple[int, ...]]


class Prompts(NamedTuple):
    for_training: list[list[int]]
    held_out: list[list[int]]


def read_prompts(
    path: str,
    model: StoredModel,
    config: TrainConfig,
    used: PromptSet,
    record: HeldOutRecord,
    deadline: float,
) -> Prompts:
    """Returns the prompts not used yet. A chat model gets a line of text as a user's turn.

    They are shuffled, since a short run uses only some, and a file may be sorted by topic. A prompt
    that `record` knows stays on its side.
    """
    tokenizer, max_len = model.tokenizer, config.data.seq_len - config.answers.max_new_tokens
    found, too_long, stats = dict[tuple[int, ...], list[str]](), 0, ReadStats()
    warn_of_skipped_files(path)
    documents = sources.read_prompts(sources.Source(source=path), stats)
    for prompt in _random_sample(documents, SAMPLE_SIZE + len(used), deadline):
        if isinstance(prompt.content, str) and tokenizer and tokenizer.chat_template:
            prompt = prompt._replace(content=[{"role": "user", "content": prompt.content}])
        if tokens := tokens_of(prompt, tokenizer, model.config, max_len):
            chat = prompt.content if is_chat(prompt.content) else None
            found[tuple(tokens)] = [digest_of(tokens), *history_of(tokens, chat)]
        else:
            too_long += 1
    if stats.left_out:
        log.info("%s: %s", path, describe_left_out(stats.left_out))
    if not found:
        raise UsageError(f"every prompt in {path} has over {max_len} tokens")
    if too_long:
        log.warning("Skipped %d prompts of over %d tokens", too_long, max_len)
    unused = [prompt for prompt in found if prompt not in used]
    known = dict.fromkeys(p for p in unused if not record.held_out.isdisjoint(found[p]))
    untrained = (p for p in unused if p not in known and record.for_training.isdisjoint(found[p]))
    count = min(len(found) // sources.HELD_OUT_EVERY, MAX_HELD_OUT)
    held_out = [*known, *untrained][:count]
    for_training = [list(p) for p in unused if p not in known and p not in held_out]
    return Prompts(for_training, list(map(list, held_out)))


def _random_sample(documents: Iterable[Document], size: int, deadline: float) -> list[Document]:
    """Every run draws the same sample. Once it is full, reading stops at the deadline."""

    def in_time() -> Iterator[Document]:
        for count, document in enumerate(documents):
            if count >= size and time.monotonic() > deadline:
                log.warning("There was time to read %d prompts; more --minutes reads more", count)
                return
            yield document

    generator = random.Random(0)
    return heapq.nsmallest(size, in_time(), key=lambda _: generator.random())


def held_out_prompts(
    given: Prompts, stored: StoredModel, model: Model, config: TrainConfig, used: PromptSet
) -> Iterator[list[int]]:
    """Yields the user's held-out prompts, and then synthetic ones, generated on demand. They are
    distinct, and none is used for training by this run or an earlier one."""
    yield from given.held_out
    taken = {*used, *map(tuple, given.held_out + given.for_training)}
    for first in range(0, len(HELD_OUT_NUMBERS), GENERATED_AT_ONCE):
        numbers = list(HELD_OUT_NUMBERS[first : first + GENERATED_AT_ONCE])
        starts = [synthetic_prompt(stored, config, number) for number in numbers]
        options = SAMPLING | {"seed": numbers, "max_new_tokens": min(s.longest for s in starts)}
        middles = decode(model, [start.before for start in starts], **options)
        for start, middle in zip(starts, middles, strict=True):
            prompt = start.completed(middle.token_ids, stored.config.end_tokens)
            if tuple(prompt) not in taken:
                taken.add(tuple(prompt))
                yield prompt


def max_held_out(given: Prompts) -> int:
    return max(len(given.held_out), ENOUGH_GIVEN) if given.held_out else MAX_HELD_OUT
