"""Measures a model's AR loss in one causal pass, and its tokens per step by decoding.

Both run on the mesh in use, if there is one, with the weights where they are.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tidar_jax import hosts
from tidar_jax.data.packing import empty_row
from tidar_jax.decoding.guidance import Guidance
from tidar_jax.decoding.settings import LayoutName, Plan, Settings
from tidar_jax.decoding.tokens import Steps, run_to_end
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.planning.plans import Plans
from tidar_jax.engine.running.shapes import bucket
from tidar_jax.model import layout as layouts
from tidar_jax.model import sharding
from tidar_jax.model.params import Params
from tidar_jax.progress import progress
from tidar_jax.text.repetition import repetition
from tidar_jax.training.config.schema import EvalSection
from tidar_jax.training.config.stages import Loss
from tidar_jax.training.evaluation.acceptance import Verified, acceptance_scores
from tidar_jax.training.evaluation.held_out import HeldOut
from tidar_jax.training.evaluation.results import FORMAT_VERSION
from tidar_jax.training.objectives.objective import LossTerms
from tidar_jax.training.objectives.targets import Batch, Targets, is_scored_ahead

LOOKUP_DRAFT_LEN = 4
"""The K of a model that has no drafter, and so drafts by prompt lookup alone."""
SCORES = ("ar_loss", "perplexity", "tokens_per_step", "repetition", "acceptance")


def evaluate(
    params: Params,
    held_out: HeldOut,
    settings: EvalSection,
    draft_len: int | None,
    loss_chunk: int = 1024,
) -> dict[str, Any]:
    """Returns the `SCORES` that the data supports, and each prompt's counts for comparing runs."""
    result: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if rows := held_out.rows:
        total, count = 0.0, 0
        for part in _batches(rows, empty_row(len(rows[0]["tokens"])), settings, "Scoring"):
            batch = {name: np.stack([row[name] for row in part]) for name in part[0]}
            loss, scored = hosts.fetch(_ar_loss(params, batch, loss_chunk))
            total, count = total + float(loss), count + int(scored)
        ar_loss = total / count
        result |= {"scored_tokens": count, "ar_loss": ar_loss}
        result["perplexity"] = math.exp(min(ar_loss, 700))
    if held_out.prompts:
        plan = served_plan(params, settings.layout, draft_len)
        result |= _decoding_scores(params, held_out.prompts, settings, plan)
    return result


def served_plan(params: Params, layout: LayoutName | None, draft_len: int | None) -> Plan:
    """The layout that the engine chooses for a request with these options. The engine would also
    vary K with its timings, so here K is the trained one unless it is given."""
    can_draft = params.drafter.is_learned
    plans = Plans(Model(params, None, can_draft, compute_path="", fingerprint=""))
    chosen = plans.policy_for(DecodeOptions(layout=layout, draft_len=draft_len)).plan
    usual_len = params.drafter.draft_len if can_draft else LOOKUP_DRAFT_LEN
    return Plan(draft_len or usual_len, chosen.layout)


def _decoding_scores(
    params: Params, prompts: list[list[int]], settings: EvalSection, plan: Plan
) -> dict[str, Any]:
    replies, steps_by_prompt, verified = list[list[int]](), [], []
    for part in _batches(sorted(prompts, key=len), [], settings, "Decoding"):
        lengths = np.array([len(prompt) for prompt in part], np.int32)
        padded = np.zeros((len(part), bucket(int(lengths.max()))), np.int32)
        for row, prompt in enumerate(part):
            padded[row, : len(prompt)] = prompt
        sampling = Settings.create(len(part), temperature=settings.temperature, seed=len(replies))
        decoded = _decode(params, padded, lengths, sampling, settings.max_new_tokens, plan)
        texts, step_counts, records = hosts.fetch(decoded)
        for row in np.flatnonzero(lengths).tolist():
            record = Steps(*(field[row] for field in records))
            reply = texts[row, lengths[row] :][: record.counts.sum()]
            replies.append(reply.tolist())
            steps_by_prompt.append(int(step_counts[row]))
            verified.append(_after_the_prefill(record, reply))

    if not any(steps_by_prompt):  # each reply ended with the token from its prefill
        return {}
    tokens_by_prompt = [int(steps.counts.sum()) for steps in verified]
    return {
        "layout": plan.layout,
        "draft_len": plan.draft_len,
        "max_new_tokens": settings.max_new_tokens,
        "tokens_per_step": sum(tokens_by_prompt) / sum(steps_by_prompt),
        "repetition": float(np.mean([repetition(reply) for reply in replies])),
        "temperature": settings.temperature,
        **acceptance_scores(Verified(*map(np.concatenate, zip(*verified, strict=True)))),
        "prompts_digest": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(),
        "tokens_by_prompt": tokens_by_prompt,
        "steps_by_prompt": steps_by_prompt,
    }


def _after_the_prefill(record: Steps, reply: np.ndarray) -> Verified:
    """One row's steps that added tokens, except the first, which finished its prefill."""
    kept, size = np.flatnonzero(record.counts)[1:], record.drafts.shape[1]
    starts = np.cumsum(record.counts) - record.counts
    added = np.pad(reply, (0, size))[starts[kept, None] + np.arange(size)]
    per_draft = (record.drafts, record.parents, record.from_masks, record.from_lookup)
    counts, *fields = (np.asarray(field)[kept] for field in (record.counts, *per_draft))
    return Verified(counts, added, *fields)


def _batches(items: Sequence[Any], filler: Any, settings: EvalSection, title: str) -> Iterator[Any]:
    size = min(settings.batch_size, len(items))
    size += -size % sharding.batch_shards()
    for start in progress(range(0, len(items), size), title, None, leave=False):
        part = list(items[start : start + size])
        yield part + [filler] * (size - len(part))


@jax.jit(static_argnames="chunk")
def _ar_loss(params: Params, batch: Batch, chunk: int) -> tuple[Array, Array]:
    counts = is_scored_ahead(batch, 1)
    targets = Targets(counts.astype(jnp.float32), None, routing_weight=jnp.zeros(counts.shape))
    final = params.forward(batch["tokens"], layouts.packed(batch["document"])).hidden
    return LossTerms(params, batch, targets, Loss(ar=1), chunk).next_tokens(final)[0], counts.sum()


@jax.jit(static_argnames=("output_len", "plan"))
def _decode(
    params: Params, tokens: Array, lengths: Array, settings: Settings, output_len: int, plan: Plan
) -> tuple[Array, Array, Steps]:
    """Returns each row's text, its step count as `decode` reports it, and its verification steps.

    The count includes each separate pass of masks that goes through all the layers.
    """
    unguided = Guidance.off(len(lengths))
    state, steps = run_to_end(params, (tokens, lengths), settings, unguided, output_len, plan)
    return state.text, state.rows.steps, jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
