"""A batch's loss under each recipe: where the blocks go, and what each mask must predict.

The recipes differ by one offset, `shift`. For a block that follows the clean token at s - 1:

                masks at        targets             teachers
    joint       s ... s+K-1     s ... s+K-1         the clean token before each target
    drafter     s ... s+K-2     s+1 ... s+K-1       the same
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache, LayerCache
from tidar_jax.model.params import Params
from tidar_jax.training.config import Stage
from tidar_jax.training.losses import Metrics, cross_entropy, mask_losses, weighted_mean

Batch = dict[str, Array]
"""`tokens`, `document` and `scored`, as in `data.packing`; for a drafter, also stored states."""


def joint_metrics(params: Params, batch: Batch, stage: Stage, key: Array) -> Metrics:
    """Clean tokens and, if the loss has a term for them, masks, in one pass."""
    tokens, seq_len = batch["tokens"], batch["tokens"].shape[1]
    layout = layouts.packed(batch["document"])
    if stage.loss.mask_terms:
        origins, targets, counts = place_blocks(params, batch, stage, key)
        layout = layouts.add_blocks(layout, origins, targets.shape[2])
    hidden = params.forward(jnp.pad(tokens, ((0, 0), (0, layout.drafting_len))), layout).hidden
    logits = params.logits(hidden[:, :seq_len])

    metrics = {}
    if stage.loss.ar:
        next_token, next_counts = jnp.roll(tokens, -1, axis=1), _counts_after(batch, 1)
        metrics["ar"] = weighted_mean(cross_entropy(logits, next_token), next_counts)
    if stage.loss.mask_terms:
        masks = hidden[:, seq_len:].reshape(*targets.shape, -1)
        teacher = _at(logits, targets - 1)
        student = params.draft_logits(masks, _at(tokens, targets - 1))
        metrics |= mask_losses(teacher, student, _at(tokens, targets), counts, stage.loss)
    return metrics


def drafter_metrics(params: Params, batch: Batch, stage: Stage, key: Array) -> Metrics:
    """Masks alone, against the backbone's stored states, which stand in for its cache."""
    tokens, dtype = batch["tokens"], params.module.dtype
    origins, targets, counts = place_blocks(params, batch, stage, key)
    layout = layouts.blocks_alone(origins, targets.shape[2])

    room = ((0, 0), (0, layout.drafting_len), (0, 0), (0, 0))
    stored = [
        LayerCache(*(jnp.pad(half.astype(dtype), room) for half in layer))
        for layer in jnp.moveaxis(batch["keys_values"], 0, 2)
    ]
    skipped = [None] * params.drafting.entry_layer
    cache = Cache((*skipped, *stored), jnp.full(len(tokens), tokens.shape[1], jnp.int32))
    no_tokens = jnp.zeros_like(layout.position)
    masks = params.forward(no_tokens, layout, cache, batch["entry"].astype(dtype)).hidden

    teacher = params.shortlist_logits(_at(batch["final"], targets - 1).astype(dtype))
    student = params.draft_logits(masks.reshape(*targets.shape, -1), _at(tokens, targets - 1))
    vocabulary = params.draft_vocabulary
    column = jnp.full(params.config.vocab_size, -1).at[vocabulary].set(jnp.arange(len(vocabulary)))
    return mask_losses(teacher, student, column[_at(tokens, targets)], counts, stage.loss)


def place_blocks(
    params: Params, batch: Batch, stage: Stage, key: Array
) -> tuple[
    Int[Array, "batch blocks"], Int[Array, "batch blocks slots"], Bool[Array, "batch blocks slots"]
]:
    """Each block's origin, each mask's target as an index into the row, and whether it counts."""
    drafting, (rows, seq_len) = params.drafting, batch["tokens"].shape
    first_target = 1 + drafting.shift
    if stage.blocks is None:
        grid = jnp.arange(0, seq_len, drafting.draft_len)
        origins = jnp.broadcast_to(grid, (rows, len(grid)))
    else:
        useful = _counts_after(batch, first_target)
        lottery = jnp.where(useful, jax.random.uniform(key, useful.shape), -1)
        _, origins = jax.lax.top_k(lottery, min(stage.blocks, seq_len))
    distances = range(first_target, first_target + drafting.block_len(drafting.draft_len))
    counts = jnp.stack([_at(_counts_after(batch, d), origins) for d in distances], axis=-1)
    return origins, jnp.minimum(origins[..., None] + jnp.array(distances), seq_len - 1), counts


def _counts_after(batch: Batch, distance: int) -> Bool[Array, "batch tokens"]:
    """Whether the token this far ahead is scored, and in the same document."""
    document, seq_len = batch["document"], batch["document"].shape[1]
    same_document = jnp.roll(document, -distance, axis=1) == document
    in_row = jnp.arange(seq_len) + distance < seq_len
    return in_row & same_document & jnp.roll(batch["scored"], -distance, axis=1)


def _at(values: Array, index: Array) -> Array:
    """`values[row, index[row]]` for each row."""
    return jax.vmap(lambda row, at: row[at])(values, index)
