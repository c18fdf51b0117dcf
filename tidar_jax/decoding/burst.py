"""Several steps of one request in one program. A small model's step on a CPU is only a few times
longer than the host takes to launch it, so a request that is alone and unwatched goes this way."""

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

MOST_STEPS = 32


class BurstPlan(NamedTuple):
    """What the planner would have decided at each step."""

    steps: Any
    drafting: Any
    """0 or 1."""
    room: Any
    """For each row: the tokens that its pages hold."""
    prices: Any
    """For 1, 2, 3 ... clean tokens: the step's time, as the tokens that it should gain."""
    trust: Any
    """What corrects the drafter's chances: for masks, and for copies."""


class History(NamedTuple):
    """Each has a first axis of steps."""

    emitted: Any
    count: Any
    probability: Any
    copied: Any


def burst(
    params: Params, state: DecodeState, work: Work, terms: BurstPlan, shape: Shape, plan: Plan
) -> tuple[DecodeState, tuple[Array, History]]:
    """Also returns the number of steps that it took, and what each did."""
    rows, size = len(work.rows), plan.draft_len

    def go_on(carry: tuple[DecodeState, Array, History]) -> Array:
        state, taken, _ = carry
        fits = state.rows.length[work.rows] + size <= terms.room
        if short_len := params.config.short_text_len:
            fits &= state.rows.room_while_short(short_len)[work.rows] > 0
        return (taken < terms.steps) & (fits & state.rows.active[work.rows]).all()

    def drafted(state: DecodeState) -> DecodeState:
        return drafting.draft(params, state, work.rows, plan)[0]

    def one_step(carry: tuple[DecodeState, Array, History]) -> tuple[DecodeState, Array, History]:
        state, taken, history = carry
        if size > 1:  # a loop, since a condition would copy the pool
            state = jax.lax.fori_loop(0, terms.drafting, lambda _, s: drafted(s), state)
        probability, copied = (
            x[work.rows[0], : size - 1] for x in (state.draft.probability, state.draft.copied)
        )
        gains = jnp.minimum(probability * terms.trust[copied.astype(int)], 1)
        count = 1 + jnp.argmax(jnp.cumsum(jnp.pad(gains, (1, 0))) - terms.prices)
        state, emitted = step.step(
            params, state, work._replace(counts=jnp.full(rows, count)), shape
        )
        own = History(emitted, count, probability, copied)
        return state, taken + 1, jax.tree.map(lambda old, new: old.at[taken].set(new), history, own)

    def zeros(*shape: int, dtype: Any = jnp.int32) -> Array:
        return jnp.zeros((MOST_STEPS, *shape), dtype)

    each, drafts = zeros(rows), zeros(rows, size - 1)
    logprobs = Logprobs.zeros((MOST_STEPS, rows, size), params.config.vocab_size)
    emitted = Emitted(each, zeros(rows, size), logprobs, each, each, each > 0, drafts, drafts, each)
    history = History(emitted, zeros(), zeros(size - 1, dtype="f4"), zeros(size - 1, dtype=bool))
    state, taken, history = jax.lax.while_loop(go_on, one_step, (state, jnp.int32(0), history))
    return state, (taken, history)
