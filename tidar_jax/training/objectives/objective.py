"""The terms of a batch's loss. A kind of drafter runs its training pass, and adds up the terms that
apply to it. Each term goes through the vocabulary in chunks, to bound the memory of the logits."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax.model import layout as layouts
from tidar_jax.model import sharding
from tidar_jax.model.cache import StoredStates
from tidar_jax.model.params import Params
from tidar_jax.model.parts.part import Routing
from tidar_jax.model.transformer import soft_cap, to_logits
from tidar_jax.training.config.stages import Loss
from tidar_jax.training.objectives.balancing import balancing_metrics
from tidar_jax.training.objectives.chunks import Scored, in_chunks, trained_logits
from tidar_jax.training.objectives.losses import Metrics, cross_entropy, mask_losses
from tidar_jax.training.objectives.targets import Batch, Blocks, Targets, at

FinalStates = Float[Array, "batch tokens width"]


def batch_loss(params: Params, batch: Batch, targets: Targets, loss: Loss, chunk: int) -> Scored:
    """`chunk` is the number of tokens whose logits a device holds at once."""
    return params.drafter.loss(params, LossTerms(params, batch, targets, loss, chunk))


@dataclass(frozen=True)
class LossTerms:
    """Each term is returned with its metrics, and is already weighted as the stage's loss says."""

    params: Params
    batch: Batch
    targets: Targets
    loss: Loss
    chunk: int

    @property
    def blocks(self) -> Blocks | None:
        """The blocks to draft, or None if the stage's loss has no term for drafts."""
        return self.targets.blocks

    def target_tokens(self) -> Int[Array, "batch blocks slots"]:
        assert self.blocks is not None
        return at(self.batch["tokens"], self.blocks.target)

    def backbone_states(self) -> tuple[Array, Array, StoredStates]:
        """A frozen backbone's entry states, final states, and keys and values. They are computed
        here unless the batch brings them."""
        batch, tokens, dtype = self.batch, self.batch["tokens"], self.params.module.dtype
        length = (batch["document"] > 0).sum(1) - 1  # no draft reads an example's last token
        if "entry" in batch:
            entry, final, keys_values = (batch[name] for name in ("entry", "final", "keys_values"))
        else:
            text = layouts.packed((jnp.arange(tokens.shape[1]) < length[:, None]).astype(jnp.int32))
            entry, final, keys_values = jax.lax.stop_gradient(self.params.states(tokens, text))
        return entry.astype(dtype), final.astype(dtype), StoredStates(keys_values, length)

    def drafts(self, final: FinalStates, slots: Array) -> Scored:
        """Compares the state of each block's `slots` with its teacher: the `final` state of the
        real token just before the slot's target."""
        params, tokens, blocks = self.params, self.batch["tokens"], self.blocks
        if not blocks:
            return self.total()

        def score(readout: Any, students: Array, facts: Any) -> Scored:
            teachers, target, weight, agreement_weight = facts
            p, q = to_logits(teachers, readout), trained_logits(students, readout)
            p, q = (soft_cap(logits, params.config.logit_cap) for logits in (p, q))
            metrics = mask_losses(p, q, target, weight, agreement_weight, self.loss)
            terms = [share * metrics[name] for name, share in self.loss.mask_terms.items()]
            return jnp.stack(terms).sum(), metrics

        rows, _, block_len = shape = blocks.target.shape
        students = params.draft_states(slots.reshape(*shape, -1), at(tokens, blocks.target - 1))
        vocabulary = params.draft_vocabulary
        column = jnp.full(params.config.vocab_size, -1)
        column = column.at[vocabulary].set(jnp.arange(len(vocabulary)))
        teachers, target = at(final, blocks.target - 1), column[self.target_tokens()]
        facts = (teachers, target, blocks.weight, blocks.agreement_weight)
        size = self._chunk_len(rows * block_len)
        is_sharded = not params.drafter.shortlist_size  # every device has the whole shortlist
        return in_chunks(score, params.draft_readout, students, facts, size, is_sharded)

    def next_tokens(self, final: FinalStates) -> Scored:
        """The ordinary language-model loss of the real tokens."""
        if not self.loss.ar:
            return self.total()

        def score(readout: Any, states: Array, facts: Any) -> Scored:
            next_token, weight = facts
            logits = soft_cap(trained_logits(states, readout), self.params.config.logit_cap)
            value = (cross_entropy(logits, next_token) * weight).sum()
            return self.loss.ar * value, {"ar": value}

        facts = (jnp.roll(self.batch["tokens"], -1, axis=1), self.targets.next_weight)
        return in_chunks(score, self.params.readout, final, facts, self._chunk_len(len(final)))

    def balance(self, routing: Routing | None) -> Scored:
        """The routers' load-balancing loss, for a mixture of experts."""
        if not routing:
            return self.total()
        metrics = balancing_metrics(routing, self.targets.routing_weight)
        return self.loss.balance * metrics["balance"], metrics

    def total(self, *terms: Scored) -> Scored:
        value, metrics = jnp.zeros(()), Metrics()
        for term, term_metrics in terms:
            value, metrics = value + term, metrics | term_metrics
        return value, metrics

    def _chunk_len(self, tokens_per_position: int) -> int:
        return max(self.chunk * sharding.batch_shards() // tokens_per_position, 1)
