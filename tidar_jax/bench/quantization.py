"""Measures quantisation error: how far a model's predictions move from the original's."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from tidar_jax.bench.results import Chart, Results
from tidar_jax.engine.forward import next_token_logprobs
from tidar_jax.engine.loading.model import Model
from tidar_jax.errors import UsageError
from tidar_jax.progress import progress

NOTE = (
    "KL is the mean of KL(original ‖ variant) over the prompts' tokens, in nats, with its standard "
    "error. Every variant runs on this compute path."
)


def measure_cache(model: Model, texts: list[np.ndarray]) -> Results:
    """Compares a model that has an int8 cache with the same weights and the default cache."""
    params = model.params.replace(module=model.params.module.clone(int8_cache=False))
    original = dataclasses.replace(model, params=params)
    return measure(original, {"the same, with an int8 cache": lambda: model}, texts)


def measure(
    original: Model, variants: Mapping[str, Callable[[], Model]], texts: list[np.ndarray]
) -> Results:
    """The variants are loaded one at a time."""
    if not (texts := [text for text in texts if len(text) > 1]):
        raise UsageError("this suite needs a prompt of two tokens or more")
    targets = np.concatenate([text[1:] for text in texts])

    def predictions(name: str, model: Model) -> np.ndarray:
        if model.params.config.vocab_size != original.params.config.vocab_size:
            raise UsageError(f"{name} has a different vocabulary from the model")
        each = progress(texts, f"Scoring {name}", None)
        return np.concatenate([next_token_logprobs(model.params, text[:-1]) for text in each])

    reference = predictions("original", original)

    def row(name: str, model: Model) -> dict[str, object]:
        logprobs = reference if model is original else predictions(name, model)
        kl = (np.exp(reference) * (reference - logprobs)).sum(-1)
        return {
            "weights": name,
            "MB": model.params.backbone_bytes / 1e6,
            "KL": float(kl.mean()),
            "its_error": float(kl.std() / np.sqrt(len(kl))),
            "same_top_token": float(np.mean(logprobs.argmax(-1) == reference.argmax(-1))),
            "perplexity": float(np.exp(-logprobs[np.arange(len(logprobs)), targets].mean())),
            "tokens": len(kl),
        }

    table = [row("original", original), *(row(name, load()) for name, load in variants.items())]
    return Results({"results": table}, [Chart("weights", "KL")], NOTE, decimals=4)
