"""The routes that decode. A row of OpenAI's batch format names one of them too."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from tidar_jax.serving import openai_requests, responses_requests
from tidar_jax.serving.openai_replies import Answer
from tidar_jax.serving.openai_requests import Call, Defaults, Json
from tidar_jax.serving.responses_replies import ResponsesAnswer


class Endpoint(NamedTuple):
    parse: Callable[[Json, Defaults], Call]
    answer: type[Answer]


ENDPOINTS = {
    "/v1/completions": Endpoint(functools.partial(openai_requests.parse, chat=False), Answer),
    "/v1/chat/completions": Endpoint(functools.partial(openai_requests.parse, chat=True), Answer),
    "/v1/responses": Endpoint(responses_requests.parse, ResponsesAnswer),
}
