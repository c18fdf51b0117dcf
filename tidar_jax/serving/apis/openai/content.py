"""The content of a message. Chat Completions and Responses differ only in their parts' types."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator

from tidar_jax.serving.apis.fields import Json, Part, field_error

TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "refusal")


class TextPart(Part):
    HARMLESS = ("annotations", "logprobs", "cache_control", "prompt_cache_breakpoint", "parsed")

    type: str
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> "TextPart":
        if self.type not in TEXT_TYPES:
            raise field_error("type", f"only text is supported, not {self.type[:64]!r}")
        if self.text is self.refusal is None:
            raise field_error("text", "is required")
        return self


def _as_parts(content: Any) -> Any:
    if isinstance(content, list):
        return [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
    return content


Content = Annotated[str | list[TextPart], BeforeValidator(_as_parts)]
Role = Literal["system", "developer", "user", "assistant"]


def texts_of(content: str | list[TextPart]) -> list[str]:
    return [content] if isinstance(content, str) else [p.text or p.refusal or "" for p in content]


def flattened(given: Any, default_type: str | None = None) -> Any:
    """Chat Completions nests an object's fields under its type's name, and Responses does not.
    This takes either, and gives the second form."""
    if not isinstance(given, dict) or not isinstance(
        kind := given.get("type") or default_type, str
    ):
        return given
    nested: Json = given[kind] if isinstance(given.get(kind), dict) else {}
    outer = {key: value for key, value in given.items() if key != kind}
    return (
        nested | {key: value for key, value in outer.items() if key not in nested} | {"type": kind}
    )
