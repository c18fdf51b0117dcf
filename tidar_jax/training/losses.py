"""The loss terms. P is the AR side's distribution and Q a mask's, for the same target token."""

import jax
import jax.numpy as jnp
from jax.nn import log_softmax, logsumexp, softmax
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.training.config import Loss

Logits = Float[Array, "batch blocks slots vocab"]
Metrics = dict[str, Array]


def cross_entropy(
    logits: Float[Array, "*batch vocab"], target: Int[Array, "*batch"]
) -> Float[Array, "*batch"]:
    return logsumexp(logits, -1) - jnp.take_along_axis(logits, target[..., None], -1)[..., 0]


def kl(p: Logits, q: Logits) -> Float[Array, "batch blocks slots"]:
    return (softmax(p) * (log_softmax(p) - log_softmax(q))).sum(-1)


def weighted_mean(values: Array, weights: Array) -> Float[Array, ""]:
    """0, and not NaN, when nothing has weight."""
    return jnp.where(weights > 0, values * weights, 0).sum() / jnp.maximum(weights.sum(), 1e-9)


def mask_losses(
    p: Logits,
    q: Logits,
    target: Int[Array, "batch blocks slots"],
    counts: Bool[Array, "batch blocks slots"],
    loss: Loss,
) -> Metrics:
    """Each term that has a weight, and how often each slot's top token is the AR side's.

    A target of -1 is outside the draft vocabulary.
    """
    p = jax.lax.stop_gradient(p)
    weights = counts * loss.slot_decay ** jnp.arange(q.shape[2])
    best = p.argmax(-1)
    agrees = q.argmax(-1) == best
    misses = ~agrees & counts
    through_first_miss = jnp.cumsum(misses, axis=-1) == misses

    def greedy() -> Array:
        if loss.greedy_temperature:
            return -(softmax(p / loss.greedy_temperature) * log_softmax(q)).sum(-1)
        return cross_entropy(q, best)

    def top_k() -> Array:
        _, leaders = jax.lax.top_k(p, min(loss.top_k_tokens, p.shape[-1]))
        return logsumexp(q, -1) - logsumexp(jnp.take_along_axis(q, leaders, -1), -1)

    heat = loss.distill_temperature
    terms = {
        "diffusion": lambda: (cross_entropy(q, target), weights * (target >= 0)),
        "kl_forward": lambda: (kl(p, q), weights),
        "kl_reverse": lambda: (kl(q, p), weights),
        "greedy": lambda: (greedy(), weights),
        "greedy_prefix": lambda: (greedy(), weights * through_first_miss),
        "distill": lambda: (heat**2 * kl(p / heat, q / heat), weights),
        "top_k": lambda: (top_k(), weights),
    }
    metrics = {name: weighted_mean(*terms[name]()) for name in loss.mask_terms}
    return metrics | {"agreement": jax.vmap(weighted_mean, in_axes=2)(agrees, counts)}


def total(metrics: Metrics, loss: Loss) -> Float[Array, ""]:
    weights = loss.mask_terms | ({"ar": loss.ar} if loss.ar else {})
    return jnp.sum(jnp.stack([weight * metrics[name] for name, weight in weights.items()]))
