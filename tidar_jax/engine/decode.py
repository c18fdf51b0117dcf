"""`decode`: any number of prompts through one batch of bounded size."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from tidar_jax.engine import plan
from tidar_jax.engine.batch import Batch
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.requests import Completion, make_requests
from tidar_jax.errors import validated


def decode(model: Model, prompts: Any, **options: Any) -> list[Completion]:
    """Returns one completion a prompt, in order. A seed gives the same text in every mode.

    Args:
        model: From `load`.
        prompts: A list of prompts, or one string. A prompt is a string of raw text, a list of token
            ids, or a list of chat messages.
        **options: The fields of `DecodeOptions`.
    """
    finished = dict(as_finished(model, prompts, validated(DecodeOptions, options)))
    return [finished[index] for index in range(len(finished))]


def as_finished(
    model: Model, prompts: Any, options: DecodeOptions
) -> Iterator[tuple[int, Completion]]:
    """Yields each prompt's index and completion as soon as it ends."""
    requests = make_requests(model, prompts, options)
    if not requests:
        return
    # Short prompts go first, so that the cache grows late.
    waiting = deque(sorted(enumerate(requests), key=lambda item: len(item[1].prompt)))
    longest_text = len(waiting[-1][1].prompt) + options.max_new_tokens
    rows = plan.rows_for(model.params, len(requests), longest_text, options.draft_len or 1)
    batch = Batch(model, rows, plan.draft_len_for(model, options, rows))
    while waiting or batch.running:
        while waiting and len(batch.running) < rows:
            batch.add(*waiting.popleft())
        yield from batch.advance(refilling=bool(waiting))
