"""Compiles each stage's step from shapes alone, to find its cost before a job is launched."""

import logging
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tidar_jax.checkpoints.sources import read_architecture
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.planning.costs import weights_read
from tidar_jax.model import sharding
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training import placement
from tidar_jax.training.config.schema import Phase, TrainConfig
from tidar_jax.training.distillation.states import bytes_per_token
from tidar_jax.training.flops import needed_flops
from tidar_jax.training.objectives.targets import choose_targets
from tidar_jax.training.optimizer import TrainState, state_shapes
from tidar_jax.training.recipes.recipe import build_module, module_at
from tidar_jax.training.step import compile_step, memory_needed

log = logging.getLogger(__name__)
BYTES_PER_TOKEN_ID = 7
"""The approximate size of one token id in `answers.jsonl`."""


class StepShapes(NamedTuple):
    """A phase's model, and its step's arguments as shapes with shardings."""

    module: Transformer
    state: TrainState
    frozen: Weights
    batch: dict[str, Any]


def dry_run(config: TrainConfig, after: int = 0) -> list[dict[str, Any]]:
    """Returns the costs of each stage that begins at step `after` or later. It reads no data and
    no weights, and writes no files."""
    mesh, pretrained = placement.mesh_for(config), config.model.pretrained
    backbone = read_architecture(pretrained) if pretrained else config.model.new_backbone()
    untrained, rows = build_module(config, backbone), []
    runtime.keep_compilations()
    log.info("Compiling each stage's step, which may take some minutes")
    with sharding.on_mesh(mesh, untrained):
        trained, frozen = placement.shapes_on(mesh, untrained)
        for phase in (phase for phase in config.timeline() if phase.begin >= after):
            shapes, stage = step_shapes(config, phase, untrained, mesh), phase.stage
            needed = memory_needed(compile_step(config, stage, *shapes))
            rows.append(
                {
                    "stage": phase.name,
                    "parameters": _size(trained) + _size(frozen.get("backbone")),
                    "trained": _size(trained),
                    "steps": stage.steps,
                    "batch_tokens": stage.batch_size * phase.data.seq_len,
                    "FLOPs_per_step": stage.batch_size
                    * _flops_of_a_full_row(shapes.module, phase, config),
                    "memory_per_device_GB": needed / 1e9,
                    "checkpoint_GB": 4 * _size(shapes.state) / 1e9,
                }
            )
    return rows


def step_shapes(
    config: TrainConfig, phase: Phase, untrained: Transformer, mesh: Mesh
) -> StepShapes:
    """What the training loop would give `compile_step`. Call it within `sharding.on_mesh`."""
    trained, frozen = placement.shapes_on(mesh, untrained)
    if config.reads_states and not config.evaluates:
        frozen = placement.drop_layers_before_entry(frozen, untrained)
    state = state_shapes(trained, mesh, config.optimizer)
    state, frozen, _ = placement.stacked(state, frozen, untrained)
    module = module_at(config, untrained, phase.end)
    batch = placement.batch_shapes(mesh, module, phase, config.reads_states)
    return StepShapes(module, state, frozen, batch)


def answers_cost(config: TrainConfig) -> dict[str, Any]:
    """The cost of generating the drafter recipe's distillation data, if every row is full."""
    answers, backbone = config.answers, read_architecture(str(config.model.pretrained))
    module, tokens = build_module(config, backbone), answers.count * config.data.seq_len
    computed = tokens * (answers.store_states or not answers.given)
    states = tokens * bytes_per_token(module) / 1e9
    return {
        "answers": answers.count,
        "tokens_to_write": answers.count * answers.max_new_tokens * (not answers.given),
        "FLOPs_to_write": 2.0 * weights_read(backbone) * computed,
        "answers_GB": BYTES_PER_TOKEN_ID * tokens * (not answers.given) / 1e9,
        "all_states_GB": states,
        "stored_states_GB": min(states, answers.state_budget_gb) * answers.store_states,
    }


def _size(weights: Any) -> int:
    return sum(math.prod(weight.shape) for weight in jax.tree.leaves(weights))


def _flops_of_a_full_row(module: Transformer, phase: Phase, config: TrainConfig) -> float:
    """Counts the FLOPs of a row that one document fills. Shorter documents need less attention."""

    def count() -> jax.Array:
        ones = jnp.ones((1, phase.data.seq_len), jnp.int32)
        batch = {"tokens": ones, "document": ones, "scored": ones > 0}
        targets = choose_targets(batch, module.drafter, phase.stage, jax.random.key(0))
        return needed_flops(module, ones, targets.blocks, config.reads_states)

    return float(jax.jit(count)())
