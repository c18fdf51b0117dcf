"""The scheduler against a fake runner, whose pool holds a digest of the text up to each position.
Its next token follows from all that it reads there, so any wrong page gives a wrong reply."""

import math
import random
from collections import Counter, deque

import pytest

from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.work import NEWEST_PAGES
from tidar_jax.engine.scheduling.job import Job, Policy, Text
from tidar_jax.engine.scheduling.pages import Pages
from tidar_jax.engine.scheduling.scheduler import MOST_PROMPTS, PoolTooSmallError, Scheduler
from tidar_jax.kernels.paged import PAGE_SIZE

BUDGET = 32
POLICIES = [
    Policy(),
    Policy(Plan(6, "tree"), 0, math.inf, fixed=True),
    Policy(Plan(32, "linear"), 0, math.inf, fixed=True),
    Policy(Plan(3), 2, math.inf, fixed=True),
    Policy(Plan(2), 1, math.inf, fixed=True),
]


def entries(tokens):
    digests = [0]
    for token in tokens:
        digests.append(hash((digests[-1], token)))
    return digests[1:]


def true_reply(prompts, limit):
    reply = []
    for _ in range(limit):
        reply.append(hash(tuple(tuple(entries(p + reply)) for p in prompts)) % 3)
    return reply


class FakeRunner:
    """As on the device, a row has its own copy of its text and table."""

    def __init__(self, scheduler, rng, looks_ahead):
        self.scheduler, self.rng, self.looks_ahead = scheduler, rng, looks_ahead
        self.pool, self.texts, self.tables, self.left = {}, {}, {}, {}
        self.under_way, self.replies, self.ended = deque(), {}, set()
        self.published = set()

    def write(self, row, position, entry):
        page = self.tables[row][position // PAGE_SIZE]
        assert self.scheduler.pages.holders[page] == 1, "written while shared, or not held"
        assert self.scheduler.pages._keys.get(page) not in self.published, "written once published"
        self.pool[page, position % PAGE_SIZE] = entry

    def read(self, row, count):
        table = self.tables[row]
        return [self.pool[table[at // PAGE_SIZE], at % PAGE_SIZE] for at in range(count)]

    def extend(self, row, position):
        before = self.read(row, position)[-1:] or [0]
        self.write(row, position, hash((before[0], self.texts[row][position])))

    def decode(self, turn):
        job, rows, tokens = turn.job, [text.row for text in turn.job.texts], []
        for text in job.texts:
            first = max(len(text.pages) - NEWEST_PAGES, 0)
            self.tables[text.row] |= dict(list(enumerate(text.pages))[first:])
            for draft in range(turn.count if self.left[job] else 0):
                self.write(text.row, len(self.texts[text.row]) - 1 + draft, "a rejected draft")
        for _ in range(min(self.rng.randint(1, turn.count), self.left[job])):
            for row in rows:
                self.extend(row, len(self.texts[row]) - 1)
            tokens.append(hash(tuple(tuple(self.read(r, len(self.texts[r]))) for r in rows)) % 3)
            for row in rows:
                self.texts[row].append(tokens[-1])
        self.left[job] -= len(tokens)
        return turn, tokens, [len(self.texts[row]) - 1 for row in rows], not self.left[job]

    def step(self):
        scheduler = self.scheduler
        self.published = set(scheduler.pages._published)
        step = scheduler.schedule(may_preempt=not self.under_way)
        for job in step.admitted if step else ():
            self.left[job] = job.limit - job.reply_len
            for text in job.texts:
                self.texts[text.row] = list(text.tokens)
                self.tables[text.row] = dict(enumerate(text.pages))
        if launched := bool(step and (step.turns or step.chunks)):
            assert step.spare >= 0 or len(step.turns) == 1
            assert len(step.chunks) <= MOST_PROMPTS
            assert len({turn.job.policy.plan for turn in step.turns if turn.masks}) <= 1
            self.published &= set(scheduler.pages._published)
            for text, start, size in step.chunks:
                for position in range(start, start + size):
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
        held = Counter(p for job in scheduler.running for text in job.texts for p in text.pages)
        assert held == scheduler.pages.holders
        assert scheduler.pages.available + len(held) == scheduler.pages.count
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
    rng = random.Random(seed)
    scheduler = Scheduler(Pages(24, rng.choice([None, 4])), rng.choice([6, 12]), BUDGET)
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
    assert scheduler.pages.available == 24
    assert seed >= 6 or (aborted and scheduler.counts["preempted"] and scheduler.counts["reused"])
    for job, own in prompts.items():
        reply = runner.replies.get(job, [])
        assert reply == true_reply(own, len(reply) if job in aborted else job.limit)


def test_a_page_is_known_by_all_the_tokens_before_it():
    pages, a, b = Pages(4), [1] * PAGE_SIZE, [2] * PAGE_SIZE
    held = [pages.take(), pages.take()]
    pages.publish(held[1], pages.publish(held[0], "start", a), b)
    assert [pages.share(text, "start")[0] for text in (a + b, b, b + b, a + a)] == [
        held,
        [],
        [],
        held[:1],
    ]


def test_a_page_that_was_given_another_text_leads_to_none_of_its_old_successors():
    pages, (a, b, c) = Pages(2), ([token] * PAGE_SIZE for token in range(3))
    first, second = pages.take(), pages.take()
    pages.publish(second, pages.publish(first, "start", a), b)
    pages.release([first])
    assert pages.take() == first
    pages.publish(first, "start", c)
    assert pages.share(c + b, "start")[0] == [first]


def test_requests_that_arrive_together_read_their_common_start_once():
    scheduler, system = Scheduler(Pages(200), 16, BUDGET), [index % 3 for index in range(1000)]
    jobs = [added(scheduler, [*system, 100 + index, 5]) for index in range(16)]
    runner, _ = drained(scheduler)
    assert [job.cached_tokens for job in jobs] == [0] + [992] * 15
    assert scheduler.counts["prefilled"] == 1001 + 15 * 9
    assert runner.replies[jobs[7]] == true_reply([[*system, 107, 5]], 8)


def test_a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt():
    scheduler = Scheduler(Pages(100), 4, BUDGET)
    stream, long, short = (added(scheduler, [i] * n, limit=50) for i, n in enumerate([1, 400, 20]))
    _, steps = drained(scheduler)
    decoding = [{turn.job for turn in step.turns} for step in steps]
    assert all(stream in jobs for jobs in decoding[:50]) and min(s.spare for s in steps) == 0
    assert short in decoding[2] and long not in decoding[10] and long in decoding[20]


def test_rows_are_admitted_by_their_prompts_and_not_by_their_limits():
    scheduler = Scheduler(Pages(20), 8, BUDGET)
    jobs = [added(scheduler, [index], limit=250) for index in range(8)]
    runner, steps = drained(scheduler)
    assert all(len(step.turns) == 8 for step in steps[:30]) and runner.ended == set(jobs)
    assert next(step.preempted for step in steps if step.preempted)[0][0] is jobs[-1]


def test_one_request_that_outgrows_the_pool_says_so():
    added(scheduler := Scheduler(Pages(2), 2, BUDGET), [1], limit=40)
    with pytest.raises(PoolTooSmallError):
        drained(scheduler)
