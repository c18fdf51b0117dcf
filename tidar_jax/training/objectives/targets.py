"""A batch's targets: where its blocks go, what each mask must predict, and with what weight.

The recipes differ by one offset, `shift`. For a block that follows the real token at s - 1:

                masks at        targets             teachers
    joint       s ... s+K-1     s ... s+K-1         the real token before each target
    drafter     s ... s+K-2     s+1 ... s+K-1       the same

Weights sum to 1 over the whole batch. So its loss is the plain sum of the losses of its parts, be
they devices, microbatches or chunks, and each token counts the same wherever it falls.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.model.drafter import Drafter
from tidar_jax.training.config.stages import Stage

Batch = dict[str, Array]
"""`tokens`, `document` and `scored`, as in `data.packing`; for a drafter, also stored states."""


class Blocks(struct.PyTreeNode):
    origin: Int[Array, "batch blocks"]
    target: Int[Array, "batch blocks slots"]
    """An index into the row."""
    revealed: Bool[Array, "batch blocks slots"]
    weight: Float[Array, "batch blocks slots"]
    agreement_weight: Float[Array, "batch blocks slots"]
    """Sums to 1 for each slot, over the blocks that reveal no token. Those match decoding."""
    stride: int | None = struct.field(pytree_node=False)


class Targets(struct.PyTreeNode):
    next_weight: Float[Array, "batch tokens"]
    """The weight of each real token's prediction of the next."""
    blocks: Blocks | None
    routing_weight: Float[Array, "batch tokens"]
    """The weight of each real token in the balancing loss: the same for all but padding."""


def choose_targets(batch: Batch, drafter: Drafter, stage: Stage, key: Array) -> Targets:
    blocks = place_blocks(batch, drafter, stage, key) if stage.loss.mask_terms else None
    next_weight = _normalised(is_scored_ahead(batch, 1))
    return Targets(next_weight, blocks, _normalised(batch["document"] > 0))


def place_blocks(batch: Batch, drafter: Drafter, stage: Stage, key: Array) -> Blocks:
    rows, seq_len = batch["tokens"].shape
    place_key, reveal_key = jax.random.split(key)
    slots = range(drafter.block_len(drafter.draft_len))
    distances = [1 + drafter.shift + slot for slot in slots]
    if stage.blocks is None:
        grid = jnp.arange(0, seq_len, drafter.draft_len)
        origin = jnp.broadcast_to(grid, (rows, len(grid)))
    else:
        useful = is_scored_ahead(batch, distances[0])
        priority = jnp.where(useful, jax.random.uniform(place_key, useful.shape), -1)
        _, origin = jax.lax.top_k(priority, min(stage.blocks, seq_len))

    scored = jnp.stack([at(is_scored_ahead(batch, d), origin) for d in distances], axis=-1)
    revealed = scored & _reveal(reveal_key, scored.shape, stage.reveal)
    return Blocks(
        origin=origin,
        target=jnp.minimum(origin[..., None] + jnp.array(distances), seq_len - 1),
        revealed=revealed,
        weight=_normalised((scored & ~revealed) * stage.loss.slot_decay ** jnp.array(slots)),
        agreement_weight=_normalised(scored & ~revealed.any(-1, keepdims=True), axis=(0, 1)),
        stride=None if stage.blocks else drafter.draft_len,
    )


def is_scored_ahead(batch: Batch, distance: int) -> Bool[Array, "batch tokens"]:
    """Whether the token this far ahead is scored, and in the same document."""
    document, seq_len = batch["document"], batch["document"].shape[1]
    same_document = jnp.roll(document, -distance, axis=1) == document
    in_row = jnp.arange(seq_len) + distance < seq_len
    return in_row & same_document & jnp.roll(batch["scored"], -distance, axis=1)


def at(values: Array, index: Array) -> Array:
    """`values[row, index[row]]` for each row."""
    return jax.vmap(lambda row, where: row[where])(values, index)


def _reveal(key: Array, shape: tuple[int, ...], share: float) -> Bool[Array, "batch blocks slots"]:
    """A `share` of the blocks each reveal from 1 to all but one of their slots, at random."""
    if not share:
        return jnp.zeros(shape, bool)
    block_key, count_key, slot_key = jax.random.split(key, 3)
    chosen = jax.random.bernoulli(block_key, share, (*shape[:2], 1))
    count = jax.random.randint(count_key, chosen.shape, 1, shape[2])
    return chosen & (jnp.argsort(jax.random.uniform(slot_key, shape)) < count)


def _normalised(weights: Array, axis: tuple[int, ...] | None = None) -> Array:
    """All zero, and not NaN, when nothing has weight."""
    return weights / jnp.maximum(weights.sum(axis, dtype=jnp.float32, keepdims=True), 1e-9)
