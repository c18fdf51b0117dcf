"""The scheduler against a fake runner, whose pool holds a digest of the text up to each position.
It checks every position that a token attends to, so any wrong or freed page fails a test."""

import math
import random
from collections import Counter, deque

import numpy as np
import pytest

from tidar_jax.decoding.settings import Plan
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.planning.policy import Policy
from tidar_jax.engine.request import Request, Status
from tidar_jax.engine.scheduling.filling import MAX_PROMPTS
from tidar_jax.engine.scheduling.memory import CacheMemory
from tidar_jax.engine.scheduling.scheduler import PoolTooSmallError, Scheduler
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


def scheduler_for(pages, max_rows, layers=(FULL,), idle_pages=None, budget=BUDGET):
    spec = CacheSpec({ATTENTION: PageSpec(layers, 1, "float32")})
    return Scheduler(CacheMemory(spec, pages, budget, idle_pages), max_rows, budget)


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
        self.tables[text.index][:, first : first + pages.shape[1]] = pages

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

    def decode(self, step, request):
        count, rows, tokens = step.decoding[request], [text.index for text in request.rows], []
        for text in request.rows:
            self.update_tables(text, text.cached)
            for draft in range(count if self.left[request] else 0):
                self.write(text.index, len(self.texts[text.index]) - 1 + draft, "a rejected draft")
        for _ in range(min(self.rng.randint(1, count), self.left[request])):
            tokens.append(hash(tuple(self.extend(r, len(self.texts[r]) - 1) for r in rows)) % 3)
            for row in rows:
                self.texts[row].append(tokens[-1])
        self.left[request] -= len(tokens)
        return (
            step,
            request,
            tokens,
            [len(self.texts[row]) - 1 for row in rows],
            not self.left[request],
        )

    def step(self):
        scheduler = self.scheduler
        step = scheduler.schedule(may_preempt=not self.under_way)
        self.most_held = max(self.most_held, scheduler.memory.held)
        for request in step.admitted if step else ():
            self.left[request] = request.max_reply_len - request.reply_len
            for text in request.rows:
                self.texts[text.index] = list(text.tokens)
                self.tables[text.index] = np.full((len(self.kinds), 100), NO_PAGE)
                text.memory.fill(self.tables[text.index])
        if launched := bool(step and step.has_work):
            assert step.spare >= 0 or len(step.decoding) == 1
            assert len(step.chunks) <= MAX_PROMPTS
            assert (
                len({request.policy.plan for request in step.decoding if step.masks_of(request)})
                <= 1
            )
            for _, text, start, size in step.chunks:
                for position in range(start, start + size):
                    self.update_tables(text, position)
                    self.extend(text.index, position)
            self.under_way.append([self.decode(step, request) for request in step.decoding])
            scheduler.launched(step)
        if len(self.under_way) > (launched and self.looks_ahead):
            for launched_step, request, tokens, lengths, ended in self.under_way.popleft():
                if request in scheduler.running:
                    scheduler.record(launched_step, request, tokens, lengths)
                    self.replies.setdefault(request, []).extend(tokens)
                    if ended:
                        self.ended.add(request)
                        scheduler.finish(request)
        tables = [
            t for request in scheduler.running for text in request.rows for t in text.memory.tables
        ]
        assert Counter(page for table in tables for page in table.held) == self.allocator.holders
        return step


def added(scheduler, *prompts, limit=8, policy=POLICIES[0], client="", **options):
    prompt, *unconditional = map(np.array, prompts)
    request = Request(prompt, DecodeOptions(**options), 0, *unconditional, client=client)
    request.max_reply_len, request.policy = limit, policy
    request.start_from([])
    scheduler.add(request)
    return request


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
    scheduler = scheduler_for(24, rng.choice([6, 12]), layers, rng.choice([None, 4]))
    runner = FakeRunner(scheduler, rng, looks_ahead=seed % 2)
    # Few tokens, so that pages often have the same ones after another beginning.
    pieces = [[rng.randrange(3) for _ in range(PAGE_SIZE)] for _ in range(2)]
    prompts, aborted, waited = {}, set(), Counter()
    while len(prompts) < 60 or scheduler.waiting or scheduler.running:
        if len(prompts) < 60 and rng.random() < 0.3:
            texts = [
                [t for piece in rng.choices(pieces, k=4) for t in piece][: rng.randint(1, 64)]
                for _ in range(rng.choice([1, 1, 1, 2]))
            ]
            more = {"policy": rng.choice(POLICIES), "reuse_cache": rng.random() < 0.8}
            more["client"] = rng.choice("aaab" if seed % 4 > 1 else "a")
            prompts[added(scheduler, *texts, limit=rng.randint(1, 70), **more)] = texts
        if (unfinished := [*scheduler.running, *scheduler.waiting]) and rng.random() < 0.02:
            aborted.add(request := rng.choice(unfinished))
            scheduler.finish(request)
        step = runner.step()
        served = set(step.decoding) if step else set()
        served |= {
            request
            for request in scheduler.running
            if step and step.chunks and not request.prefilled
        }
        waited = Counter(
            {
                request: 0 if request in served else waited[request] + 1
                for request in scheduler.running
            }
        )
        assert max(waited.values(), default=0) <= 2 * scheduler.max_rows

    assert runner.ended | aborted == set(prompts) and scheduler.rows_in_use == 0
    assert not scheduler.memory.held
    assert seed >= 6 or (aborted and scheduler.counts["preempted"] and scheduler.counts["reused"])
    for request, texts in prompts.items():
        reply = runner.replies.get(request, [])
        assert reply == true_reply(
            texts, len(reply) if request in aborted else request.max_reply_len
        )


def test_a_window_frees_no_page_that_a_long_prompt_in_wide_steps_still_reads():
    """The step is wider than the window, so it reads pages that its commit frees."""
    scheduler = scheduler_for(40, 4, MODELS["windowed"], budget=160)
    prompts = [[index % 3 for index in range(length)] for length in (801, 333)]
    requests = [added(scheduler, prompt, reuse_cache=False) for prompt in prompts]
    runner, _ = drained(scheduler)
    assert [runner.replies[request] for request in requests] == [
        true_reply([p], 8) for p in prompts
    ]
    assert runner.most_held == 2 * (4 + 10) and not scheduler.counts["preempted"]


@pytest.mark.parametrize("model", MODELS)
def test_requests_that_arrive_together_prefill_their_common_prefix_once(model):
    scheduler, system = scheduler_for(200, 16, MODELS[model]), [index % 3 for index in range(1000)]
    requests = [added(scheduler, [*system, 100 + index, 5]) for index in range(16)]
    runner, _ = drained(scheduler)
    assert [request.cached_tokens for request in requests] == [0] + [992] * 15
    assert scheduler.counts["prefilled"] == 1001 + 15 * 9
    assert runner.replies[requests[7]] == true_reply([[*system, 107, 5]], 8)


def test_a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt():
    scheduler = scheduler_for(100, 4)
    stream, long, short = (added(scheduler, [i] * n, limit=50) for i, n in enumerate([1, 400, 20]))
    _, steps = drained(scheduler)
    decoding = [set(step.decoding) for step in steps]
    assert (
        all(stream in requests for requests in decoding[:50]) and min(s.spare for s in steps) == 0
    )
    assert short in decoding[2] and long not in decoding[10] and long in decoding[20]


def test_rows_are_admitted_by_their_prompts_and_not_by_their_limits():
    scheduler = scheduler_for(20, 8)
    requests = [added(scheduler, [index], limit=250) for index in range(8)]
    runner, steps = drained(scheduler)
    assert all(len(step.decoding) == 8 for step in steps[:30]) and runner.ended == set(requests)
    assert next(request for step in steps for request in step.preempted) is requests[-1]


def test_one_request_that_outgrows_the_pool_says_so():
    added(scheduler := scheduler_for(2, 2), [1], limit=40)
    with pytest.raises(PoolTooSmallError):
        drained(scheduler)


@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize(("pages", "rows"), [(200, 8), (12, 32)], ids=["rows", "memory"])
def test_a_second_caller_starts_at_once_beside_64_long_replies(pages, rows, looks_ahead):
    scheduler = scheduler_for(pages, rows)
    runner = FakeRunner(scheduler, random.Random(0), looks_ahead)
    many = [added(scheduler, [index], limit=40, client="many") for index in range(64)]
    for _ in range(12):
        runner.step()
    assert many[-1].status is Status.WAITING
    short = added(scheduler, [1, 2] * 10, limit=3, client="one")
    for _ in range(4):
        runner.step()
    assert runner.replies[short]
    while scheduler.waiting or scheduler.running:
        runner.step()
    assert all(runner.replies[request] == true_reply([[i]], 40) for i, request in enumerate(many))


def test_nobody_is_preempted_for_a_request_that_would_still_not_fit():
    scheduler = scheduler_for(100, 8)
    runner = FakeRunner(scheduler, random.Random(0), False)
    added(scheduler, [9] * 700, limit=100, client="a")
    short = [added(scheduler, [index] * 20, limit=60, client="a") for index in range(7)]
    for _ in range(40):
        runner.step()
    assert all(request.status is Status.RUNNING for request in short)
    large = added(scheduler, [8] * 1000, limit=3, client="b")
    while scheduler.waiting or scheduler.running:
        runner.step()
    assert not scheduler.counts["preempted"] and len(runner.replies[large]) == 3


def test_callers_settle_on_equal_shares_and_then_preempt_no_more():
    scheduler = scheduler_for(200, 7)
    runner = FakeRunner(scheduler, random.Random(0), False)
    for client in "abc":
        for index in range(10):
            added(scheduler, [index], limit=100, client=client)
        for _ in range(10):
            runner.step()
    shares = Counter(request.client for request in scheduler.running)
    assert sorted(shares.values()) == [2, 2, 3] and scheduler.counts["preempted"] == 3 + 2
