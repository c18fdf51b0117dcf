"""A burst: several decode steps of one request in one program, with no return to the host.

On a CPU, launching a program takes a good part of a small model's step. So a request that is alone
in the engine repeats the planner's decision on the device, for as many steps as the planner allows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.decoding import drafting, step
from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.logprobs import Logprobs
from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.state import DecodeState
from tidar_jax.decoding.work import Shape, Work
from tidar_jax.model.params import Params

MAX_BURST_STEPS = 32


def expected_gains(probability: Any, calibration: Any) -> Any:
    """Each draft's probability of acceptance: the drafter's estimate, times a measured factor."""
    return (probability * calibration).clip(max=1)


def best_draft_count(gains: Any, prices: Any, tries_more: Any) -> Any:
    """The number of drafts whose expected tokens exceed their price by the most.

    `prices[n]` is the price of the first n drafts, and infinite if they do not fit in the step. The
    arrays are NumPy's on the host, and JAX's in a burst.
    """
    profits = gains.cumsum() - (prices[1:] - prices[0])
    count = (1 + profits.argmax()) * (profits.max() > 0)
    return (count + tries_more * (2 + count // 2)).clip(max=(prices < float("inf")).sum() - 1)


class BurstPlan(NamedTuple):
    """The planner's decision, which holds for every step of the burst."""

    steps: Any
    should_draft: Any
    """1 if the request drafts, else 0."""
    prices: Any
    """`prices[n]` is the cost, in tokens, of verifying n more drafts than `Work.counts` holds."""
    calibration: Any
    """The factor on the probabilities of each source's drafts."""
    tries_more_drafts: Any
    max_lengths: Any = None
    """For each row, the length to which its cache memory is reserved."""


class History(NamedTuple):
    """What the steps of a burst did. Each array has a first axis of steps."""

    emitted: Any
    count: Any
    """The real tokens that the step verified."""
    probability: Any
    source: Any


Carry = tuple[DecodeState, Array, History]


def burst(
    params: Params, state: DecodeState, work: Work, burst_plan: BurstPlan, shape: Shape, plan: Plan
) -> tuple[DecodeState, tuple[Array, History]]:
    """Returns the new state, with the number of steps that it took and what each of them did."""
    rows, size = len(work.rows), plan.draft_len

    def can_continue(carry: Carry) -> Array:
        state, taken, _ = carry
        fits = state.rows.length[work.rows] + size <= burst_plan.max_lengths
        if short_len := params.config.longrope_switch_len:
            fits &= state.rows.room_before_switch(short_len)[work.rows] > 0
        return (taken < burst_plan.steps) & (fits & state.rows.active[work.rows]).all()

    def with_drafts(_: Any, state: DecodeState) -> DecodeState:
        least = _min_probability(burst_plan)
        return drafting.draft(params, state, work.rows, plan, shape.features, least)[0]

    def one_step(carry: Carry) -> Carry:
        state, taken, history = carry
        if size > 1:  # a loop of zero or one turns, because a condition would copy the pool
            state = jax.lax.fori_loop(0, burst_plan.should_draft, with_drafts, state)
        probability, source = (
            x[work.rows[0], : size - 1] for x in (state.draft.probability, state.draft.source)
        )
        counts = work.counts
        if size > 1:
            gains = expected_gains(probability, burst_plan.calibration[source])
            # Shifts out the mandatory drafts. They wrap to the end, where the price is infinite.
            further = jnp.roll(gains, 1 - counts[0])
            counts += best_draft_count(further, burst_plan.prices, burst_plan.tries_more_drafts)
        state, emitted = step.step(params, state, work._replace(counts=counts), shape)
        latest = History(emitted, counts[0], probability, source)
        history = jax.tree.map(lambda old, new: old.at[taken].set(new), history, latest)
        return state, taken + 1, history

    start = (state, jnp.int32(0), _empty_history(rows, size, params.config.vocab_size))
    state, taken, history = jax.lax.while_loop(can_continue, one_step, start)
    return state, (taken, history)


def _min_probability(burst_plan: BurstPlan) -> Array:
    """A draft that is less likely than this would not pay as one of the step's next two."""
    cheapest = jnp.diff(burst_plan.prices[:3]).min() / burst_plan.calibration.max()
    return jnp.where(jnp.isfinite(cheapest) & (burst_plan.tries_more_drafts == 0), cheapest, 0)


def _empty_history(rows: int, size: int, vocab_size: int) -> History:
    def zeros(*shape: int, dtype: Any = jnp.int32) -> Array:
        return jnp.zeros((MAX_BURST_STEPS, *shape), dtype)

    each, drafts = zeros(rows), zeros(rows, size - 1)
    logprobs = Logprobs.zeros((MAX_BURST_STEPS, rows, size), vocab_size)
    emitted = Emitted(each, zeros(rows, size), logprobs, each, each, each > 0, drafts, drafts, each)
    return History(emitted, zeros(), zeros(size - 1, dtype="f4"), zeros(size - 1, dtype="i1"))
