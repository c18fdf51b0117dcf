"""Refusals in Anthropic's shape."""

from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.apis.refusals import Refusal

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
FIELDS = {"json_schema": "output_config.format.schema", "reasoning_effort": "thinking"}
"""This API's names for the decode options that a model may refuse."""


def anthropic_error(refusal: Refusal) -> Json:
    error: Json = {
        "type": TYPES.get(refusal.status, "invalid_request_error"),
        "message": _message(refusal),
    }
    if refusal.param == "thread":  # on this code, Anthropic's SDK sends the whole chat instead
        error["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": error}


def _message(refusal: Refusal) -> str:
    """Clients recognise an overlong prompt by its wording, and read the two numbers from it."""
    if overflow := refusal.overflow:
        longest = overflow.context - 1  # a reply needs a token
        if overflow.prompt and overflow.prompt > longest:
            return f"prompt is too long: {overflow.prompt} tokens > {longest} maximum"
        return f"prompt is too long: {refusal.message}"
    if refusal.param in FIELDS:
        return refusal.message.replace(refusal.param, FIELDS[refusal.param], 1)
    return refusal.message
