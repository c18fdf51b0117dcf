"""AdamW with clipping. The rate is an argument, so the schedule is no part of the compiled step."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from tidar_jax.model import sharding
from tidar_jax.model.weights import Weights
from tidar_jax.training.config import Stage

ADAM = optax.scale_by_adam(b2=0.95)
NO_DECAY = ("embedding", "masks", "norm", "bias")


class TrainState(NamedTuple):
    weights: Weights
    """Those that train."""
    optimizer: Any


def learning_rate(stage: Stage, index: int) -> float:
    """For the stage's step `index`, from 0: a linear warm-up, then the schedule."""
    if index < stage.warmup_steps:
        return stage.learning_rate * (index + 1) / (stage.warmup_steps + 1)
    done = (index - stage.warmup_steps) / (stage.steps - stage.warmup_steps)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    floor = stage.final_rate_fraction
    return stage.learning_rate * (floor + (1 - floor) * left[stage.schedule])


def update(
    state: TrainState, gradients: Weights, norm: Array, rate: Array, stage: Stage
) -> TrainState:
    scale = jnp.minimum(1, stage.clip_norm / norm)
    directions, moments = ADAM.update(optax.tree.scale(scale, gradients), state.optimizer)

    def move(path: Any, weight: Array, direction: Array) -> Array:
        decays = not path[-1].key.endswith(NO_DECAY)
        return weight - rate * (direction + stage.weight_decay * weight if decays else direction)

    return TrainState(jax.tree.map_with_path(move, state.weights, directions), moments)


def state_shapes(weights: Weights, mesh: Mesh) -> TrainState:
    """The moments are sharded as the weights are."""
    count = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding.replicated(mesh))
    return TrainState(weights, optax.ScaleByAdamState(count, weights, weights))


def fresh_state(weights: Weights, like: TrainState) -> TrainState:
    shardings = jax.tree.map(lambda leaf: leaf.sharding, like.optimizer)
    return TrainState(weights, jax.jit(ADAM.init, out_shardings=shardings)(weights))
