"""Logs one line per request, without the prompt, the reply or any error that might quote them."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tidar_jax.serving.draft_usage import draft_summary

log = logging.getLogger(__name__)
MAX_PATH_LEN = 80
ANSWER = "tidar.answer"
"""The key of the ASGI scope under which a route stores its `Answer`."""


def logged(app: ASGIApp) -> ASGIApp:
    async def with_log(scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.monotonic(), 499  # the conventional status for a disconnected client

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, watch)
        finally:
            if scope["type"] == "http":
                path, seconds = ascii(scope["path"][:MAX_PATH_LEN])[1:-1], time.monotonic() - start
                log.info(
                    "%s %s %d in %.2f s%s",
                    scope["method"],
                    path,
                    status,
                    seconds,
                    _usage_summary(scope),
                )

    return with_log


def _usage_summary(scope: Scope) -> str:
    if not (answer := scope.pop(ANSWER, None)):
        return ""
    prompts, cached, written = answer.usage
    endings = {done.finish_reason for done in answer.completions.values()}
    if answer.failed or len(answer.completions) < len(answer.requests):
        endings.add("error" if answer.failed else "unfinished")
    reasons = " ".join(sorted(endings))
    drafting = f"; {draft_summary(answer.completions.values())}" if answer.completions else ""
    return f": {prompts} prompt tokens ({cached} cached), {written} written, {reasons}{drafting}"
