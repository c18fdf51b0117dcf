"""Why a request gets no reply, in terms that each API turns into its own error."""

import re
from typing import NamedTuple

from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.prepare import PromptTooLongError
from tidar_jax.errors import UsageError

FAILED = "the server failed; its log has the cause"
FIELD = re.compile(r"(\w+(?:\[\d+\]|\.\w+)*)(?::| cannot be enforced:) ")
"""An error about one field begins with its path, as in `messages[0].role: …`."""


class NotFoundError(UsageError):
    """The request names a model or a stored response that its caller does not have."""


class Overflow(NamedTuple):
    """A prompt that leaves no room for a reply."""

    context: int
    prompt: int | None
    """Its tokens. None if it was too long to be worth tokenizing."""


class Refusal(NamedTuple):
    status: int
    message: str
    param: str | None = None
    """The path of the field at fault."""
    overflow: Overflow | None = None


def refusal_for(error: Exception, model: Model) -> Refusal:
    """Only a `UsageError` is the client's to read."""
    if not isinstance(error, UsageError):
        return Refusal(500, FAILED)
    message = str(error)
    if isinstance(error, PromptTooLongError):
        overflow = Overflow(model.params.config.context_len, error.tokens)
        return Refusal(400, message, overflow=overflow)
    field = FIELD.match(message)
    status = 404 if isinstance(error, NotFoundError) else 400
    return Refusal(status, message, field[1] if field else None)
