"""Makes the drafts that some rows' next step will verify, from what their last step kept."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.decoding import chain, tree
from tidar_jax.decoding.chain import Recent
from tidar_jax.decoding.settings import Plan
from tidar_jax.decoding.state import NO_ROW, DecodeState, Draft, Indices, Rows, put, take
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache, Pool
from tidar_jax.model.params import Params

COPY_WINDOW = 8192
"""Drafts are copied from this many of the latest tokens."""


def draft(
    params: Params, state: DecodeState, chosen: Indices, plan: Plan
) -> tuple[DecodeState, Draft]:
    rows, size, masks = state.rows.take(chosen), plan.draft_len - 1, plan.masks(params.drafting)
    recent = _recent(state, chosen, rows, size)
    if not masks:
        drafted = chain.by_copying(recent, size)
        return state.replace(draft=put(state.draft, chosen, drafted)), drafted

    block = take(state.draft_states, chosen, masks)
    if plan.layout != "quadratic":
        block, pool = run_block(params, state.cache_of(chosen, rows.length), block[:, 0], masks)
        state = state.replace(pool=pool)
        if not params.drafting.entry_layer:  # a pass of full depth counts as a step
            steps = put(state.rows.steps, chosen, rows.steps + rows.active)
            state = state.replace(rows=state.rows.replace(steps=steps))
    block = block[:, 1 - params.drafting.shift :]  # a joint block's first mask predicts the anchor

    if plan.layout == "tree":
        drafted = tree.grow(params, rows, recent, block, size)
    else:
        drafted, states = chain.from_masks(params, rows, recent, block)
        state = state.replace(draft_states=put(state.draft_states, chosen, states))
    return state.replace(draft=put(state.draft, chosen, drafted)), drafted


def run_block(
    params: Params, cache: Cache, origin_state: Float[Array, "batch width"], masks: int
) -> tuple[Float[Array, "batch masks width"], Pool]:
    """One block after the cache's last token. Masks that join late skip the early layers.

    The pool is unchanged. But a kernel has had it, so to keep the old one would copy it.
    """
    layout = layouts.blocks_alone(cache.length[:, None] - 1, masks)
    nothing = jnp.zeros_like(layout.origin)
    layout = layout.replace(origin=nothing)
    output = params.for_masks_alone.forward(nothing, layout, cache, origin_state[:, None])
    assert output.cache is not None
    return output.hidden, output.cache.pool


def _recent(state: DecodeState, chosen: Indices, rows: Rows, room: int) -> Recent:
    # A guided request's two rows must agree, so both copy from the conditional one.
    row, length = (x[rows.guidance.conditional] for x in (chosen, rows.length + 1))
    size = min(COPY_WINDOW, state.text.shape[1])
    start = jnp.clip(length + room - size, 0, state.text.shape[1] - size)

    def window(row: Array, start: Array) -> Array:
        return jax.lax.dynamic_slice(state.text, (row, start), (1, size))[0]

    return Recent(jax.vmap(window)(jnp.where(row == NO_ROW, 0, row), start), length - start)
