"""Drafts from a DFlash drafter: a block of the anchor and masks, through layers of its own."""

from tidar_jax.decoding.sources.masks import Masks, anchor_of, run_block
from tidar_jax.decoding.sources.source import Drafting
from tidar_jax.decoding.state import DecodeState, take
from tidar_jax.model.cache.spec import ATTENTION
from tidar_jax.model.dflash import STORE
from tidar_jax.model.params import Params


def prepare(params: Params, state: DecodeState, drafting: Drafting) -> tuple[DecodeState, Masks]:
    """Every pass of the backbone has filled the drafter's pages, so it needs no state from one."""
    chosen, rows, recent, plan = drafting
    cache = state.cache_of(chosen, rows.length).as_attention(STORE)
    unused = take(state.draft_states, chosen, 1)[:, 0]
    block, pool = run_block(params, cache, unused, anchor_of(recent), plan.masks(params.drafting))
    return state.replace(pool=state.pool | {STORE: pool[ATTENTION]}), Masks(
        params, rows, block[:, 1:]
    )
