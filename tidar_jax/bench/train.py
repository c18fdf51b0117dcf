"""Measures the speed of a training step in each recipe, on full rows of synthetic tokens."""

import functools
import time
from typing import Any

import jax
import numpy as np

from tidar_jax.bench.results import Chart, Results
from tidar_jax.checkpoints.sources import read_architecture
from tidar_jax.engine.timing import quartiles, take_turns
from tidar_jax.model import sharding
from tidar_jax.model.config import BackboneConfig
from tidar_jax.training import placement
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.flops import peak_flops
from tidar_jax.training.optimizer import fresh_state, state_shapes
from tidar_jax.training.recipes.recipe import build_module, module_at
from tidar_jax.training.step import compile_step

ROUNDS = 5
RECIPES = {"joint": ("smollm/135m", "tidar"), "drafter": ("drafter", "draft")}
NOTE = (
    "This uses the model's shape with random weights. A drafter's hidden states are assumed "
    "to be cached already."
)


def measure(source: str, batch_size: int, seq_len: int, dtype: str | None) -> Results:
    backbone, trainers = read_architecture(source), {}
    for recipe, (name, stage) in RECIPES.items():
        changes = {"model.pretrained": source, "data.seq_len": seq_len, "dtype": dtype}
        if recipe == "drafter":
            # Nothing is generated, but the limit must fit in a row.
            changes["answers.max_new_tokens"] = 4
        config = read_config(
            name, changes | {f"stages.{stage}.batch_size": batch_size, "remat": False}
        )
        trainers[recipe] = Trainer(config, backbone)
    first = trainers["joint"]
    runners: dict[str, Any] = {recipe: trainer.step for recipe, trainer in trainers.items()}
    runners["peak"] = lambda _: peak_flops(first.mesh, first.dtype)
    results = {name: runs[1:] for name, runs in take_turns(runners, range(1 + ROUNDS)).items()}

    table = []
    for recipe in RECIPES:
        seconds, flops = np.array(results[recipe]).T
        low, speed, high = quartiles((batch_size * seq_len / seconds).tolist())
        mfu = quartiles((flops / seconds / results["peak"]).tolist())[1]
        table.append({"recipe": recipe, "tokens/s": speed, "quartiles": [low, high], "MFU": mfu})
    path = f"XLA on {first.mesh.size} of {jax.devices()[0].device_kind}, {first.dtype.dtype}"
    return Results(
        {"results": table}, [Chart("recipe", "tokens/s"), Chart("recipe", "MFU")], NOTE, path
    )


class Trainer:
    """Runs one stage's training step on random weights and a constant batch."""

    def __init__(self, config: TrainConfig, backbone: BackboneConfig) -> None:
        [phase], self.mesh = config.timeline(), placement.mesh_for(config)
        module = module_at(config, build_module(config, backbone), phase.end)
        self.dtype = module.dtype
        self.entered = functools.partial(sharding.on_mesh, self.mesh, module)
        with self.entered():
            trained, frozen = placement.shapes_on(self.mesh, module)
            weights = placement.create(trained, {}, module, config.seed)
            self.state = fresh_state(weights, state_shapes(trained, self.mesh, config.optimizer))
            shortlist = jax.tree.map(_ones, frozen.get("shortlist", {}))
            self.frozen = placement.create(frozen, {"shortlist": shortlist}, module, config.seed)
            self.frozen = jax.tree.map(lambda x, like: x.astype(like.dtype), self.frozen, frozen)
            self.state, self.frozen, _ = placement.stacked(self.state, self.frozen, module)
            shapes = placement.batch_shapes(self.mesh, module, phase, config.reads_states)
            self.batch = placement.place_batch(jax.tree.map(_ones, shapes), False, shapes)
            self.compiled = compile_step(
                config, phase.stage, module, self.state, self.frozen, shapes
            )

    def step(self, index: int) -> tuple[float, float]:
        """Runs one step, and returns its seconds and FLOPs."""
        start, metrics = time.perf_counter(), self.run(index, rate=0)
        return time.perf_counter() - start, float(metrics["flops"])

    def run(self, index: int, rate: int | float) -> Any:
        with self.entered():
            self.state, metrics = jax.block_until_ready(
                self.compiled(
                    self.state, self.frozen, self.batch, np.int32(index), np.float32(rate)
                )
            )
        return metrics


def _ones(like: Any) -> np.ndarray:
    return np.ones(like.shape, like.dtype)
