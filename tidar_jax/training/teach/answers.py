"""Reads `--answers` for a teaching run: the examples to train on, and the prompts to hold out."""

import itertools
import logging
import random
import time
from collections import Counter, defaultdict
from typing import NamedTuple

from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.data import sources
from tidar_jax.data.readers import warn_of_skipped_files
from tidar_jax.errors import UsageError
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.distillation.generation import Example
from tidar_jax.training.distillation.given_examples import given_replies, report
from tidar_jax.training.teach.held_out_record import HeldOutRecord, digest_of, history_of
from tidar_jax.training.teach.prompts import ENOUGH_GIVEN, MAX_HELD_OUT, PromptSet

log = logging.getLogger(__name__)
MIN_ROWS = 1000
"""This many rows are read even after the deadline."""
KEPT_START = 8
"""A shortened prompt keeps this many of its first tokens, since attention relies on them."""
SMALL_FILE_DIVISOR = 3
"""To reach `ENOUGH_GIVEN`, up to a third of the conversations is held out."""
Conversations = dict[str, list[Example]]


class Answers(NamedTuple):
    for_training: list[Example]
    held_out: list[list[int]]


class _Row(NamedTuple):
    example: Example
    history: list[str]


def read_answers(
    path: str,
    model: StoredModel,
    config: TrainConfig,
    used: PromptSet,
    record: HeldOutRecord,
    deadline: float,
) -> Answers:
    """Also adds the file's conversations to `record`. `used` are the prompts of earlier runs."""
    conversations = _conversations(_read_rows(path, model, config, deadline), record)
    prompts = {key: [e.prompt for e in examples] for key, examples in conversations.items()}
    generator = random.Random(0)
    held = [key for key in conversations if key in record.held_out]
    unseen = [
        key
        for key in conversations
        if key not in record.held_out
        and key not in record.for_training
        and used.isdisjoint(prompts[key])
    ]
    lacking = min(ENOUGH_GIVEN, len(conversations) // SMALL_FILE_DIVISOR) - len(held)
    count = min(max(len(unseen) // sources.HELD_OUT_EVERY, lacking), len(unseen), MAX_HELD_OUT)
    held = generator.sample(unseen, count) + held  # new ones first, in case the task has changed

    record.held_out |= {*held, *(digest_of(prompt) for key in held for prompt in prompts[key])}
    record.for_training |= conversations.keys() - record.held_out
    for_training = [
        example
        for key in conversations
        for example in conversations[key]
        if key not in record.held_out and not record.is_held_out(example.prompt)
    ]
    generator.shuffle(for_training)  # there may be time for only some, and a file may be sorted
    # One prompt of each conversation comes first, since those of one conversation are alike.
    by_turn = itertools.zip_longest(*(generator.sample(prompts[k], len(prompts[k])) for k in held))
    distinct = dict.fromkeys(itertools.chain.from_iterable(by_turn))
    held_out = [list(prompt) for prompt in distinct if prompt and prompt not in used]
    notice = "%s has %d replies to train on; %d of its %d conversations are held out"
    log.info(notice, path, len(for_training), len(held), len(conversations))
    return Answers(for_training, held_out[:MAX_HELD_OUT])


def _read_rows(path: str, model: StoredModel, config: TrainConfig, deadline: float) -> list[_Row]:
    seq_len, rows, notes = config.data.seq_len, list[_Row](), Counter[str]()
    max_len = seq_len - config.answers.max_new_tokens
    start, long_prompts, long_replies = min(KEPT_START, max_len // 2), 0, 0
    warn_of_skipped_files(path)
    source = sources.Source(source=path)
    for prompt, reply, chat in given_replies(model, source, model.config.context_len, notes):
        if len(rows) >= MIN_ROWS and time.monotonic() > deadline:
            log.warning("There was time to read %d replies; more --minutes reads more", len(rows))
            break
        history = history_of(prompt, chat)
        if len(prompt) > max_len:
            prompt, long_prompts = prompt[:start] + prompt[start - max_len :], long_prompts + 1
        long_replies += len(prompt) + len(reply) > seq_len
        if (example := Example.of(prompt, reply[: seq_len - len(prompt)])).is_empty:
            notes["Skipped %d rows of %s whose reply is one token"] += 1
        else:
            rows.append(_Row(example, history))
    report(notes, path)
    if long_prompts:
        notice = "Shortened %d long prompts to their first %d and last %d tokens"
        log.warning(notice, long_prompts, start, max_len - start)
    if long_replies:
        log.info("Cut the end off %d replies, to fit %d tokens in all", long_replies, seq_len)
    if not rows:
        raise UsageError(f"{path} has no reply to learn from")
    return rows


def _conversations(rows: list[_Row], record: HeldOutRecord) -> Conversations:
    """Groups each row with the earliest request that it continues. The example turns of a few-shot
    prompt were never a request, so they do not join the rows that share them.

    An earlier run may have seen only a conversation's later turns. It keeps the side of those."""
    requests = {row.history[-1] for row in rows} | record.held_out | record.for_training
    grouped: Conversations = defaultdict(list)
    for example, history in rows:
        grouped[first := next(key for key in history if key in requests)].append(example)
        for side in (record.held_out, record.for_training):
            if not side.isdisjoint(history):
                side.add(first)
    return grouped
