"""A batch's loss under each recipe: one forward pass, then the vocabulary in chunks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tidar_jax.model import layout as layouts
from tidar_jax.model import sharding
from tidar_jax.model.cache import StoredStates
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import read_out
from tidar_jax.training.config.stages import Loss
from tidar_jax.training.objectives.balancing import balancing_metrics
from tidar_jax.training.objectives.chunks import Scored, in_chunks
from tidar_jax.training.objectives.losses import Metrics, cross_entropy, mask_losses
from tidar_jax.training.objectives.targets import Batch, Blocks, Targets, at

Objective = Callable[[Params, Batch, Targets, Loss, int], Scored]
"""The last argument is the number of tokens whose logits a device holds at once."""


def joint_loss(params: Params, batch: Batch, targets: Targets, loss: Loss, chunk: int) -> Scored:
    """Clean tokens and, if the loss has a term for them, masks, in one pass."""
    tokens, blocks, (rows, seq_len) = batch["tokens"], targets.blocks, batch["tokens"].shape
    layout, inputs = layouts.packed(batch["document"]), tokens
    if blocks:
        layout = layouts.add_blocks(layout, blocks.origin, blocks.target.shape[2], blocks.stride)
        layout = layout.replace(masked=~blocks.revealed.reshape(rows, -1))
        inputs = jnp.hstack([tokens, at(tokens, blocks.target).reshape(rows, -1)])
    output = params.forward(inputs, layout)
    clean, masks = jnp.split(output.hidden, [seq_len], axis=1)

    total, metrics = jnp.zeros(()), Metrics()
    if blocks:
        total, metrics = _score_masks(params, tokens, clean, masks, blocks, loss, chunk)
    if loss.ar:

        def score(readout: Any, states: Array, facts: Any) -> Scored:
            next_token, weight = facts
            value = (cross_entropy(read_out(states, readout), next_token) * weight).sum()
            return loss.ar * value, {"ar": value}

        facts = (jnp.roll(tokens, -1, axis=1), targets.next_weight)
        ar, more = in_chunks(score, params.readout, clean, facts, _places(chunk, rows))
        total, metrics = total + ar, metrics | more
    if output.routing:
        metrics |= balancing_metrics(output.routing, targets.routing_weight)
        total += loss.balance * metrics["balance"]
    return total, metrics


def drafter_loss(params: Params, batch: Batch, targets: Targets, loss: Loss, chunk: int) -> Scored:
    """Masks alone, against the backbone's states, which stand in for its cache."""
    tokens, blocks, dtype = batch["tokens"], targets.blocks, params.module.dtype
    assert blocks is not None
    read = (batch["document"] > 0).sum(1) - 1  # no mask sees an answer's last token
    if "entry" in batch:
        entry, final, keys_values = (batch[name] for name in ("entry", "final", "keys_values"))
    else:
        text = layouts.packed((jnp.arange(tokens.shape[1]) < read[:, None]).astype(jnp.int32))
        entry, final, keys_values = jax.lax.stop_gradient(params.states(tokens, text))
    layout = layouts.blocks_alone(blocks.origin, blocks.target.shape[2])
    no_tokens, stored = jnp.zeros_like(layout.position), StoredStates(keys_values, read)
    masks = params.forward(no_tokens, layout, stored, entry.astype(dtype)).hidden
    return _score_masks(params, tokens, final.astype(dtype), masks, blocks, loss, chunk)


def _score_masks(
    params: Params,
    tokens: Array,
    clean: Array,
    masks: Array,
    blocks: Blocks,
    loss: Loss,
    chunk: int,
) -> Scored:
    """Compares each mask's final state with its teacher's: the clean token before its target."""

    def score(readout: Any, students: Array, facts: Any) -> Scored:
        teachers, target, weight, agreement_weight = facts
        p, q = read_out(teachers, readout), read_out(students, readout)
        metrics = mask_losses(p, q, target, weight, agreement_weight, loss)
        terms = [share * metrics[name] for name, share in loss.mask_terms.items()]
        return jnp.stack(terms).sum(), metrics

    rows, _, slots = shape = blocks.target.shape
    students = params.draft_states(masks.reshape(*shape, -1), at(tokens, blocks.target - 1))
    vocabulary = params.draft_vocabulary
    column = jnp.full(params.config.vocab_size, -1).at[vocabulary].set(jnp.arange(len(vocabulary)))
    teachers, target = at(clean, blocks.target - 1), column[at(tokens, blocks.target)]
    facts = (teachers, target, blocks.weight, blocks.agreement_weight)
    return in_chunks(score, params.draft_readout, students, facts, _places(chunk, rows * slots))


def _places(chunk: int, tokens_a_place: int) -> int:
    return max(chunk * sharding.batch_shards() // tokens_a_place, 1)


OBJECTIVES: dict[str, Objective] = {"joint": joint_loss, "drafter": drafter_loss}
