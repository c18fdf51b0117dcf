"""The scheduler against a fake runner, whose pool holds a digest of the text up to each position.
It checks every position that a token attends to, so any wrong or freed page fails a test."""

import math
import random
from collections import Counter, deque

import numpy as np
import pytest

from tidar_jax.decoding.settings import Plan
from tidar_jax.engine.scheduling.job import Job, Policy, Text
from tidar_jax.engine.scheduling.memory import CacheMemory
from tidar_jax.engine.scheduling.scheduler import MOST_PROMPTS, PoolTooSmallError, Scheduler
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model.cache import NO_PAGE
from tidar_jax.model.cache.groups import FullAttention, SlidingWindow
from tidar_jax.model.cache.spec import ATTENTION, CacheSpec, PageSpec

BUDGET = 32
POLICIES = [
    Policy(),
    Policy(Plan(6, "tree"), 0, math.inf, fixed=True),
    Policy(Plan(32, "linear"), 0, math.inf, fixed=True),
    Policy(Plan(3), 2, math.inf, fixed=True),
    Policy(Plan(2), 1, math.inf, fixed=True),
]


FULL, WINDOW = FullAttention(), SlidingWindow(60)
MODELS = {"full": (FULL,), "mixed": (WINDOW, WINDOW, FULL), "windowed": (WINDOW,)}
"""The kinds of their layers."""


def scheduler_for(pages, max_rows, layers=(FULL,), idle_share=None, budget=BUDGET):
    spec = CacheSpec({ATTENTION: PageSpec(layers, 1, "float32")})
    return Scheduler(CacheMemory(spec, pages, budget, idle_share), max_rows, budget)


def entries(tokens):
    digests = [0]
    for token in tokens:
        digests.append(hash((digests[-1], token)))
    return digests[1:]


def true_reply(prompts, limit):
    reply = []
    for _ in range(limit):
        reply.append(hash(tuple(entries(p + reply)[-1] for p in prompts)) % 3)
    return reply


class FakeRunner:
    """As on the device, a row has a separate copy of its text and tables."""

    def __init__(self, scheduler, rng, looks_ahead):
        self.scheduler, self.rng, self.looks_ahead = scheduler, rng, looks_ahead
        self.allocator = scheduler.memory.allocators[ATTENTION]
        self.kinds = [kind for _, kind in scheduler.memory.spec.groups]
        self.pool, self.texts, self.tables, self.left = {}, {}, {}, {}
        self.under_way, self.replies, self.ended = deque(), {}, set()
        self.most_held = 0

    def update_tables(self, text, position):
        first, *pages = text.memory.table_update(position)
        pages = np.reshape(pages, (len(self.kinds), -1))
        self.tables[text.row][:, first : first + pages.shape[1]] = pages

    def write(self, row, position, entry):
        for group, page in enumerate(self.tables[row][:, position // PAGE_SIZE].tolist()):
            assert self.allocator.holders[page] == 1, "written while shared, or not held"
            assert page not in self.allocator._keys, "written once published"
            self.pool[page, position % PAGE_SIZE] = (group, entry)

    def extend(self, row, position):
        """Checks all that each group attends to, and writes the position's entry."""
        expected = entries(self.texts[row][: position + 1])
        for group, table in enumerate(self.tables[row].tolist()):
            window = getattr(self.kinds[group], "window", position + 1)
            for at in range(max(position - window + 1, 0), position):
                assert self.allocator.holders[table[at // PAGE_SIZE]], "read after it was freed"
                assert self.pool[table[at // PAGE_SIZE], at % PAGE_SIZE] == (group, expected[at])
        self.write(row, position, expected[-1])
        return expected[-1]

    def decode(self, turn):
        job, rows, tokens = turn.job, [text.row for text in turn.job.texts], []
        for text in job.texts:
            self.update_tables(text, text.cached)
            for draft in range(turn.count if self.left[job] else 0):
                self.write(text.row, len(self.texts[text.row]) - 1 + draft, "a rejected draft")
        for _ in range(min(self.rng.randint(1, turn.count), self.left[job])):
            tokens.append(hash(tuple(self.extend(r, len(self.texts[r]) - 1) for r in rows)) % 3)
            for row in rows:
                self.texts[row].append(tokens[-1])
        self.left[job] -= len(tokens)
        return turn, tokens, [len(self.texts[row]) - 1 for row in rows], not self.left[job]

    def step(self):
        scheduler = self.scheduler
        step = scheduler.schedule(may_preempt=not self.under_way)
        self.most_held = max(self.most_held, scheduler.memory.held)
        for job in step.admitted if step else ():
            self.left[job] = job.limit - job.reply_len
            for text in job.texts:
                self.texts[text.row] = list(text.tokens)
                self.tables[text.row] = np.full((len(self.kinds), 100), NO_PAGE)
                text.memory.fill(self.tables[text.row])
        if launched := bool(step and (step.turns or step.chunks)):
            assert step.spare >= 0 or len(step.turns) == 1
            assert len(step.chunks) <= MOST_PROMPTS
            assert len({turn.job.policy.plan for turn in step.turns if turn.masks}) <= 1
            for text, start, size in step.chunks:
                for position in range(start, start + size):
                    self.update_tables(text, position)
                    self.extend(text.row, position)
            self.under_way.append([self.decode(turn) for turn in step.turns])
            scheduler.launched(step)
        if len(self.under_way) > (launched and self.looks_ahead):
            for turn, tokens, lengths, ended in self.under_way.popleft():
                if turn.job in scheduler.running:
                    scheduler.record(turn, tokens, lengths)
                    self.replies.setdefault(turn.job, []).extend(tokens)
                    if ended:
                        self.ended.add(turn.job)
                        scheduler.remove(turn.job)
        tables = [t for job in scheduler.running for text in job.texts for t in text.memory.tables]
        assert Counter(page for table in tables for page in table.held) == self.allocator.holders
        return step


def added(scheduler, *prompts, limit=8, **more):
    scheduler.add(job := Job([Text(list(prompt)) for prompt in prompts], limit, **more))
    return job


def drained(scheduler):
    runner, steps = FakeRunner(scheduler, random.Random(0), False), []
    while scheduler.waiting or scheduler.running:
        steps.append(runner.step())
    return runner, steps


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(s, marks=pytest.mark.slow) for s in range(6, 100))]
)
def test_any_schedule_gives_true_replies_and_no_page_leaks_or_request_starves(seed):
    rng, layers = random.Random(seed), list(MODELS.values())[seed % 3]
    scheduler = scheduler_for(24, rng.choice([6, 12]), layers, rng.choice([None, 6]))
    runner = FakeRunner(scheduler, rng, looks_ahead=seed % 2)
    # Few tokens, so that pages often have the same ones after another beginning.
    pieces = [[rng.randrange(3) for _ in range(PAGE_SIZE)] for _ in range(2)]
    prompts, aborted, waited = {}, set(), Counter()
    while len(prompts) < 60 or scheduler.waiting or scheduler.running:
        if len(prompts) < 60 and rng.random() < 0.3:
            own = [
                [t for piece in rng.choices(pieces, k=4) for t in piece][: rng.randint(1, 64)]
                for _ in range(rng.choice([1, 1, 1, 2]))
            ]
            more = {"policy": rng.choice(POLICIES), "shares_pages": rng.random() < 0.8}
            prompts[added(scheduler, *own, limit=rng.randint(1, 70), **more)] = own
        if (open_jobs := [*scheduler.running, *scheduler.waiting]) and rng.random() < 0.02:
            aborted.add(job := rng.choice(open_jobs))
            scheduler.remove(job)
        step = runner.step()
        served = {turn.job for turn in step.turns} if step else set()
        served |= {job for job in scheduler.running if step and step.chunks and not job.prefilled}
        waited = Counter(
            {job: 0 if job in served else waited[job] + 1 for job in scheduler.running}
        )
        assert max(waited.values(), default=0) <= 2 * scheduler.max_rows

    assert runner.ended | aborted == set(prompts) and scheduler.rows_in_use == 0
    assert not scheduler.memory.held
    assert seed >= 6 or (aborted and scheduler.counts["preempted"] and scheduler.counts["reused"])
    for job, own in prompts.items():
        reply = runner.replies.get(job, [])
        assert reply == true_reply(own, len(reply) if job in aborted else job.limit)


def test_a_window_frees_no_page_that_a_long_prompt_in_wide_steps_still_reads():
    """The step is wider than the window, so it reads pages that its own commit frees."""
    scheduler = scheduler_for(40, 4, MODELS["windowed"], budget=160)
    prompts = [[index % 3 for index in range(length)] for length in (801, 333)]
    jobs = [added(scheduler, prompt, shares_pages=False) for prompt in prompts]
    runner, _ = drained(scheduler)
    assert [runner.replies[job] for job in jobs] == [true_reply([p], 8) for p in prompts]
    assert runner.most_held == 2 * (4 + 10) and not scheduler.counts["preempted"]


@pytest.mark.parametrize("model", MODELS)
def test_requests_that_arrive_together_read_their_common_start_once(model):
    scheduler, system = scheduler_for(200, 16, MODELS[model]), [index % 3 for index in range(1000)]
    jobs = [added(scheduler, [*system, 100 + index, 5]) for index in range(16)]
    runner, _ = drained(scheduler)
    assert [job.cached_tokens for job in jobs] == [0] + [992] * 15
    assert scheduler.counts["prefilled"] == 1001 + 15 * 9
    assert runner.replies[jobs[7]] == true_reply([[*system, 107, 5]], 8)


def test_a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt():
    scheduler = scheduler_for(100, 4)
    stream, long, short = (added(scheduler, [i] * n, limit=50) for i, n in enumerate([1, 400, 20]))
    _, steps = drained(scheduler)
    decoding = [{turn.job for turn in step.turns} for step in steps]
    assert all(stream in jobs for jobs in decoding[:50]) and min(s.spare for s in steps) == 0
    assert short in decoding[2] and long not in decoding[10] and long in decoding[20]


def test_rows_are_admitted_by_their_prompts_and_not_by_their_limits():
    scheduler = scheduler_for(20, 8)
    jobs = [added(scheduler, [index], limit=250) for index in range(8)]
    runner, steps = drained(scheduler)
    assert all(len(step.turns) == 8 for step in steps[:30]) and runner.ended == set(jobs)
    assert next(step.preempted for step in steps if step.preempted)[0][0] is jobs[-1]


def test_one_request_that_outgrows_the_pool_says_so():
    added(scheduler := scheduler_for(2, 2), [1], limit=40)
    with pytest.raises(PoolTooSmallError):
        drained(scheduler)
