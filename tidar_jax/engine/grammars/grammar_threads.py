"""Runs the work on each reply's grammar in other threads, so that a slow one delays only itself.

llguidance lets go of Python's lock while it computes a mask. A step waits briefly for masks that
have been quick so far. A job whose mask is not ready sits the step out, and one whose drafts are
not ready goes without them.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tidar_jax.engine.grammars.grammar_drafts import Drafted, GrammarDrafts
from tidar_jax.engine.scheduling.job import Job

Result = TypeVar("Result")
PATIENCE, IDLE_PATIENCE = 0.02, 0.05
"""In seconds: the longest that a step waits, and that an engine with no other work does."""
STEPS_WITHOUT_DRAFTS = 16
"""For a job whose drafts came too late."""


def _use_only_idle_time() -> None:
    """For the calling thread, where the system allows it. A low priority is not enough: the
    kernels' threads yield while they spin, and would lose their cores to it."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


_USUAL = ThreadPoolExecutor(16, "tidar-mask")
_WHEN_IDLE = ThreadPoolExecutor(2, "tidar-slow-mask", _use_only_idle_time)


class GrammarThreads:
    def __init__(self) -> None:
        self._masks: dict[Job, Future] = {}
        self._steps_without_drafts: dict[Job, int] = {}
        self.others_wait = False
        """Whether the engine has more than one job. One that is alone may take its time."""

    def start_mask(self, job: Job, jobs: Iterable[Job]) -> None:
        """The one for its next token. A slow one gives way to the `jobs` that are not slow."""
        gives_way = job.slow_grammar and not all(other.slow_grammar for other in jobs)
        job.awaits_mask = True
        self._masks[job] = (_WHEN_IDLE if gives_way else _USUAL).submit(job.constraint.mask)

    def collect_masks(self, idle: bool) -> dict[Job, Exception]:
        """Lets the jobs whose masks are ready take turns again. Returns those that have failed.
        `idle` says that the last step found nothing to do."""
        if not self._masks:
            return {}
        if quick := [mask for job, mask in self._masks.items() if not job.slow_grammar]:
            futures.wait(quick, PATIENCE)
        elif idle:
            futures.wait(self._masks.values(), IDLE_PATIENCE, futures.FIRST_COMPLETED)
        failed: dict[Job, Any] = {}
        for job, mask in list(self._masks.items()):
            job.awaits_mask = not mask.done()
            job.slow_grammar = job.awaits_mask or job.constraint.slow
            if not job.awaits_mask:
                del self._masks[job]
                if error := mask.exception() or job.constraint.error:
                    failed[job] = error
        return failed

    def drafts(self, job: Job, drafted: Drafted | None) -> GrammarDrafts:
        """Those that the grammar allows, of the drafter's and of its own."""
        size = job.policy.plan.draft_len - 1
        if paused := self._steps_without_drafts.get(job):
            self._steps_without_drafts[job] -= 1
        if size and not (paused or job.slow_grammar):
            # On copies, since the work may go on after the job has.
            drafts, text = GrammarDrafts(job.constraint.copy(), size), list(job.texts[0].tokens)
            if grown := self._in_time(job, lambda: drafts.grow(text, drafted)):
                return grown
        return GrammarDrafts(job.constraint, size)

    def add_masks(self, job: Job, drafts: GrammarDrafts, count: int) -> None:
        """Those of the first `count` drafts."""
        if count:
            drafts.masks += self._in_time(job, lambda: drafts.draft_masks(count)) or []

    def forget(self, job: Job) -> None:
        self._steps_without_drafts.pop(job, None)
        if mask := self._masks.pop(job, None):
            mask.cancel()

    def _in_time(self, job: Job, work: Callable[[], Result]) -> Result | None:
        if not self.others_wait:
            return work()
        try:
            return _USUAL.submit(work).result(PATIENCE)
        except TimeoutError:
            self._steps_without_drafts[job] = STEPS_WITHOUT_DRAFTS
            return None
