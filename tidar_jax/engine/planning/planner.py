"""Gives a step's spare tokens to the drafts where they pay. It never changes a reply's text.

Each draft has a chance of being accepted, and makes the step longer. First the planner chooses the
rows that draft, by their usual chances, for the most tokens a second. That rate is then the price
of time: of the drafts that were made, it verifies as many as earn their milliseconds.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tidar_jax.decoding.settings import Plan
from tidar_jax.engine.planning import acceptance
from tidar_jax.engine.planning.acceptance import Acceptance
from tidar_jax.engine.planning.costs import Costs, Load
from tidar_jax.engine.running.shapes import Sizes
from tidar_jax.engine.scheduling.job import Job, Step, Turn

MARGIN = 1.05
"""Drafting must promise this much over AR."""
STEPS_A_DECISION, STEPS_A_PROBING_BURST = 8, 3
EARLY_PROBES, STEPS_A_PROBE = (3, 9, 27), 100
"""Only a step that runs has its cost learned. So at these steps with a given number of rows, it
tries AR, and in the step after it tries more drafts than seem to pay."""


class DraftCall(NamedTuple):
    plan: Plan
    rows: list[int]
    size: int


class Record(NamedTuple):
    acceptance: Acceptance
    sampled: bool


class Planner:
    def __init__(self, costs: Costs, sizes: Sizes) -> None:
        self.costs, self.sizes = costs, sizes
        self.records: dict[Job, Record] = {}
        self._latest: dict[tuple[Plan, bool, bool], Acceptance] = {}
        self._rate = 0.0
        """Tokens a millisecond."""
        self._decided: tuple[Any, set[Job]] = (None, set())
        self._steps: Counter[int] = Counter()
        self._probing_more = False

    def admit(self, job: Job, sampled: bool) -> None:
        if job not in self.records:
            kind = (job.policy.plan, sampled, bool(job.constraint))
            fresh = Acceptance(acceptance.estimated(self.sizes.drafting, job.policy.plan, sampled))
            self._latest[kind] = self._latest.get(kind, fresh).for_new_row()
            self.records[job] = Record(self._latest[kind], sampled)

    def choose_rows(self, step: Step) -> list[DraftCall]:
        """Sets the turns' `drafting`, and returns the calls that make their drafts."""
        if flexible := [turn for turn in step.turns if turn.job.policy.flexible]:
            self._steps[len(step.turns)] += 1
            number = self._steps[len(step.turns)]
            self._probing_more = _is_probe(number - 1)
            stale = self._probing_more or _is_probe(number - 2) or not number % STEPS_A_DECISION
            crowd = ({(turn.job, turn.drafting) for turn in step.turns}, step.spare)
            if crowd != self._decided[0] or stale:
                self._decided = (crowd, self._best_rows(step, flexible))
            for turn in flexible:
                chosen = turn.job in self._decided[1] and not _is_probe(number)
                turn.drafting = chosen or (turn.job, True) in crowd[0]
                if not turn.drafting:
                    self.records[turn.job].acceptance.fade()
        return self._calls([t for t in step.turns if t.has_drafts and not _is_forced(t.job)])

    def choose_drafts(self, step: Step, probabilities: Mapping[Job, np.ndarray]) -> None:
        """Sets the turns' `count`. A row that is not in `probabilities` has its usual ones."""
        with_drafts = (turn for turn in step.turns if turn.has_drafts or turn.job in probabilities)
        if turns := [turn for turn in with_drafts if turn.job.policy.flexible]:
            owners, gains, ms = self._offers(step, turns, probabilities)
            count = int(np.argmax(gains - self._rate * ms))
            for owner in owners[: count + (2 + count // 2) * self._probing_more]:
                turns[owner].count += 1

    def terms_for_burst(self, step: Step, most_steps: int) -> tuple[int, np.ndarray, np.ndarray]:
        """For a step of one turn, in place of `choose_drafts`: how many steps may run on the same
        terms, the price of each count of clean tokens, and the trust in each source of drafts."""
        [turn], number = step.turns, self._steps[1]
        record, counts = (
            self.records[turn.job].acceptance,
            np.arange(turn.job.policy.plan.draft_len) + 1,
        )
        prices = np.where(counts == turn.count, 0, np.inf)
        if not turn.job.policy.flexible:
            return most_steps, prices, record.trust
        if turn.drafting:
            ms = self._offers(step, [turn], {})[2]
            prices[turn.count - 1 :][: len(ms)] = self._rate * ms / (2 if self._probing_more else 1)
        else:
            record.fade(most_steps)
        self._decided = (None, set())
        probing = _is_probe(number) or self._probing_more
        return (
            min(most_steps, STEPS_A_PROBING_BURST) if probing else most_steps,
            prices,
            record.trust,
        )

    def load_of(self, step: Step) -> Load:
        return self._charged(step, self._sums(step))

    def _best_rows(self, step: Step, flexible: list[Turn]) -> set[Job]:
        """Those that must draft, and of the others none, all, or the few with the best records."""
        optional = [turn for turn in flexible if not turn.drafting]
        optional.sort(key=lambda turn: -self.records[turn.job].acceptance.usual[:2].sum())
        counts = {
            0,
            len(optional),
            *(size for size in self.sizes.draft_rows if size < len(optional)),
        }
        sure = len(step.turns) + sum(chunk.size for chunk in step.chunks)
        sure += sum(self.records[t.job].acceptance.usual[: t.count - 1].sum() for t in step.turns)
        best, self._rate = set[Job](), 0.0
        for count in sorted(counts):
            for turn in optional[:count]:
                turn.drafting = True
            if count and step.spare <= 0:
                break
            turns = [turn for turn in flexible if turn.drafting]
            _, gains, ms = self._offers(step, turns, {})
            calls = self._calls([turn for turn in step.turns if turn.drafting])
            ms = ms + sum(self.costs.draft_ms(call.plan, call.size) for call in calls)
            rate = float(np.max((sure + gains) / ms))
            if rate > self._rate * (1 if best else MARGIN) or (self._probing_more and not best):
                best, self._rate = {turn.job for turn in turns}, rate
        return best

    def _offers(
        self, step: Step, turns: list[Turn], probabilities: Mapping[Job, np.ndarray]
    ) -> tuple[list[int], np.ndarray, np.ndarray]:
        """The further drafts that fit, the best first, each by its turn's index. Then the tokens
        that the first 0, 1, 2 ... of them should gain, and the time of the pass with them."""
        own = [
            probabilities.get(t.job, self.records[t.job].acceptance.usual)[t.count - 1 :]
            for t in turns
        ]
        owners = np.repeat(np.arange(len(turns)), [len(some) for some in own])
        gains = np.concatenate([[], *own])
        each = np.array([self._one_token(turn) for turn in turns]).reshape(-1, 4)[owners]
        order = np.argsort(-gains / (each[:, 0] + self.costs.late * each[:, 1]), kind="stable")
        more = np.vstack([np.zeros(4), each[order]]).cumsum(0)
        fit = max(int(np.searchsorted(more[:, 0] + more[:, 1], step.spare, "right")), 1)
        *sums, cached = self._sums(step)
        load = self._charged(step, (*(more[:fit] + sums).T, cached))
        gained = np.concatenate([[0], gains[order[: fit - 1]]]).cumsum()
        return owners[order[: fit - 1]].tolist(), gained, self.costs.verify_ms(load)

    def _one_token(self, turn: Turn) -> tuple[Any, ...]:
        """What a clean token brings with it: rows' tokens, masks, samples, and attention."""
        rows, length = len(turn.job.texts), sum(len(text.tokens) for text in turn.job.texts)
        sampled = self.records[turn.job].sampled
        return rows, rows * turn.masks, rows * sampled, length * (1 + self.costs.late * turn.masks)

    def _sums(self, step: Step) -> tuple[Any, ...]:
        """The same for all of the step's turns, and the cached tokens that they read."""
        sums, cached = [0.0] * 4, 0
        for turn in step.turns:
            sums = [
                old + turn.count * own for old, own in zip(sums, self._one_token(turn), strict=True)
            ]
            cached += sum(len(text.tokens) for text in turn.job.texts)
        return (*sums, cached)

    def _charged(self, step: Step, sums: tuple[Any, ...]) -> Load:
        """With the prompts, and with any padding that the device pays for."""
        scored, masks, sampled, attended, cached = sums
        tokens = self.sizes.padded(scored + sum(chunk.size for chunk in step.chunks))
        if not self.sizes.skips_padding:
            each = max((turn.masks for turn in step.turns), default=0)
            scored, masks = tokens, np.maximum(np.minimum(tokens * each, self.sizes.budget), masks)
        cached += sum(chunk.start for chunk in step.chunks)
        attended = attended + sum(chunk.start * chunk.size for chunk in step.chunks)
        return Load(tokens + self.costs.late * masks, scored, sampled, cached, attended)

    def _calls(self, turns: list[Turn]) -> list[DraftCall]:
        rows: dict[Plan, list[list[int]]] = {}
        for job in (turn.job for turn in turns if not turn.job.policy.plan.diffusion):
            rows.setdefault(job.policy.plan, []).append([text.row for text in job.texts])
        return [
            DraftCall(plan, *call)
            for plan, own in rows.items()
            for call in self.sizes.draft_calls(own)
        ]


def _is_forced(job: Job) -> bool:
    """Then its grammar has the drafts, and a drafter would not know of them."""
    return bool(job.constraint and job.constraint.forced_tokens())


def _is_probe(number: int) -> bool:
    return number in EARLY_PROBES or (number > 0 and not number % STEPS_A_PROBE)
