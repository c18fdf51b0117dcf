"""The terms of a batch's loss. A kind of drafter runs its training pass, and adds up the terms that
apply to it. Each term goes through the vocabulary in chunks, to bound the memory of the logits."""

from collections.abc import Callable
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
from tidar_jax.training.objectives.chunks import Score, Scored, in_chunks, trained_logits
from tidar_jax.training.objectives.losses import (
    Metrics,
    confidence_loss,
    cross_entropy,
    mask_losses,
)
from tidar_jax.training.objectives.targets import Batch, Blocks, Targets, at

FinalStates = Float[Array, "batch tokens width"]
Extend = Callable[[Array, Array, Array, Any], tuple[Array, Array]]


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

    def previous_tokens(self) -> Int[Array, "batch blocks slots"]:
        """The token just before each slot's target."""
        assert self.blocks is not None
        return at(self.batch["tokens"], self.blocks.target - 1)

    def backbone_states(self) -> tuple[Array, Array, StoredStates]:
        """A frozen backbone's entry states, final states, and keys and values. They are computed
        here unless the batch brings them."""
        batch, tokens, dtype = self.batch, self.batch["tokens"], self.params.module.dtype
        length, text = self._text()
        if "entry" in batch:
            entry, final, keys_values = (batch[name] for name in ("entry", "final", "keys_values"))
        else:
            entry, final, keys_values = jax.lax.stop_gradient(self.params.states(tokens, text))
        return entry.astype(dtype), final.astype(dtype), StoredStates(keys_values, length)

    def tapped_states(self) -> tuple[Float[Array, "layers batch tokens width"], FinalStates]:
        """The same for the outputs of the drafter's `tapped_layers`, and the final states."""
        batch, dtype = self.batch, self.params.module.dtype
        if "tapped" not in batch:
            output = self.params.forward(batch["tokens"], self._text()[1])
            return jax.lax.stop_gradient((output.tapped, output.hidden))
        tapped = batch["tapped"].reshape(*batch["tokens"].shape, -1, self.params.config.width)
        return jnp.moveaxis(tapped, 2, 0).astype(dtype), batch["final"].astype(dtype)

    def _text(self) -> tuple[Array, layouts.Layout]:
        document = self.batch["document"]
        length = (document > 0).sum(1) - 1  # no draft reads an example's last token
        is_read = jnp.arange(document.shape[1]) < length[:, None]
        return length, layouts.packed(is_read.astype(jnp.int32))

    def drafts(self, final: FinalStates, slots: Array) -> Scored:
        """Compares the state of each block's `slots` with its teacher: the `final` state of the
        real token just before the slot's target."""
        if not self.blocks:
            return self.total()
        slots = slots.reshape(*self.blocks.target.shape, -1)
        return self.compare(final, self.params.draft_states(slots, self.previous_tokens()))

    def compare(
        self, final: FinalStates, students: Array, confidence: Array | None = None
    ) -> Scored:
        """The same as `drafts`, given the inputs of `Params.draft_logits`, and perhaps the logit of
        each draft's acceptance."""
        params, blocks, rank = self.params, self.blocks, self.params.drafter.bias_rank
        assert blocks is not None
        width, shares = params.config.width, self.loss.mask_terms
        if confidence is not None and self.loss.confidence:  # chunks have one array with a gradient
            students = jnp.concatenate([students, confidence[..., None].astype(students.dtype)], -1)
            shares = shares | {"confidence": self.loss.confidence}

        def score(readouts: Any, students: Array, facts: Any) -> Scored:
            teachers, target, weight, agreement_weight = facts
            p, q = self._logits(teachers, students, readouts[0])
            if rank:
                q += trained_logits(students[..., width : width + rank], readouts[1])
            metrics = mask_losses(p, q, target, weight, agreement_weight, self.loss)
            if "confidence" in shares:
                logits = students[..., -1].astype(jnp.float32)
                metrics["confidence"] = (confidence_loss(logits, p, q, target) * weight).sum()
            return _weighted(metrics, shares)

        bias = (params.drafter.bias_readout(params.weights),) if rank else ()
        vocabulary = params.draft_vocabulary
        column = jnp.full(params.config.vocab_size, -1)
        column = column.at[vocabulary].set(jnp.arange(len(vocabulary)))
        facts = self._facts(final, column[self.target_tokens()])
        return self._in_chunks(score, (params.draft_readout, *bias), students, facts)

    def compare_extended(
        self, final: FinalStates, students: Array, extend: Extend, labels: Any, target: Array
    ) -> Scored:
        """The same as `compare`, for a drafter whose logits cover more than its vocabulary.

        `extend(p, q, rest, labels)` returns the teacher's and the student's longer logits for some
        blocks. `rest` is what follows the state in `students`. `target` is a place in those logits.
        """

        def score(readout: Any, students: Array, facts: Any) -> Scored:
            teachers, target, weight, agreement_weight, labels = facts
            rest = students[..., self.params.config.width :]
            p, q = extend(*self._logits(teachers, students, readout), rest, labels)
            metrics = mask_losses(p, q, target, weight, agreement_weight, self.loss)
            return _weighted(metrics, self.loss.mask_terms)

        facts = (*self._facts(final, target), labels)
        return self._in_chunks(score, self.params.draft_readout, students, facts)

    def _logits(self, teachers: Array, students: Array, readout: Any) -> tuple[Array, Array]:
        config = self.params.config
        p, q = to_logits(teachers, readout), trained_logits(students[..., : config.width], readout)
        return soft_cap(p, config.logit_cap), soft_cap(q, self.params.draft_logit_cap)

    def _facts(self, final: FinalStates, target: Array) -> tuple[Array, ...]:
        assert self.blocks is not None
        teachers = at(final, self.blocks.target - 1)
        return teachers, target, self.blocks.weight, self.blocks.agreement_weight

    def _in_chunks(self, score: Score, readout: Any, students: Array, facts: Any) -> Scored:
        rows, _, block_len, _ = students.shape
        is_sharded = not self.params.drafter.shortlist_size  # every device has the whole shortlist
        size = self._chunk_len(rows * block_len)
        return in_chunks(score, readout, students, facts, size, is_sharded)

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


def _weighted(metrics: Metrics, shares: dict[str, float]) -> Scored:
    return jnp.stack([share * metrics[name] for name, share in shares.items()]).sum(), metrics
