"""The typed models of request bodies, and the one rule for the keys that they do not list.

A field that cannot change the reply is accepted. One that asks for something that we do not do gets
an error that names it. A key that no table lists is refused if it looks like an option, since the
reply would be wrong without it, and is otherwise ignored, since clients keep adding metadata.
"""

import dataclasses
import difflib
import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import pydantic
from pydantic_core import PydanticCustomError

from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError

Json = dict[str, Any]
Parsed = TypeVar("Parsed", bound="Part")
MAX_UNKNOWN_KEYS, MAX_KEY_LEN = 256, 64
MAX_ENTRIES, TOKEN_LISTS = 1 << 15, ("prompt", "negative_prompt", "tokens")
TYPO_SIMILARITY = 0.8
METADATA = re.compile(
    r"^(_|x[_-])|(^|[_-])(id|meta|metadata|tags|labels|trace|tracing|telemetry|session|client"
    r"|user|headers|timestamp|version)($|[_-])",
    re.IGNORECASE,
)
"""The names of keys that describe a request's sender, whatever their values are."""
OPTION_WORDS = re.compile(
    r"token|(prompt|system|stop|grammar|schema|format|template|prefix|suffix|think|reasoning|tool)"
    r"(?!.*_id$)",
    re.IGNORECASE,
)
"""A key with such a word in its name is taken for an option, whatever its value is."""


@dataclasses.dataclass
class _Reading:
    """What one body has held so far. Its limits bound the time that validation takes."""

    unknown: set[str]
    entries: int = 0

    def count_entries(self, key: str, value: Any) -> None:
        if isinstance(value, list) and key not in TOKEN_LISTS:
            self.entries += len(value)
            if self.entries > MAX_ENTRIES:
                raise field_error(key, f"the request's lists hold over {MAX_ENTRIES} entries")

    def note_unknown(self, key: str) -> str:
        """Returns the key as an error may quote it."""
        self.unknown.add(name := key[:MAX_KEY_LEN].encode(errors="replace").decode())
        if len(self.unknown) > MAX_UNKNOWN_KEYS:
            raise field_error(name, f"is one of over {MAX_UNKNOWN_KEYS} unknown keys")
        return name


class Part(pydantic.BaseModel):
    """An object within a request, such as a message or a tool. A null is the same as no key.

    Clients send these back with keys of their own, so an unknown key is refused only as a typo.
    """

    model_config = pydantic.ConfigDict(
        frozen=True, extra="allow", allow_inf_nan=False, defer_build=True
    )

    HARMLESS: ClassVar[Collection[str]] = ()
    """The keys that cannot change the reply."""
    UNSUPPORTED: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """The keys of features that we lack, each with any values that turn it off."""
    PASSED_ON: ClassVar[Collection[str]] = ()
    """The keys that are kept in `model_extra`, for another model to validate."""
    _given: Json = pydantic.PrivateAttr(default={})

    @classmethod
    @functools.cache
    def used_keys(cls) -> frozenset[str]:
        names = (field.alias or name for name, field in cls.model_fields.items())
        return frozenset([*names, *cls.PASSED_ON])

    @classmethod
    def is_harmless(cls, key: str) -> bool:
        return key in cls.HARMLESS

    @classmethod
    def looks_like_option(cls, key: str, value: Any) -> bool:
        return False

    @property
    def given(self) -> Json:
        """The used keys as the client sent them, in its order."""
        return self._given

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _keep_used_keys(cls, given: Any, validate: Any, info: Any) -> Any:
        if not isinstance(given, dict):
            return validate(given)
        given, used = {k: value for k, value in given.items() if value is not None}, cls.used_keys()
        reading = info.context or _Reading(set())
        for key, value in given.items():
            if key in used:
                reading.count_entries(key, value)
            elif key in cls.UNSUPPORTED:
                _check_turned_off(key, value, cls.UNSUPPORTED[key])
            elif not cls.is_harmless(key):
                name = reading.note_unknown(key)
                if (meant := _nearest(name, used)) and meant not in given:
                    raise field_error(name, f"unknown key (did you mean {meant}?)")
                if cls.looks_like_option(name, value):
                    raise field_error(name, "unknown key")
        part = validate(kept := {key: value for key, value in given.items() if key in used})
        part._given = kept
        return part


class Body(Part):
    """A whole request, or a group of its settings."""

    @classmethod
    def looks_like_option(cls, key: str, value: Any) -> bool:
        """Samplers take numbers, switches and lists, and some clients nest them in an object."""
        if OPTION_WORDS.search(key) and "metadata" not in key:
            return value not in ("", [], {})
        if METADATA.search(key):
            return False
        if isinstance(value, dict):
            return not value.keys().isdisjoint([*DecodeOptions.model_fields, "max_tokens"])
        return not isinstance(value, str) and value != []


def field_error(key: str, reason: str) -> PydanticCustomError:
    """For a model's validator to raise, so that the error's path ends with this key."""
    return PydanticCustomError("field", "{reason}", {"key": key, "reason": reason})


def parsed(
    schema: type[Parsed], given: Any, unknown: set[str] | None = None, where: str = ""
) -> Parsed:
    """Raises a `UsageError` that begins with the bad field's path. Adds to `unknown` the keys that
    it ignored without knowing them. `where` is the path of `given`, if it is not the whole body."""
    try:
        return schema.model_validate(given, context=_Reading(set() if unknown is None else unknown))
    except pydantic.ValidationError as error:
        # A union reports a problem for each of its members. The deepest is the likeliest meant.
        problems = error.errors(include_url=False, include_input=False)[:100]
        path, reason = max((_explained(each, given) for each in problems), key=lambda p: len(p[0]))
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
        raise UsageError(f"{(where + steps).lstrip('.') or 'the body'}: {reason}") from None


def _explained(problem: Any, given: Any) -> tuple[list[str | int], str]:
    """The problem's path, without the labels that pydantic adds for unions, and its reason."""
    path, details = [], problem.get("ctx", {})
    steps = problem["loc"][:-1] if problem["type"] == "missing" else problem["loc"]
    for step in steps:
        if isinstance(given, list if isinstance(step, int) else dict) and (
            isinstance(step, int) or step in given
        ):
            path.append(step)
            given = given[step]
    named = details.get("discriminator", "")  # a key in quotes, or a function that reads `type`
    key = named.strip("'") if "'" in named else "type"
    match problem["type"]:
        case "missing":
            return [*path, problem["loc"][-1]], "is required"
        case "field":
            return [*path, details["key"]], details["reason"]
        case "union_tag_invalid":
            tag = details["tag"][:MAX_KEY_LEN]
            return [*path, key], f"{tag!r} is not supported, only {details['expected_tags']}"
        case "union_tag_not_found":
            return path, f"must be an object with a {key}"
        case "string_unicode":
            return path, "is not valid Unicode: it has a lone surrogate"
        case "model_type" | "model_attributes_type":
            return path, "must be an object"
    return path, problem["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _check_turned_off(key: str, value: Any, off: Sequence[Any]) -> None:
    if value not in off:
        other = f", other than as {json.dumps(off[0])}" if off else ""
        raise field_error(key, f"not supported{other}")


@functools.lru_cache(maxsize=4096)
def _nearest(key: str, known: frozenset[str]) -> str | None:
    """The known key that this one may be a typo of. `prediction_id` is none of `prediction`."""
    if METADATA.search(key):
        known = frozenset(filter(METADATA.search, known))
    return next(iter(difflib.get_close_matches(key.lower(), known, 1, TYPO_SIMILARITY)), None)
