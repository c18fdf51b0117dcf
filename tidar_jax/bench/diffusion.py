"""Measures the entropy bound's trade-off: tokens per pass against the AR loss of the text."""

import dataclasses

import numpy as np

from tidar_jax.bench.results import Chart, Results
from tidar_jax.data.encoding import Encoded
from tidar_jax.data.packing import pack
from tidar_jax.engine.decode import as_finished
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import check_options
from tidar_jax.engine.request import Request
from tidar_jax.errors import validated
from tidar_jax.progress import progress
from tidar_jax.text.repetition import repetition
from tidar_jax.training.config.schema import EvalSection
from tidar_jax.training.evaluation.held_out import HeldOut
from tidar_jax.training.evaluation.scoring import evaluate


def measure(model: Model, requests: list[Request], bounds: list[float]) -> Results:
    given = requests[0].options.model_dump(exclude_unset=True)
    variants: list[dict] = [{"mode": "ar"}]
    variants += [{"mode": "diffusion", "entropy_bound": bound} for bound in bounds]
    all_options = [validated(DecodeOptions, given | variant) for variant in variants]
    check_options(model, all_options[-1])
    table = []
    for options in progress(all_options, "Decoding", None):
        done = dict(as_finished(model, [dataclasses.replace(r, options=options) for r in requests]))
        replies = [done[index].token_ids for index in range(len(requests))]
        # AR's first token comes from the pass that ends its prefill.
        passes = sum(reply.steps + (options.mode == "ar") for reply in done.values())
        table.append(
            {
                "mode": options.mode,
                "entropy_bound": options.entropy_bound,
                "tokens_per_pass": sum(map(len, replies)) / passes,
                "AR_loss": _ar_loss(model, [request.prompt for request in requests], replies),
                "repeated_4-grams": float(np.mean([repetition(reply) for reply in replies])),
            }
        )
    return Results({"results": table}, [Chart("tokens_per_pass", "AR_loss", "mode")])


def _ar_loss(model: Model, prompts: list[np.ndarray], replies: list[list[int]]) -> float:
    texts = [
        Encoded(np.append(prompt, reply), np.arange(len(prompt) + len(reply)) >= len(prompt))
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    rows = list(pack(texts, max(len(text.tokens) for text in texts), whole=True))
    return evaluate(model.params, HeldOut(rows, []), EvalSection(), draft_len=1)["ar_loss"]
