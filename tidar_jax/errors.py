"""`UsageError`, for requests that cannot be carried out, and helpers that word its messages."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, get_args

import pydantic

Schema = TypeVar("Schema", bound=pydantic.BaseModel)
MAX_PROBLEMS_SHOWN = 10


class UsageError(ValueError):
    """A bad argument, file or config. The command line prints it as one line and exits 2."""


class Section(pydantic.BaseModel):
    """A group of user settings that rejects unknown keys.

    The fields' descriptions become their help text, on the command line and in docs/reference.md.
    """

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
    )


def first_line(error: BaseException) -> str:
    """The first line of an error's message, shortened enough to quote."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def suggestion(name: str, known: Iterable[str]) -> str:
    """A "did you mean" hint to append to an error if `name` is close to a known name."""
    near = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.75)
    return f" (did you mean {near[0]}?)" if near else ""


def validated(schema: type[Schema], values: Any, context: str = "") -> Schema:
    """Builds `schema`, or raises a one-line error that names the first bad keys."""
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        problems = []
        for problem in error.errors()[:MAX_PROBLEMS_SHOWN]:
            path = [str(part) for part in problem["loc"]]
            reason = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                reason = "unknown key" + suggestion(path[-1], _keys_at(schema, path[:-1]))
            problems.append(f"{'.'.join(path)}: {reason}" if path else reason)
        raise UsageError(context + "; ".join(problems)) from None


def _keys_at(kind: Any, path: Sequence[str]) -> list[str]:
    """The keys of the section at `path`, which may lead through lists and dictionaries."""
    fields = getattr(kind, "model_fields", None)
    if fields is None:
        return [key for inner in get_args(kind) for key in _keys_at(inner, path)]
    for at, name in enumerate(path):
        if name in fields:
            return _keys_at(fields[name].annotation, path[at + 1 :])
    return list(fields)
