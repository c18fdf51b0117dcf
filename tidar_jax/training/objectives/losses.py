"""The loss terms. P is the AR side's distribution and Q a mask's, for the same target token."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp, softmax
from jaxtyping import Array, Float, Int

from tidar_jax.errors import UsageError
from tidar_jax.training.config.stages import Loss

Logits = Float[Array, "batch blocks slots vocab"]
PerMask = Float[Array, "batch blocks slots"]
Metrics = dict[str, Array]


def cross_entropy(
    logits: Float[Array, "*batch vocab"], target: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    # A select and not a gather, which would have to cross the shards of the vocabulary.
    is_target = target[..., None] == jnp.arange(logits.shape[-1])
    return logsumexp(logits, -1) - jnp.where(is_target, logits, 0).sum(-1)


def kl(p: Logits, q: Logits) -> PerMask:
    return (softmax(p) * (log_softmax(p) - log_softmax(q))).sum(-1)


def l1_distance(p: Logits, q: Logits) -> PerMask:
    return jnp.abs(softmax(p) - softmax(q)).sum(-1)


def confidence_loss(
    logits: PerMask, p: Logits, q: Logits, target: Int[Array, "batch blocks slots"]
) -> PerMask:
    """Binary cross-entropy against the probability that rejection sampling accepts a draft. P
    covers only the draft vocabulary, so a target outside it counts as a rejection."""
    accepted = jax.lax.stop_gradient(1 - l1_distance(p, q) / 2) * (target >= 0)
    return jax.nn.softplus(logits) - accepted * logits


def mask_losses(
    p: Logits,
    q: Logits,
    target: Int[Array, "batch blocks slots"],
    weight: PerMask,
    agreement_weight: PerMask,
    loss: Loss,
) -> Metrics:
    """Returns each term that has a weight, and how often each slot's top token matches AR's.

    A target of -1 is outside the draft vocabulary.
    """
    p = jax.lax.stop_gradient(p)
    best = p.argmax(-1)
    agrees = q.argmax(-1) == best
    misses = ~agrees & (weight > 0)
    through_first_miss = jnp.cumsum(misses, axis=-1) == misses

    def greedy() -> Array:
        if loss.greedy_temperature:
            return -(softmax(p / loss.greedy_temperature) * log_softmax(q)).sum(-1)
        return cross_entropy(q, best)

    def top_k() -> Array:
        _, top_tokens = jax.lax.top_k(p, min(loss.top_k_tokens, p.shape[-1]))
        return logsumexp(q, -1) - logsumexp(jnp.take_along_axis(q, top_tokens, -1), -1)

    temperature = loss.distill_temperature
    terms: dict[str, Callable[[], Array]] = {
        "diffusion": lambda: cross_entropy(q, target) * (target >= 0),
        "kl_forward": lambda: kl(p, q),
        "kl_reverse": lambda: kl(q, p),
        "greedy": greedy,
        "greedy_prefix": lambda: greedy() * through_first_miss,
        "distill": lambda: temperature**2 * kl(p / temperature, q / temperature),
        "top_k": top_k,
        "l1_distance": lambda: l1_distance(p, q),
    }

    def custom(name: str) -> Array:
        values = jnp.asarray(loss.functions[name](p, q, target))
        if values.shape != target.shape:
            raise UsageError(
                f"the loss term {name} must return a value for each mask, in the shape "
                f"{target.shape}, and not {values.shape}"
            )
        return values

    terms |= {name: functools.partial(custom, name) for name in loss.custom}
    metrics = {name: (terms[name]() * weight).sum() for name in loss.mask_terms}
    return metrics | {"agreement": (agrees * agreement_weight).sum((0, 1))}
