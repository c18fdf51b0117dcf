"""The H100's kernel for a real token's last RECENT keys, of which some may be drafts.

A program takes one token and one KV head. It copies those keys from the pages one by one, in the
order of the text, so the sum is the same wherever a tree of drafts has put them.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from tidar_jax.kernels import paged_tokens
from tidar_jax.kernels.gpu import attention_softmax as softmaxes
from tidar_jax.kernels.gpu.attention_blocks import Inputs, Parts
from tidar_jax.kernels.gpu.attention_softmax import DTYPE, KEYS_PER_BLOCK, ROWS
from tidar_jax.kernels.paged_tokens import RECENT, Prefixes, Tokens

NAME = "paged_attention_recent"


def attend(inputs: Inputs, prefixes: Prefixes, tokens: Tokens, group: int) -> Parts:
    (kv_heads, _, head_dim), entries = inputs.queries.shape, tokens.real_len
    slices = softmaxes.slices_of(head_dim)
    kv_heads, value_dim = kv_heads * slices, head_dim // slices
    rows, skipped = paged_tokens.recent_keys(prefixes, tokens)
    skipped = jnp.where(tokens.segment[:entries] >= 0, skipped, RECENT)
    mixed, log_sum_exp = softmaxes.launch(
        _program,
        NAME,
        slices,
        entries * kv_heads,
        out_type=[
            jax.ShapeDtypeStruct((entries, kv_heads, 1, group, value_dim), DTYPE),
            jax.ShapeDtypeStruct((entries, kv_heads, 1, ROWS), jnp.float32),
        ],
        scratch_types={
            "queries": softmaxes.operand(ROWS, head_dim),
            "keys": softmaxes.operand(KEYS_PER_BLOCK, head_dim),
            "values": softmaxes.operand(KEYS_PER_BLOCK, value_dim),
            "weights": softmaxes.operand(ROWS, KEYS_PER_BLOCK),
            "staged": plgpu.SMEM((slices * RECENT + KEYS_PER_BLOCK, value_dim), DTYPE),
            "arrived": plgpu.Barrier(num_arrivals=(slices + 1) * RECENT),
        },
    )(inputs, rows, skipped)
    return Parts(mixed, log_sum_exp[..., :group])


def bytes_moved(result: tuple[int, ...], slices: int, tokens: int) -> int:
    """The traffic of a call whose first result has this shape, with `tokens` entries in use."""
    entries, kv_heads, _, group, value_dim = result
    vectors, numbers = slices * (ROWS + RECENT) + RECENT + group, 1 + RECENT + ROWS
    return kv_heads * (4 * entries + tokens * (2 * value_dim * vectors + 4 * numbers))


def _program(
    inputs: Inputs,
    rows: Any,
    skipped_keys: Any,
    mixed: Any,
    log_sum_exp: Any,
    *,
    queries: Any,
    keys: Any,
    values: Any,
    weights: Any,
    staged: Any,
    arrived: Any,
) -> None:
    _, kv_heads, _, group, value_dim = mixed.shape
    entry, head = softmaxes.program_index(kv_heads)
    slices = keys.shape[1] // value_dim
    key_head = jax.lax.div(head, slices)
    # Each has the width of the values: where it is in the pool, and where it goes.
    sources = [(inputs.pool[0], key_head * slices + at) for at in range(slices)]
    targets = [keys.at[:, pl.ds(at * value_dim, value_dim)] for at in range(slices)]
    sources, targets = [*sources, (inputs.pool[1], head)], [*targets, values]
    skipped = skipped_keys[entry]

    @pl.when(skipped < RECENT)
    def attend_token() -> None:
        first_row = inputs.first_row[0]

        # A copy cannot write a single row in `wgmma`'s order, so the rows pass through registers.
        @pl.loop(0, RECENT)
        def fetch(key: Array) -> None:
            row = pl.ds(first_row + rows[entry, key], 1)
            for at, (pool, column) in enumerate(sources):
                source = pool.at[row, pl.ds(column * value_dim, value_dim)]
                plgpu.copy_gmem_to_smem(source, staged.at[pl.ds(at * RECENT + key, 1)], arrived)

        queries[...] = softmaxes.load(inputs.queries.at[key_head, pl.ds(entry * group, ROWS)])
        plgpu.barrier_wait(arrived)
        for at, target in enumerate(targets):
            vectors = softmaxes.load(staged.at[pl.ds(at * RECENT, KEYS_PER_BLOCK)])
            target[...] = jnp.where(softmaxes.iota(vectors.shape, 0) < RECENT, vectors, 0)
        plgpu.commit_smem()

        key = softmaxes.iota((ROWS, KEYS_PER_BLOCK), 1)
        visible = (key >= skipped) & (key < RECENT)
        softmax = softmaxes.empty(value_dim)
        softmax = softmaxes.add_block(softmax, queries, keys, values, weights, visible)
        softmaxes.finish(softmax, staged.at[pl.ds(0, ROWS)], log_sum_exp.at[entry, head, 0])
        plgpu.copy_smem_to_gmem(staged.at[pl.ds(0, group)], mixed.at[entry, head, 0])
        plgpu.wait_smem_to_gmem(0)
