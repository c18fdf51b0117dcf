"""A model's AR loss in one causal pass, and the tokens per step that it really decodes at.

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
from tidar_jax.decoding.settings import Plan, Settings
from tidar_jax.decoding.tokens import run_to_end
from tidar_jax.engine.shapes import bucket
from tidar_jax.model import sharding
from tidar_jax.model.params import Params
from tidar_jax.progress import progress
from tidar_jax.text.repetition import repetition
from tidar_jax.training.config.schema import EvalSection
from tidar_jax.training.config.stages import Loss
from tidar_jax.training.evaluation.held_out import HeldOut
from tidar_jax.training.objectives.objective import joint_loss
from tidar_jax.training.objectives.targets import Batch, Targets, counts_after

FORMAT_VERSION = 1
SCORES = ("ar_loss", "perplexity", "tokens_per_step", "repetition", "acceptance")


def evaluate(
    params: Params,
    held_out: HeldOut,
    settings: EvalSection,
    draft_len: int,
    loss_chunk: int = 1024,
) -> dict[str, Any]:
    """The `SCORES` that the text allows, and each prompt's counts, for comparing runs."""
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
        result |= _decoding_scores(params, held_out.prompts, settings, draft_len)
    return result


def _decoding_scores(
    params: Params, prompts: list[list[int]], settings: EvalSection, draft_len: int
) -> dict[str, Any]:
    replies, tokens_of_step, sources = list[list[int]](), [], []
    for part in _batches(sorted(prompts, key=len), [], settings, "Decoding"):
        lengths = np.array([len(prompt) for prompt in part], np.int32)
        padded = np.zeros((len(part), bucket(int(lengths.max()))), np.int32)
        for row, prompt in enumerate(part):
            padded[row, : len(prompt)] = prompt
        sampling = Settings.create(len(part), temperature=settings.temperature, seed=len(replies))
        decoded = _decode(params, padded, lengths, sampling, settings.max_new_tokens, draft_len)
        for start, tokens, counts, source in zip(lengths, *hosts.fetch(decoded), strict=True):
            if start:
                replies.append(tokens[start : start + counts.sum()].tolist())
                tokens_of_step.append(counts[counts > 0][1:])
                sources.append(source[counts > 0][1:])

    every_step = np.concatenate(tokens_of_step)
    if not len(every_step):  # each reply ended with the token from its prefill
        return {}
    stood = every_step[:, None] > np.arange(1, draft_len)
    from_masks, copied = np.concatenate(sources).swapaxes(0, 1)
    by_source = {
        name: {"drafted": own.mean(0).tolist(), "accepted": (own & stood).mean(0).tolist()}
        for name, own in {"masks": from_masks, "copying": copied}.items()
    }
    return {
        "draft_len": draft_len,
        "max_new_tokens": settings.max_new_tokens,
        "tokens_per_step": float(every_step.mean()),
        "repetition": float(np.mean([repetition(reply) for reply in replies])),
        "temperature": settings.temperature,
        "acceptance": stood.mean(0).tolist(),
        "by_source": by_source,
        "prompts_digest": hashlib.sha256(json.dumps(prompts).encode()).hexdigest(),
        "tokens_by_prompt": [int(steps.sum()) for steps in tokens_of_step],
        "steps_by_prompt": [len(steps) for steps in tokens_of_step],
    }


def _batches(items: Sequence[Any], filler: Any, settings: EvalSection, title: str) -> Iterator[Any]:
    size = min(settings.batch_size, len(items))
    size += -size % sharding.batch_shards()
    for start in progress(range(0, len(items), size), title, None, leave=False):
        part = list(items[start : start + size])
        yield part + [filler] * (size - len(part))


@jax.jit(static_argnames="chunk")
def _ar_loss(params: Params, batch: Batch, chunk: int) -> tuple[Array, Array]:
    counts = counts_after(batch, 1)
    targets = Targets(counts.astype(jnp.float32), None)
    return joint_loss(params, batch, targets, Loss(ar=1), chunk)[0], counts.sum()


@jax.jit(static_argnames=("output_len", "draft_len"))
def _decode(
    params: Params,
    tokens: Array,
    lengths: Array,
    settings: Settings,
    output_len: int,
    draft_len: int,
) -> tuple[Array, ...]:
    """Each row's text, how many tokens each of its steps added, and their drafts' sources."""
    linear = params.drafting.reveals_anchor and draft_len > 1  # its blocks need the anchor
    unguided, plan = (
        Guidance.off(len(lengths)),
        Plan(draft_len, "linear" if linear else "quadratic"),
    )
    state, steps = run_to_end(params, (tokens, lengths), settings, unguided, output_len, plan)
    sources = jnp.stack([steps.from_masks, steps.copied], axis=2)
    return state.text, steps.counts.T, sources.swapaxes(0, 1)
