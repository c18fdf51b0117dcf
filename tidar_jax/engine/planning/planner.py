"""Gives a step's spare tokens to the drafts that pay for them. It never changes a reply's text.

Each draft has some probability of being accepted, and makes the step take longer.

1. `decide` chooses which requests draft, from their usual acceptance, for the most tokens a second.
2. `price_drafts` converts the time of each further draft into tokens, at that rate.
3. `best_draft_count` picks the number of drafts whose expected tokens exceed their price the most.

The last is pure arithmetic. The host applies it for a single step, and the device applies it to the
same prices at each step of a burst.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tidar_jax import device
from tidar_jax.decoding.burst import MAX_BURST_STEPS, best_draft_count
from tidar_jax.decoding.settings import Plan
from tidar_jax.engine.planning import acceptance
from tidar_jax.engine.planning.acceptance import Acceptance
from tidar_jax.engine.planning.costs import Costs, Load
from tidar_jax.engine.request import Caller, Request
from tidar_jax.engine.running.shapes import EngineSizes
from tidar_jax.engine.scheduling.step import Step

MIN_SPEED_UP, MIN_SPEED_UP_ALONE = 1.05, 1.02
"""Requests draft only if the predicted speed-up over AR exceeds this. The prediction is more
reliable for a request that is alone."""
STEPS_PER_DECISION = 8
"""The choice of the requests that draft is made again after this many steps."""
EARLY_PROBES, DECISIONS_PER_PROBE, STEPS_PER_PROBE = (3, 9, 27), 100, 3
"""The cost of a step is learned only by running it. So at these decisions, counted for each batch
size, the planner tries AR. At the next decision it tries more drafts than seem to pay."""
MAX_KINDS = 256
"""The acceptance of finished requests is kept for this many callers and kinds of request."""

Probabilities = Mapping[Request, np.ndarray]


class DraftCall(NamedTuple):
    """One call of a drafting program: the indices of its rows, which are padded to `size`."""

    plan: Plan
    rows: list[int]
    size: int


class Decision(NamedTuple):
    calls: list[DraftCall]
    tokens_per_ms: float = 0
    """The speed that the step is expected to reach."""
    max_steps: int = MAX_BURST_STEPS
    """For how many steps a burst may repeat this decision."""
    tries_ar: bool = False
    tries_more_drafts: bool = False


class Offers(NamedTuple):
    """The further drafts that fit in a step, the most valuable first."""

    requests: list[Request]
    """The request that each draft belongs to."""
    gains: np.ndarray
    """The probability that each draft is accepted."""
    ms: np.ndarray
    """The time of the pass with the first 0, 1, 2 ... of these drafts."""


class Choice(NamedTuple):
    """The requests that draft, and the speed that is expected with their drafts."""

    requests: set[Request]
    tokens_per_ms: float


class Planner:
    def __init__(self, costs: Costs, sizes: EngineSizes) -> None:
        self.costs, self.sizes = costs, sizes
        self.acceptance: dict[Request, Acceptance] = {}
        self._latest_of_kind: dict[tuple[Caller, Plan, bool, bool], Acceptance] = {}
        """The least recently used first."""
        self._decisions: Counter[int] = Counter()
        """How many decisions were made for each batch size."""
        self._choice = Choice(set(), 0)
        self._chosen_for: Any = None
        self._steps_since_choice = 0
        self._sees_drafts = device.current().is_host
        """Whether the number of drafts is chosen after each step's probabilities are known."""

    def admit(self, request: Request) -> None:
        """A new request starts from the acceptance of its caller's last request like it. Another
        caller's would show, in the steps, how much that caller repeats itself."""
        if request not in self.acceptance:
            plan, sampled = request.policy.plan, request.options.temperature > 0
            kind = (request.caller, plan, sampled, bool(request.constraint))
            if not (latest := self._latest_of_kind.pop(kind, None)):
                latest = Acceptance(acceptance.estimated(self.sizes.drafter, plan, sampled))
            self.acceptance[request] = self._latest_of_kind[kind] = latest.for_new_request()
            if len(self._latest_of_kind) > MAX_KINDS:
                del self._latest_of_kind[next(iter(self._latest_of_kind))]

    def forget(self, request: Request) -> None:
        self.acceptance.pop(request, None)

    def decide(self, step: Step, drafts_wait_for_host: bool = False) -> Decision:
        """Adds the requests that should draft to `step.drafting`.

        With `drafts_wait_for_host`, a step with drafts also takes the host's time, which an AR step
        would hide behind the previous pass.
        """
        if not (flexible := [request for request in step.decoding if request.policy.flexible]):
            return Decision(self._draft_calls(step))
        foreseen = {request for request in flexible if self.acceptance[request].is_foreseen}
        tries_ar = tries_more = False
        if not foreseen:  # a probe waits for a step where it wastes less
            self._decisions[len(step.decoding)] += 1
            number = self._decisions[len(step.decoding)]
            tries_ar, tries_more = _is_probe(number), _is_probe(number - 1)

        batch = (set(step.decoding), set(step.drafting), foreseen, step.spare, tries_more)
        if batch != self._chosen_for or self._steps_since_choice >= STEPS_PER_DECISION:
            host_ms = self.costs.host_ms(len(step.decoding)) * drafts_wait_for_host
            self._choice = self._choose_requests(step, flexible, tries_more, host_ms)
            self._chosen_for, self._steps_since_choice = batch, 0
        chosen, tokens_per_ms = self._choice
        if not tries_ar:
            step.drafting |= chosen

        max_steps = MAX_BURST_STEPS
        if tries_ar or tries_more:
            max_steps = STEPS_PER_PROBE
        elif any(request.steps < STEPS_PER_DECISION for request in chosen):
            max_steps = STEPS_PER_DECISION  # a new request's acceptance is still a guess
        return Decision(self._draft_calls(step), tokens_per_ms, max_steps, tries_ar, tries_more)

    def price_drafts(
        self, step: Step, decision: Decision, probabilities: Probabilities
    ) -> tuple[Offers, np.ndarray]:
        """Returns the further drafts that the step could verify, and the price in tokens of the
        first 0, 1, 2 ... of them. A request without `probabilities` gets its usual ones."""
        requests = [
            request
            for request in step.decoding
            if request.policy.flexible and (step.has_drafts(request) or request in probabilities)
        ]
        if not requests:
            return Offers([], np.zeros(0), np.zeros(1)), np.zeros(1)
        offers = self._offers(step, requests, probabilities)
        return offers, decision.tokens_per_ms * offers.ms

    def add_drafts(self, step: Step, decision: Decision, probabilities: Probabilities) -> None:
        """Adds the drafts that are worth their price to `step.decoding`."""
        offers, prices = self.price_drafts(step, decision, probabilities)
        if offers.requests:
            count = best_draft_count(offers.gains, prices, decision.tries_more_drafts)
            for request in offers.requests[:count]:
                step.decoding[request] += 1

    def launched(self, step: Step) -> Load:
        """Notes that the device has the step, and returns the work that it holds."""
        self._steps_since_choice += 1
        for request in step.decoding:
            if request.policy.flexible and request not in step.drafting:
                self.acceptance[request].fade()
        return self.load_of(step)

    def load_of(self, step: Step) -> Load:
        return self._load(step, self._totals(step))

    def _choose_requests(
        self, step: Step, flexible: list[Request], at_least_one: bool, host_ms: float
    ) -> Choice:
        """Tries the requests that must draft plus the n others with the best acceptance, for
        several n, and returns the fastest set."""
        optional = [request for request in flexible if request not in step.drafting]
        optional.sort(key=lambda request: -self.acceptance[request].upcoming[:2].sum())
        counts = {0, len(optional), *(n for n in self.sizes.draft_rows if n < len(optional))}
        expected = step.prompt_tokens + sum(
            1 + self.acceptance[request].upcoming[: count - 1].sum()
            for request, count in step.decoding.items()
        )
        best, best_speed = set[Request](), 0.0
        margin = MIN_SPEED_UP if len(step.decoding) > 1 else MIN_SPEED_UP_ALONE
        for count in sorted(counts):
            trial = Step(
                step.budget, step.decoding, {*step.drafting, *optional[:count]}, step.chunks
            )
            if count and trial.spare <= 0:
                break
            requests = [request for request in flexible if request in trial.drafting]
            offers = self._offers(trial, requests, {})
            calls = self._calls([request for request in step.decoding if request in trial.drafting])
            ms = offers.ms + sum(self.costs.draft_ms(call.plan, call.size) for call in calls)
            ms += host_ms * bool(requests)
            speed = float(np.max((expected + np.append(0, offers.gains.cumsum())) / ms))
            if requests and len(step.decoding) == 1 and self._sees_drafts:
                first = step.decoding[requests[0]] - 1
                history = self.acceptance[requests[0]].history[:, first : first + len(offers.gains)]
                speed = max(speed, _speed_when_choosing(expected, history, ms, speed))
            if speed > best_speed * (1 if best else margin) or (at_least_one and not best):
                best, best_speed = set(requests), speed
        return Choice(best, best_speed)

    def _offers(self, step: Step, requests: list[Request], probabilities: Probabilities) -> Offers:
        further = [
            probabilities.get(request, self.acceptance[request].upcoming)[
                step.decoding[request] - 1 :
            ]
            for request in requests
        ]
        owners = np.repeat(np.arange(len(requests)), [len(drafts) for drafts in further])
        work = np.array([self._token_work(step, request) for request in requests])
        work = work.reshape(-1, 4)[owners]
        # A request's drafts are verified in order, so none may rank above one that precedes it.
        ranks = np.concatenate([[], *map(np.minimum.accumulate, further)])
        order = np.argsort(
            -ranks / (work[:, 0] + self.costs.mask_layer_share * work[:, 1]), kind="stable"
        )
        added = np.vstack([np.zeros(4), work[order]]).cumsum(0)
        fit = max(int(np.searchsorted(added[:, 0] + added[:, 1], step.spare, "right")) - 1, 0)
        *totals, cached = self._totals(step)
        load = self._load(step, (*(added[: fit + 1] + totals).T, cached))
        offered = [requests[owner] for owner in owners[order[:fit]].tolist()]
        gains = np.concatenate([[], *further])[order[:fit]]
        return Offers(offered, gains, self.costs.verify_ms(load))

    def _token_work(self, step: Step, request: Request) -> tuple[Any, ...]:
        """What one more real token in each of the request's rows adds to the pass: real tokens,
        masks, sampled tokens, and pairs of tokens in attention."""
        rows, length = len(request.rows), sum(len(row.tokens) for row in request.rows)
        masks, sampled = step.masks_of(request), request.options.temperature > 0
        return (
            rows,
            rows * masks,
            rows * sampled,
            length * (1 + self.costs.mask_layer_share * masks),
        )

    def _totals(self, step: Step) -> tuple[Any, ...]:
        """The same four sums for all decoding requests, and the cached tokens that they read."""
        totals, cached = [0.0] * 4, 0
        for request, count in step.decoding.items():
            work = self._token_work(step, request)
            totals = [total + count * part for total, part in zip(totals, work, strict=True)]
            cached += sum(len(row.tokens) for row in request.rows)
        return (*totals, cached)

    def _load(self, step: Step, totals: tuple[Any, ...]) -> Load:
        """Adds the prompt chunks, and any padding that the device spends time on."""
        scored, masks, sampled, attended, cached = totals
        tokens = self.sizes.padded(scored + step.prompt_tokens)
        if not self.sizes.skips_padding:
            each = max(map(step.masks_of, step.decoding), default=0)
            scored, masks = tokens, np.maximum(np.minimum(tokens * each, self.sizes.budget), masks)
        cached += sum(chunk.start for chunk in step.chunks)
        attended = attended + sum(chunk.start * chunk.size for chunk in step.chunks)
        return Load(tokens + self.costs.mask_layer_share * masks, scored, sampled, cached, attended)

    def _draft_calls(self, step: Step) -> list[DraftCall]:
        return self._calls([r for r in step.decoding if step.has_drafts(r) and not _is_forced(r)])

    def _calls(self, requests: list[Request]) -> list[DraftCall]:
        rows_by_plan: dict[Plan, list[list[int]]] = {}
        for request in requests:
            if not (plan := request.policy.plan).diffusion:
                rows_by_plan.setdefault(plan, []).append([row.index for row in request.rows])
        return [
            DraftCall(plan, *call)
            for plan, rows in rows_by_plan.items()
            for call in self.sizes.draft_calls(rows)
        ]


def _speed_when_choosing(tokens: float, history: np.ndarray, ms: np.ndarray, speed: float) -> float:
    """The tokens per millisecond over these steps, if each verifies only the drafts that pay.

    Where drafts are costly, as in a mixture of experts, the average draft does not pay, but the
    confident ones do. The best choices depend on the speed, so this improves a first `speed`.
    """
    gains = np.pad(history.cumsum(1), ((0, 0), (1, 0)))
    for _ in range(2):
        counts = (gains - speed * ms).argmax(1)
        speed = (tokens + gains[np.arange(len(gains)), counts].mean()) / ms[counts].mean()
    return float(speed)


def _is_forced(request: Request) -> bool:
    """Whether its grammar forces the next tokens. Those are then its drafts."""
    return bool(request.constraint and request.constraint.forced_tokens())


def _is_probe(number: int) -> bool:
    return number in EARLY_PROBES or (number > 0 and not number % DECISIONS_PER_PROBE)
