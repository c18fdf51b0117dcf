"""Creates a recipe's weights on the mesh, each already in its shards."""

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tidar_jax.model import sharding
from tidar_jax.model.params import init_weights
from tidar_jax.model.weights import Weights
from tidar_jax.training.recipe import Recipe


def initial_weights(recipe: Recipe, mesh: Mesh, seed: int) -> tuple[Weights, Weights]:
    """The weights that train, in float32, and the frozen ones, in the compute dtype."""
    module, key = recipe.module, jax.random.key(seed)
    boxed = jax.eval_shape(lambda key: init_weights(module, key), key)
    rules = sharding.rules_for(module.config, mesh)
    shardings = traverse_util.flatten_dict(sharding.shardings_of(boxed, mesh, rules))
    given = traverse_util.flatten_dict(recipe.given)
    fresh = {
        path: where
        for path, where in shardings.items()
        if path[0] in recipe.trained and path not in given
    }

    def create(key: jax.Array) -> dict[tuple[str, ...], jax.Array]:
        everything = traverse_util.flatten_dict(nn.unbox(init_weights(module, key)))
        return {path: everything[path] for path in fresh}

    weights = jax.jit(create, out_shardings=fresh)(key)
    for path, weight in given.items():
        if weight.dtype != np.int32:
            narrow = weight.ndim == 2 and path[0] not in recipe.trained
            weight = weight.astype(module.dtype if narrow else np.float32)
        where = shardings.get(path, NamedSharding(mesh, PartitionSpec()))
        weights[path] = jax.device_put(weight, where)

    groups = traverse_util.unflatten_dict(weights)
    return {name: groups.pop(name) for name in recipe.trained}, groups
