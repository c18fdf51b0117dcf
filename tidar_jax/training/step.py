"""The one jitted, sharded, donated step that both recipes use."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from tidar_jax import device
from tidar_jax.model import sharding
from tidar_jax.model.params import Params
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training import optimizer
from tidar_jax.training.config.custom_losses import check_custom_losses
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.config.stages import Stage
from tidar_jax.training.flops import needed_flops
from tidar_jax.training.objectives.losses import Metrics
from tidar_jax.training.objectives.objective import batch_loss
from tidar_jax.training.objectives.targets import Batch, choose_targets
from tidar_jax.training.optimizer import TrainState


def compile_step(
    config: TrainConfig,
    stage: Stage,
    module: Transformer,
    state: TrainState,
    frozen: Weights,
    batch: dict[str, Any],
) -> jax.stages.Compiled:
    """Compiles the step from arrays, or from shapes with shardings. Its state is donated."""
    # On a CPU, the first pass would hold all the gradients twice, to add them up in one call. With
    # the second, JAX 0.10 drops remat's barriers and then recomputes all the layers at once.
    passes = ["cpu-all-reduce-combiner", *["cse_barrier_expander"] * module.remat]
    options: Any = (
        {"xla_disable_hlo_passes": ",".join(passes)} if device.current().is_host else None
    )
    return lower_step(config, stage, module, state, frozen, batch).compile(options)


def lower_step(
    config: TrainConfig,
    stage: Stage,
    module: Transformer,
    state: TrainState,
    frozen: Weights,
    batch: dict[str, Any],
) -> jax.stages.Lowered:
    check_custom_losses(config)
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state)
    step = functools.partial(train_step, config, stage, module, shardings=shardings.weights)
    # Frozen weights that only evaluation reads are on the device too, so their memory counts.
    jitted = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None), keep_unused=True)
    return jitted.lower(state, frozen, batch, np.int32(0), np.float32(0))


def memory_needed(step: jax.stages.Compiled) -> int:
    """The bytes that the step needs on each device."""
    memory: Any = step.memory_analysis()
    outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + outputs


def train_step(
    config: TrainConfig,
    stage: Stage,
    module: Transformer,
    state: TrainState,
    frozen: Weights,
    batch: Batch,
    step: Array,
    rate: Array,
    shardings: Weights | None = None,
) -> tuple[TrainState, Metrics]:
    """A step whose loss or gradient is not finite leaves the state as it was.

    `shardings` gives the sharding of each weight, when the step runs on a mesh.
    """
    key = jax.random.fold_in(jax.random.key(config.seed), step)
    targets = choose_targets(batch, module.drafter, stage, key)

    def loss(weights: Weights, part: Any) -> Any:
        params = Params(module, frozen | weights)
        return batch_loss(params, part[0], part[1], stage.loss, config.loss_chunk)

    with_gradients = functools.partial(jax.value_and_grad(loss, has_aux=True), state.weights)
    (value, metrics), gradients = _accumulate(
        with_gradients, (batch, targets), stage.microbatches, shardings
    )
    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(value + norm)
    updated = optimizer.update(state, gradients, norm, rate, stage, config.optimizer)
    metrics |= {
        "loss": value,
        "gradient_norm": norm,
        "finite": finite,
        "tokens": (batch["document"] > 0).sum(),
        "flops": needed_flops(module, batch["document"], targets.blocks, config.reads_states),
        "stop": batch["stop"].any(),
    }
    return optax.tree.where(finite, updated, state), metrics


def _accumulate(function: Any, rows: Any, count: int, shardings: Weights | None) -> Any:
    """The sum of `function` over microbatches, each of which has some rows of every device.

    Without the sharding constraints, XLA would keep the whole sum of the gradients on every device.
    """
    if count == 1:
        return function(rows)

    def sharded(result: Any) -> Any:
        scored, gradients = result
        if shardings is None:
            return result
        return scored, jax.tree.map(sharding.shard_over_replicas, gradients, shardings)

    @jax.jit  # traced once, for its shapes and for the loop
    def on_microbatch(index: Array) -> Any:
        part = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:])[:, index], rows)
        return sharded(function(part))

    def add(total: Any, index: Array) -> tuple[Any, None]:
        return sharded(optax.tree.add(total, on_microbatch(index))), None

    indices = jnp.arange(count)
    zeros = sharded(optax.tree.zeros_like(on_microbatch.eval_shape(indices[0])))
    (scored, gradients), _ = jax.lax.scan(add, zeros, indices)
    return scored, jax.lax.with_sharding_constraint(
        gradients, shardings
    ) if shardings else gradients
