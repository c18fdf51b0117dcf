"""`decode` and `stream`: the engine from Python."""

from collections.abc import Iterator
from typing import Any

from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.reply import Chunk, Completion
from tidar_jax.engine.requests import Request, make_requests, one_request
from tidar_jax.engine.shared import shared_engine
from tidar_jax.errors import validated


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
    request = one_request(model, prompt, validated(DecodeOptions, options))
    return (chunk for _, chunk in shared_engine(model).run([request], watched=True))


def as_finished(model: Model, requests: list[Request]) -> Iterator[tuple[int, Completion]]:
    """Yields each request's index and completion as soon as it ends."""
    chunks = shared_engine(model).run(requests)
    return ((index, chunk.completion) for index, chunk in chunks if chunk.completion)
