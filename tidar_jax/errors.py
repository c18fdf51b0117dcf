"""The exception that means "the caller asked for what cannot be done", and how to word it."""

from typing import Any, TypeVar

import pydantic

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class UsageError(ValueError):
    """A bad argument, file or config. The command line prints it as one line and exits 2."""


class Section(pydantic.BaseModel):
    """A group of a user's settings, in which an unknown key is a mistake.

    Its fields' descriptions are their help on the command line and in docs/reference.md.
    """

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
    )


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def validated(schema: type[Schema], values: Any, context: str = "") -> Schema:
    """Builds `schema`, or raises a one-line error that names each bad key."""
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            unknown = problem["type"] == "extra_forbidden"
            reason = "unknown key" if unknown else problem["msg"].removeprefix("Value error, ")
            problems.append(f"{key}: {reason}" if key else reason)
        raise UsageError(context + "; ".join(problems)) from None
