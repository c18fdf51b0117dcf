"""`decode` and `stream`: the simplest ways to use the engine."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import make_requests, one_request
from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.request import Request
from tidar_jax.engine.shared import shared_engine
from tidar_jax.errors import validated


def decode(model: Model, prompts: Any, **options: Any) -> list[Completion]:
    """Returns one completion per prompt, in order. A seed gives the same text under AR and TiDAR.

    Args:
        model: From `load`.
        prompts: A list of prompts, or one string. A prompt is a string of raw text, a list of token
            ids, or a list of chat messages.
        **options: The fields of `DecodeOptions`.

    If a request fails, the others still finish. Then its error is raised, with every prompt's
    completion as its `completions`.
    """
    requests = make_requests(model, prompts, validated(DecodeOptions, options))
    chunks = shared_engine(model).run(requests)
    finished = {index: chunk.completion for index, chunk in chunks if chunk.completion}
    completions = [finished[index] for index in range(len(finished))]
    for index, completion in enumerate(completions):
        if error := completion.error:
            error.add_note(f"This is the error of prompts[{index}].")
            error.completions = completions  # type: ignore[attr-defined]
            raise error
    return completions


def stream(model: Model, prompt: Any, **options: Any) -> Iterator[Chunk]:
    """Decodes one prompt, and yields what each step adds. The last chunk has the completion.

    No chunk's text holds half a character, or any part of the stop string that ends the reply.
    """
    request = one_request(model, prompt, validated(DecodeOptions, options))
    return (chunk for _, chunk in chunks_of(model, [request], interactive=True))


def as_finished(model: Model, requests: list[Request]) -> Iterator[tuple[int, Completion]]:
    """Yields each request's index and completion as soon as it ends."""
    chunks = chunks_of(model, requests)
    return ((index, chunk.completion) for index, chunk in chunks if chunk.completion)


def chunks_of(
    model: Model, requests: list[Request], interactive: bool = False
) -> Iterator[tuple[int, Chunk]]:
    """Yields each chunk with its request's index. The first failure raises and aborts the rest."""
    with contextlib.closing(shared_engine(model).run(requests, interactive)) as chunks:
        for index, chunk in chunks:
            if chunk.completion and chunk.completion.error:
                raise chunk.completion.error
            yield index, chunk
