"""The one exception that means "the caller asked for something that cannot be done"."""

from typing import Any, TypeVar

import pydantic

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class UsageError(ValueError):
    """A bad argument, file or config. The command line prints it as one line and exits 2."""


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
