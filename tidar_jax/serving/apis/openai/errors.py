"""Refusals in the shape of OpenAI's errors."""

from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.refusals import Overflow, Refusal

TYPES = {429: "rate_limit_error", 500: "server_error"}
CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}


def openai_error(refusal: Refusal) -> Json:
    message, code = refusal.message, CODES.get(refusal.status)
    if refusal.overflow:
        message, code = _too_long(refusal.overflow), "context_length_exceeded"
    kind = TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": refusal.param, "code": code}}


def _too_long(overflow: Overflow) -> str:
    """Clients match on OpenAI's own words, and some read the two numbers from them."""
    length = f"{overflow.prompt} tokens" if overflow.prompt else "many more"
    return (
        f"This model's maximum context length is {overflow.context} tokens. However, your "
        f"messages resulted in {length}. Please reduce the length of the messages."
    )
