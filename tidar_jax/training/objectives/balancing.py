"""The router's load-balancing loss (Switch Transformer, arXiv 2101.03961).

    balance = experts * sum over e of (choices of e per token) * (mean probability of e)

Only the probabilities have a gradient, which moves them away from the busiest experts. With even
routing, the value is the number of experts per token.

Each layer is balanced separately, and the loss is the mean over the layers. transformers pools the
layers first, so that an expert that is overused in one layer hides one that is idle in another.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tidar_jax.model.parts.part import Routing
from tidar_jax.training.objectives.losses import Metrics


def balancing_metrics(routing: Routing, token_weight: Float[Array, "batch tokens"]) -> Metrics:
    """Returns the loss, as `balance`, and `busiest_expert`: that expert's load over an even load.

    `routing` covers the real tokens only, and `token_weight` is 0 for padding. Both results are
    scaled by the sum of the weights, so that those of a batch's microbatches add up to their mean.
    """
    experts, per_token = routing.probabilities.shape[-1], routing.chosen.shape[-1]
    share = token_weight.sum()
    weight = (token_weight / jnp.maximum(share, 1e-9))[..., None]
    load = (jax.nn.one_hot(routing.chosen, experts).sum(-2) * weight).sum((1, 2))
    probability = (routing.probabilities * weight).sum((1, 2))
    return {
        "balance": share * experts * (load * probability).sum(-1).mean(),
        "busiest_expert": share * experts / per_token * load.max(-1).mean(),
    }
