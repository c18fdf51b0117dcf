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
    rows, skipped = paged_tokens.recent_keys(prefixes, tokens)
    skipped = jnp.where(tokens.segment[:entries] >= 0, skipped, RECENT)
    mixed, log_sum_exp = softmaxes.launch(
        _program,
        NAME,
        entries * kv_heads,
        out_type=[
            jax.ShapeDtypeStruct((entries, kv_heads, 1, group, head_dim), DTYPE),
            jax.ShapeDtypeStruct((entries, kv_heads, 1, ROWS), jnp.float32),
        ],
        scratch_types={
            "queries": softmaxes.operand(ROWS, head_dim),
            "block": softmaxes.operand(2, KEYS_PER_BLOCK, head_dim),
            "weights": softmaxes.operand(ROWS, KEYS_PER_BLOCK),
            "staged": plgpu.SMEM((RECENT + KEYS_PER_BLOCK, head_dim), DTYPE),
            "arrived": plgpu.Barrier(num_arrivals=2 * RECENT),
        },
    )(inputs, rows, skipped)
    return Parts(mixed, log_sum_exp[..., :group])


def bytes_moved(result: tuple[int, ...], tokens: int) -> int:
    """The traffic of a call whose first result has this shape, with `tokens` entries in use."""
    entries, kv_heads, _, group, head_dim = result
    vectors, numbers = ROWS + 2 * RECENT + group, 1 + RECENT + ROWS
    return kv_heads * (4 * entries + tokens * (2 * head_dim * vectors + 4 * numbers))


def _program(
    inputs: Inputs,
    rows: Any,
    skipped_keys: Any,
    mixed: Any,
    log_sum_exp: Any,
    *,
    queries: Any,
    block: Any,
    weights: Any,
    staged: Any,
    arrived: Any,
) -> None:
    _, kv_heads, _, group, head_dim = mixed.shape
    entry, head = softmaxes.program_index(kv_heads)
    skipped = skipped_keys[entry]

    @pl.when(skipped < RECENT)
    def attend_token() -> None:
        first_row = inputs.first_row[0]

        # A copy cannot write a single row in `wgmma`'s order, so the rows pass through registers.
        @pl.loop(0, RECENT)
        def fetch(key: Array) -> None:
            at = (pl.ds(first_row + rows[entry, key], 1), pl.ds(head * head_dim, head_dim))
            for half, pool in enumerate(inputs.pool):
                target = staged.at[pl.ds(half * RECENT + key, 1)]
                plgpu.copy_gmem_to_smem(pool.at[at], target, arrived)

        queries[...] = softmaxes.load(inputs.queries.at[head, pl.ds(entry * group, ROWS)])
        plgpu.barrier_wait(arrived)
        for half in range(2):
            vectors = softmaxes.load(staged.at[pl.ds(half * RECENT, KEYS_PER_BLOCK)])
            block[half] = jnp.where(softmaxes.iota(vectors.shape, 0) < RECENT, vectors, 0)
        plgpu.commit_smem()

        key = softmaxes.iota((ROWS, KEYS_PER_BLOCK), 1)
        visible = (key >= skipped) & (key < RECENT)
        softmax = softmaxes.empty(head_dim)
        softmax = softmaxes.add_block(softmax, queries, block.at[0], block.at[1], weights, visible)
        softmaxes.finish(softmax, staged.at[pl.ds(0, ROWS)], log_sum_exp.at[entry, head, 0])
        plgpu.copy_smem_to_gmem(staged.at[pl.ds(0, group)], mixed.at[entry, head, 0])
        plgpu.wait_smem_to_gmem(0)
