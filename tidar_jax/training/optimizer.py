"""An Optax optimizer with clipping and decoupled weight decay.

The learning rate is an argument, so the schedule is not compiled into the step.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from tidar_jax.model import sharding
from tidar_jax.model.weights import Weights
from tidar_jax.training.config.schema import OptimizerSection
from tidar_jax.training.config.stages import Stage

NO_DECAY = ("embedding", "masks", "norm", "bias")


class TrainState(NamedTuple):
    weights: Weights
    """The trainable weights."""
    optimizer: Any


@functools.cache
def direction(section: OptimizerSection) -> optax.GradientTransformation:
    """Returns the optimizer's gradient transformation, without learning rate or weight decay. Its
    moments have the weights' shapes, and are sharded and stacked like them."""
    if section.name == "sgd":
        return optax.trace(section.beta1)
    beta2 = {"lion": 0.99}.get(section.name, 0.95) if section.beta2 is None else section.beta2
    if section.name == "lion":
        return optax.scale_by_lion(section.beta1, beta2)
    nesterov = section.name == "nadamw"
    return optax.scale_by_adam(section.beta1, beta2, section.epsilon, nesterov=nesterov)


def learning_rate(stage: Stage, index: int) -> Array:
    """The rate at the stage's step `index`, counted from 0: a linear warm-up, then the schedule."""
    position = (index + 1) / (stage.warmup_steps + 1)
    if index >= stage.warmup_steps:
        position = 1 + (index - stage.warmup_steps) / (stage.steps - stage.warmup_steps)
    shape = (stage.schedule, stage.final_rate_fraction, stage.decay_fraction)
    return _schedule(stage.learning_rate, *shape)(position)


@functools.cache
def _schedule(peak: float, name: str, floor: float, decay_fraction: Any) -> Any:
    """The warm-up runs from 0 to 1 and the rest from 1 to 2, since a deadline changes the steps."""
    after_warm_up = {
        "cosine": optax.cosine_decay_schedule(peak, 1, floor),
        "linear": optax.linear_schedule(peak, peak * floor, 1),
        "constant": optax.constant_schedule(peak),
        "wsd": optax.linear_schedule(peak, peak * floor, decay_fraction, 1 - decay_fraction),
    }
    joined = optax.join_schedules([optax.linear_schedule(0, peak, 1), after_warm_up[name]], [1])
    return jax.jit(lambda position: jnp.float32(joined(position)))


def update(
    state: TrainState,
    gradients: Weights,
    norm: Array,
    rate: Array,
    stage: Stage,
    section: OptimizerSection,
) -> TrainState:
    scale = jnp.minimum(1, stage.clip_norm / norm)
    directions, moments = direction(section).update(
        optax.tree.scale(scale, gradients), state.optimizer
    )

    def updated(path: Any, weight: Array, change: Array) -> Array:
        decays = not path[-1].key.endswith(NO_DECAY)
        return weight - rate * (change + stage.weight_decay * weight if decays else change)

    return TrainState(jax.tree.map_with_path(updated, state.weights, directions), moments)


def state_shapes(weights: Weights, mesh: Mesh, section: OptimizerSection) -> TrainState:
    """Returns the shapes of the training state. The moments are sharded like the weights."""
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding.replicated(mesh))
    empty: Any = jax.eval_shape(direction(section).init, {})
    return TrainState(weights, empty._make(weights if part == {} else count for part in empty))


def fresh_state(weights: Weights, like: TrainState) -> TrainState:
    """Returns a state with these weights and a zero optimizer state, as all optimizers start."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like.optimizer)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, like.optimizer)
    zeros = jax.jit(lambda: optax.tree.zeros_like(shapes), out_shardings=shardings)()
    return TrainState(weights, zeros)
