"""Holds back a request whose plan is new, while another thread compiles that plan's programs.

Compiling takes seconds. On the engine's thread it would stop every other reply for that long.
"""

from concurrent import futures
from concurrent.futures import Future
from typing import Any

from tidar_jax.decoding.settings import Plan
from tidar_jax.engine.request import Request
from tidar_jax.engine.running.runner import Runner

IDLE_WAIT_SECONDS = 0.01
"""How long a step that has nothing else to do waits for a compilation."""


class NewPlans:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._known: set[Plan] = set()
        self._compiling: dict[Plan, Future] = {}
        self._waiting: dict[Plan, dict[Request, None]] = {}

    def check(self, request: Request, in_background: bool) -> None:
        """Sets `request.awaits_programs` if it must wait. Without `in_background`, no request would
        be delayed, so the programs are left to compile when a step first needs each."""
        if (plan := request.policy.plan) in self._known:
            return
        starts = in_background and plan not in self._compiling
        if starts and (compilation := self._runner.compile_in_background(plan)):
            self._compiling[plan], self._waiting[plan] = compilation, {}
        if plan in self._compiling:
            request.awaits_programs, self._waiting[plan][request] = True, None
        else:
            self._known.add(plan)

    def collect(self, is_idle: bool) -> dict[Request, Exception]:
        """Releases the requests whose compilation is done. Returns those for which it failed."""
        if is_idle and self._compiling:
            futures.wait(self._compiling.values(), IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)
        failed: dict[Request, Any] = {}
        for plan in [plan for plan, compilation in self._compiling.items() if compilation.done()]:
            error, requests = self._compiling.pop(plan).exception(), self._waiting.pop(plan)
            for request in requests:
                request.awaits_programs = False
            if error:
                failed |= dict.fromkeys(requests, error)
            else:
                self._known.add(plan)
        return failed

    def forget(self, request: Request) -> None:
        """A compilation that has not begun is dropped along with its last request."""
        if waiting := self._waiting.get(plan := request.policy.plan):
            waiting.pop(request, None)
            if not waiting and self._compiling[plan].cancel():
                del self._compiling[plan], self._waiting[plan]
