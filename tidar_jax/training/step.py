"""The optimizer, and the one jitted, sharded, donated step that both recipes take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training import losses
from tidar_jax.training.config import Stage
from tidar_jax.training.losses import Metrics
from tidar_jax.training.objective import Batch

Objective = Callable[[Params, Batch, Stage, Array], Metrics]
NO_DECAY = ("embedding", "masks")


class TrainState(NamedTuple):
    weights: Weights
    """Those that train."""
    optimizer: Any


def schedule(stage: Stage) -> optax.Schedule:
    """A linear warm-up, then a cosine."""
    peak, warmup = stage.learning_rate, stage.warmup_steps
    return optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, stage.steps, peak * stage.final_rate_fraction
    )


def optimizer(stage: Stage) -> optax.GradientTransformation:
    def decays(weights: Weights) -> Weights:
        return jax.tree.map_with_path(
            lambda path, weight: weight.ndim == 2 and path[-1].key not in NO_DECAY, weights
        )

    return optax.chain(
        optax.clip_by_global_norm(stage.clip_norm),
        optax.adamw(schedule(stage), b2=0.95, weight_decay=stage.weight_decay, mask=decays),
    )


def start_stage(stage: Stage, weights: Weights) -> TrainState:
    """A fresh optimizer state, created with the shardings of the weights."""
    transform, shardings = optimizer(stage), jax.tree.map(lambda leaf: leaf.sharding, weights)
    replicated = NamedSharding(jax.tree.leaves(shardings)[0].mesh, PartitionSpec())
    state_shardings = optax.tree_map_params(
        transform,
        lambda _, sharding: sharding,
        jax.eval_shape(transform.init, weights),
        shardings,
        transform_non_params=lambda _: replicated,
    )
    return TrainState(weights, jax.jit(transform.init, out_shardings=state_shardings)(weights))


def make_step(
    module: Transformer, objective: Objective, stage: Stage, seed: int, like: TrainState
) -> Callable[[TrainState, Weights, Batch, int], tuple[TrainState, Metrics]]:
    """The step keeps the shardings of `like`, and updates its state in place."""

    def train_step(
        state: TrainState, frozen: Weights, batch: Batch, step: Any
    ) -> tuple[TrainState, Metrics]:
        def loss(weights: Weights) -> tuple[Array, Metrics]:
            key = jax.random.fold_in(jax.random.key(seed), step)
            metrics = objective(Params(module, frozen | weights), batch, stage, key)
            return losses.total(metrics, stage.loss), metrics

        (value, metrics), gradients = jax.value_and_grad(loss, has_aux=True)(state.weights)
        updates, moments = optimizer(stage).update(gradients, state.optimizer, state.weights)
        metrics |= {"loss": value, "gradient_norm": optax.tree.norm(gradients)}
        return TrainState(optax.apply_updates(state.weights, updates), moments), metrics

    shardings = jax.tree.map(lambda leaf: leaf.sharding, like)
    return jax.jit(train_step, donate_argnames="state", out_shardings=(shardings, None))
