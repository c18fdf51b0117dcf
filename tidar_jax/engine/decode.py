"""`decode` and `stream`: the engine from Python."""

from collections.abc import Iterator
from typing import Any

from tidar_jax import files
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.planning import prepare_plans
from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.requests import Request, make_requests
from tidar_jax.engine.scheduler import Scheduler
from tidar_jax.errors import validated

TOKENS_WORTH_MEASURING = 200


def decode(model: Model, prompts: Any, **options: Any) -> list[Completion]:
    """Returns one completion a prompt, in order. A seed gives the same text in AR and TiDAR mode.

    Args:
        model: From `load`.
        prompts: A list of prompts, or one string. A prompt is a string of raw text, a list of token
            ids, or a list of chat messages.
        **options: The fields of `DecodeOptions`.
    """
    requests = make_requests(model, prompts, validated(DecodeOptions, options))
    finished = dict(as_finished(model, requests))
    return [finished[index] for index in range(len(finished))]


def stream(model: Model, prompt: Any, **options: Any) -> Iterator[Chunk]:
    """Decodes one prompt, and yields what each step adds. The last chunk has the completion.

    No chunk's text holds half a character, or any part of the stop string that ends the reply.
    """
    [request] = make_requests(model, [prompt], validated(DecodeOptions, options))
    scheduler = Scheduler(model, live=True)
    scheduler.submit(0, request)

    def chunks() -> Iterator[Chunk]:
        tokens = 0
        while scheduler.busy:
            for _, chunk in scheduler.advance():
                tokens += len(chunk.token_ids)
                yield chunk
        # The reader has the whole reply, so this is a time to measure for later processes.
        if tokens >= TOKENS_WORTH_MEASURING and files.can_write(files.cache_folder()):
            prepare_plans(model, request.options)

    return chunks()  # so that a bad argument raises here, and not at the first chunk


def as_finished(model: Model, requests: list[Request]) -> Iterator[tuple[int, Completion]]:
    """Yields each request's index and completion as soon as it ends."""
    scheduler = Scheduler(model)
    # Short prompts go first, so that the cache grows late.
    for index, request in sorted(enumerate(requests), key=lambda item: len(item[1].prompt)):
        scheduler.submit(index, request)
    while scheduler.busy:
        yield from ((key, c.completion) for key, c in scheduler.advance() if c.completion)
