"""Decides what each step holds: which requests have rows and pages, and whose tokens go next.

Requests are admitted in order, with pages for their prompts alone. They take more as they grow.
When none is left, the youngest gives its own up, and is computed again later. So is a text
that grows past `short_text_len`, since LongRoPE then rotates all of it otherwise.
"""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Sequence

from tidar_jax.engine.scheduling.job import Job, PromptChunk, Step, Text, Turn
from tidar_jax.engine.scheduling.memory import CacheMemory
from tidar_jax.kernels.paged import PAGE_SIZE

MOST_PROMPTS = 8
"""In one step."""
PROMPTS_SHARE = 4
"""While prompts wait, decoding leaves them one part in this many of the budget."""


class PoolTooSmallError(Exception):
    """One request needs more than the whole pool."""


class Scheduler:
    def __init__(
        self, memory: CacheMemory, max_rows: int, budget: int, short_text_len: int | None = None
    ) -> None:
        self.memory, self.max_rows, self.budget = memory, max_rows, budget
        self.short_text_len = short_text_len or math.inf
        self.waiting: OrderedDict[Job, None] = OrderedDict()
        self.running: dict[Job, None] = {}
        """The oldest first."""
        self.counts: Counter[str] = Counter()
        """Prompt tokens `prefilled` and `reused`, and requests `preempted`."""
        self.prompts_first = False
        """No row decodes while a prompt is read. A benchmark can then time the two apart."""
        self._free_rows = list(reversed(range(max(max_rows, 2))))  # a guided request is two
        self._steps = itertools.count(1)

    @property
    def rows_in_use(self) -> int:
        return max(self.max_rows, 2) - len(self._free_rows)

    def add(self, job: Job) -> None:
        self.waiting[job] = None

    def remove(self, job: Job) -> None:
        """Wherever it is. One that has gone already is no error."""
        self.waiting.pop(job, None)
        if job in self.running:
            self._release(job)

    def schedule(self, may_preempt: bool = True) -> Step | None:
        """None if someone must be preempted, and may not be: first `record` the steps under way."""
        step = Step(budget=self.budget)
        if not self._grow(step, may_preempt):
            return None
        while not step.preempted and (job := self._next_in_line()) and self._admit(job):
            step.admitted.append(job)
        reading = [job for job in self.running if not job.prefilled]
        reserved = self.budget // PROMPTS_SHARE * bool(reading)
        ready = sorted((job for job in self.running if job.prefilled), key=lambda j: j.last_step)
        if not (reading and self.prompts_first):
            self._take_turns(step, ready, reserved)
        self._read_prompts(step, reading, max(step.spare, reserved))
        if not self.prompts_first:
            self._take_turns(step, [job for job in reading if job.prefilled], 0)
        return step

    def take_ahead(self, job: Job, count: int) -> None:
        """Gives each of a job's rows up to this many more pages than its next step needs."""
        for text in job.texts:
            longest = len(text.tokens) + job.limit - job.reply_len + job.policy.plan.draft_len
            wanted = self._length_needed(job, text) + count * PAGE_SIZE
            self.memory.reserve(text.memory, min(wanted, longest))

    def launched(self, step: Step) -> None:
        """Once the planner has settled each turn's tokens."""
        number = next(self._steps)
        for text, start, size in step.chunks:  # the device runs steps in order
            self.memory.commit(text.memory, text.tokens, start + size)
        for turn in step.turns:
            job, policy = turn.job, turn.job.policy
            job.last_step, job.in_flight = number, job.in_flight + turn.count
            job.can_draft = not policy.plan.diffusion and (turn.drafting or not policy.masks)

    def record(self, turn: Turn, tokens: list[int], cached: Sequence[int]) -> None:
        """What a step added to a running job's reply, and each of its rows' new length."""
        job = turn.job
        job.in_flight, job.reply_len = job.in_flight - turn.count, job.reply_len + len(tokens)
        for text, length in zip(job.texts, cached, strict=True):
            text.tokens += tokens
            text.cached = length
            self.memory.commit(text.memory, text.tokens, length)

    def _length_needed(self, job: Job, text: Text) -> int:
        """The furthest that the row's next decoding step can write."""
        unseen = min(job.in_flight, job.limit - job.reply_len)
        return len(text.tokens) + unseen + job.policy.plan.draft_len

    def _grow(self, step: Step, may_preempt: bool) -> bool:
        for job in list(self.running):
            if job in self.running and self._outgrows(job):
                if not may_preempt:
                    return False
                self._preempt(job, step)
            for text in job.texts:
                needed = self._length_needed(job, text)
                while job in self.running and not self.memory.reserve(text.memory, needed):
                    if not may_preempt:
                        return False
                    self._preempt(next(reversed(self.running)), step)
        return True

    def _outgrows(self, job: Job) -> bool:
        """Or may have, in the steps under way."""
        short = (text for text in job.texts if not text.is_long)
        return any(len(text.tokens) + job.in_flight > self.short_text_len for text in short)

    def _preempt(self, job: Job, step: Step) -> None:
        step.preempted.append((job, [text.row for text in job.texts]))
        self.counts["preempted"] += 1
        self._release(job)
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=False)

    def _next_in_line(self) -> Job | None:
        """Jobs with slow grammars seldom use their rows, so they get at most half of them."""
        if not self.waiting or any(job.reply_len < job.on_trial_until for job in self.running):
            return None
        slow = sum(len(job.texts) for job in self.running if job.slow_grammar)
        full = 2 * slow >= self.max_rows
        return next((job for job in self.waiting if not (full and job.slow_grammar)), None)

    def _admit(self, job: Job) -> bool:
        if self.running and self.rows_in_use + len(job.texts) > self.max_rows:
            return False
        for text in job.texts:
            text.is_long = len(text.tokens) > self.short_text_len
        for text in job.texts if job.shares_pages else ():
            namespace = (job.owner, text.is_long)  # LongRoPE gives a long text other keys
            text.cached = self.memory.share(text.memory, text.tokens[:-1], namespace)
        lengths = [(text.memory, self._length_needed(job, text)) for text in job.texts]
        # Each running row keeps room to grow, or the newcomer would soon be preempted.
        if not self.memory.fits(lengths, self.rows_in_use) or self._soon_shared(job):
            self._drop_pages(job)
            if not self.running:
                raise PoolTooSmallError
            return False
        for text in job.texts:
            text.row = self._free_rows.pop()
            self.memory.reserve(text.memory, self._length_needed(job, text))
        if job.cached_tokens is None:
            job.cached_tokens = job.texts[0].cached
            self.counts["reused"] += sum(text.cached for text in job.texts)
        del self.waiting[job]
        self.running[job], job.prefilled = None, not any(text.unread for text in job.texts)
        return True

    def _soon_shared(self, job: Job) -> bool:
        """Whether a prompt that is being read will publish the next page that this job needs."""
        reading = (j for j in self.running if j.shares_pages and not j.prefilled)
        others = [text for other in reading if other.owner == job.owner for text in other.texts]
        return job.shares_pages and any(
            other.cached
            < (end := text.cached + PAGE_SIZE)
            < min(len(text.tokens), len(other.tokens))
            and other.tokens[:end] == text.tokens[:end]
            for text, other in itertools.product(job.texts, others)
        )

    def _take_turns(self, step: Step, jobs: list[Job], reserved: int) -> None:
        """Each gets the fewest tokens that it can take. Those left out go first next time."""
        left, rows = step.spare - reserved, self.rows_in_use
        kinds = {turn.job.policy.plan: turn.job.policy.masks for turn in step.turns}
        for job in jobs:
            has_memory = all(t.memory.reserved >= self._length_needed(job, t) for t in job.texts)
            if job.awaits_mask or not has_memory:
                continue
            plan, masks, must_draft_up_to, fixed = job.policy
            turn = Turn(job, drafting=rows <= must_draft_up_to)
            if plan.diffusion or turn.has_drafts:
                turn.count = plan.draft_len if fixed else 2
            # A pass has one kind of block, and diffusion shares it with no other decoding.
            clashes = plan not in kinds and any(
                plan.diffusion or other.diffusion or (masks and kinds[other]) for other in kinds
            )
            if not clashes and (turn.tokens <= left or not (step.turns or step.chunks)):
                step.turns.append(turn)
                left, kinds[plan] = left - turn.tokens, masks

    def _read_prompts(self, step: Step, jobs: list[Job], budget: int) -> None:
        """The oldest is sure of half. The rest goes to the shortest, which need not wait for it."""
        texts = [(job, text) for job in jobs for text in job.texts if text.unread > 0]
        sizes = {text: min(text.readable, -(-budget // 2)) for _, text in texts[:1]}
        for _, text in sorted(texts, key=lambda pair: pair[1].unread):
            if (left := budget - sum(sizes.values())) and len(sizes) < MOST_PROMPTS + (
                text in sizes
            ):
                sizes[text] = min(text.readable, sizes.get(text, 0) + left)
        for _, text in texts:
            if size := sizes.get(text):
                step.chunks.append(PromptChunk(text, text.cached, size))
                self.counts["prefilled"] += size
                text.cached += size
        for job in jobs:
            job.prefilled = not any(text.unread for text in job.texts)

    def _release(self, job: Job) -> None:
        del self.running[job]
        self._free_rows += [text.row for text in job.texts]
        self._drop_pages(job)
        job.prefilled = False

    def _drop_pages(self, job: Job) -> None:
        for text in job.texts:
            self.memory.free(text.memory)
            text.cached = 0
