"""The routes that decode. A row of OpenAI's batch format names one of them too."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from tidar_jax.serving.apis.answer import Answer
from tidar_jax.serving.apis.anthropic.errors import anthropic_error
from tidar_jax.serving.apis.anthropic.replies import MessagesAnswer, token_count
from tidar_jax.serving.apis.anthropic.requests import CountBody, MessagesBody
from tidar_jax.serving.apis.call import CallBody
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.openai import response_replies
from tidar_jax.serving.apis.openai.chat_requests import ChatBody
from tidar_jax.serving.apis.openai.completion_replies import CompletionAnswer
from tidar_jax.serving.apis.openai.completion_requests import CompletionBody
from tidar_jax.serving.apis.openai.errors import openai_error
from tidar_jax.serving.apis.openai.response_requests import ResponseBody
from tidar_jax.serving.apis.refusals import Refusal


class TokenCounter(NamedTuple):
    """A route that only counts the tokens of a chat's prompt."""

    body: type[CallBody]
    reply: Callable[[int], Json]


class Endpoint(NamedTuple):
    body: type[CallBody]
    answer: type[Answer]
    error: Callable[[Refusal], Json]
    """Words every refusal on the endpoint's path, and on any path below it."""
    counters: Mapping[str, TokenCounter] = MappingProxyType({})
    """By their paths below the endpoint's."""


ENDPOINTS = {
    "/v1/completions": Endpoint(CompletionBody, CompletionAnswer, openai_error),
    "/v1/chat/completions": Endpoint(ChatBody, CompletionAnswer, openai_error),
    "/v1/responses": Endpoint(
        ResponseBody,
        response_replies.ResponseAnswer,
        openai_error,
        {"input_tokens": TokenCounter(ResponseBody, response_replies.input_tokens)},
    ),
    "/v1/messages": Endpoint(
        MessagesBody,
        MessagesAnswer,
        anthropic_error,
        {"count_tokens": TokenCounter(CountBody, token_count)},
    ),
}


def error_for(path: str, refusal: Refusal) -> Json:
    """The refusal in the shape of the API that owns this path, or else in OpenAI's."""
    owners = (each for root, each in ENDPOINTS.items() if f"{path}/".startswith(f"{root}/"))
    return next((owner.error for owner in owners), openai_error)(refusal)
