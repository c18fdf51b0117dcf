"""Runs the work on each reply's grammar in other threads, so that a slow one delays only itself.

llguidance releases the GIL while it computes a token mask. A step waits briefly for masks that have
been quick so far. A request whose mask is not ready skips the step, and one whose drafts are not
ready decodes without them.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tidar_jax.engine.grammars.grammar_drafts import Drafted, GrammarDrafts
from tidar_jax.engine.request import Request

Result = TypeVar("Result")
WAIT_SECONDS, IDLE_WAIT_SECONDS = 0.02, 0.05
"""The seconds that a step waits for a grammar: usually, and when it has no other work."""
STEPS_WITHOUT_DRAFTS = 16
"""A request whose drafts came too late gets none for this many steps."""


def _use_only_idle_time() -> None:
    """Lets this thread run only on an idle core, where the system allows that. A low priority is
    not enough: the kernels' threads yield while they spin, and would lose their cores to it."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


_THREADS = ThreadPoolExecutor(16, "tidar-mask")
_LOW_PRIORITY_THREADS = ThreadPoolExecutor(2, "tidar-slow-mask", _use_only_idle_time)


class GrammarThreads:
    def __init__(self) -> None:
        self._masks: dict[Request, Future] = {}
        self._steps_without_drafts: dict[Request, int] = {}
        self.others_wait = False
        """Whether the engine has more than one request. One that is alone has no time limit."""

    def start_mask(self, request: Request, requests: Iterable[Request]) -> None:
        """Starts on the mask for its next token. A slow one yields to `requests` that are quick."""
        assert request.constraint
        low_priority = request.slow_grammar and not all(other.slow_grammar for other in requests)
        request.awaits_mask = True
        self._masks[request] = (_LOW_PRIORITY_THREADS if low_priority else _THREADS).submit(
            request.constraint.mask
        )

    def collect_masks(self, idle: bool) -> dict[Request, Exception]:
        """Lets the requests whose masks are ready decode again. Returns those that have failed.
        `idle` means that the last step found nothing to do."""
        if not self._masks:
            return {}
        if quick := [mask for request, mask in self._masks.items() if not request.slow_grammar]:
            futures.wait(quick, WAIT_SECONDS)
        elif idle:
            futures.wait(self._masks.values(), IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        failed: dict[Request, Any] = {}
        for request, mask in list(self._masks.items()):
            assert request.constraint
            request.awaits_mask = not mask.done()
            request.slow_grammar = request.awaits_mask or request.constraint.slow
            if not request.awaits_mask:
                del self._masks[request]
                if error := mask.exception() or request.constraint.error:
                    failed[request] = error
        return failed

    def drafts(self, request: Request, drafted: Drafted | None) -> GrammarDrafts:
        """The drafter's drafts that the grammar allows, and those that the grammar suggests."""
        assert request.constraint
        size = request.policy.plan.draft_len - 1
        if paused := self._steps_without_drafts.get(request):
            self._steps_without_drafts[request] -= 1
        if size and not (paused or request.slow_grammar):
            # It works on copies, since it may still be running after the request has moved on.
            drafts, text = (
                GrammarDrafts(request.constraint.copy(), size),
                list(request.rows[0].tokens),
            )
            if grown := self._in_time(request, lambda: drafts.grow(text, drafted)):
                return grown
        return GrammarDrafts(request.constraint, size)

    def add_masks(self, request: Request, drafts: GrammarDrafts, count: int) -> None:
        """Adds the token masks of the first `count` drafts."""
        if count:
            drafts.masks += self._in_time(request, lambda: drafts.draft_masks(count)) or []

    def forget(self, request: Request) -> None:
        self._steps_without_drafts.pop(request, None)
        if mask := self._masks.pop(request, None):
            mask.cancel()

    def _in_time(self, request: Request, work: Callable[[], Result]) -> Result | None:
        if not self.others_wait:
            return work()
        try:
            return _THREADS.submit(work).result(WAIT_SECONDS)
        except TimeoutError:
            self._steps_without_drafts[request] = STEPS_WITHOUT_DRAFTS
            return None
