"""`advance`: steps in a loop on the device."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from tidar_jax.decoding import diffusion, step
from tidar_jax.decoding.emitting import Emitted
from tidar_jax.decoding.logprobs import Logprobs
from tidar_jax.decoding.state import DecodeState, Plan
from tidar_jax.model.params import Params

HISTORY = 32
Carry = tuple[Array, DecodeState, Emitted]


def headroom(params: Params, plan: Plan) -> int:
    """The slots that a step needs beyond a row's cached length."""
    masks = plan.draft_len if plan.diffusion else plan.masks(params.drafting)
    return plan.draft_len + masks * (plan.draft_len if plan.layout == "quadratic" else 1) + 1


@functools.partial(jax.jit, static_argnames="history", donate_argnames="state")
def advance(
    params: Params,
    state: DecodeState,
    max_steps: ArrayLike,
    min_active: ArrayLike = 1,
    history: int = HISTORY,
) -> tuple[DecodeState, Emitted]:
    """Returns the state, its cache updated in place, and what the first `history` steps emitted.

    It returns after `max_steps`, once fewer than `min_active` rows are left, or when a row has no
    room for another step.
    """
    take = diffusion.step if state.plan.diffusion else step.step

    def go_on(carry: Carry) -> Array:
        taken, state, _ = carry
        cramped = state.cache.length + headroom(params, state.plan) > state.capacity
        wanted = (taken < max_steps) & (state.active.sum() >= min_active)
        return wanted & ~(state.active & cramped).any()

    def take_step(carry: Carry) -> Carry:
        taken, state, record = carry
        state, emitted = take(params, state)
        record = jax.tree.map(lambda old, new: old.at[taken].set(new, mode="drop"), record, emitted)
        return taken + 1, state, record

    tokens = jnp.zeros((len(state.tokens), state.plan.draft_len), jnp.int32)
    logprobs = Logprobs.zeros(tokens.shape, params.config.vocab_size)
    drafts = tokens[:, :0] if state.plan.diffusion else tokens[:, 1:]
    like = Emitted(state.steps, tokens, logprobs, drafts, state.steps)
    record = jax.tree.map(lambda x: jnp.zeros((history, *x.shape), x.dtype), like)
    return jax.lax.while_loop(go_on, take_step, (jnp.int32(0), state, record))[1:]
