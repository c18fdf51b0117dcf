"""Compiles both recipes' training steps for eight cards, with the shipped configs for 8B models."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax.sharding import make_single_device_sharding

from tidar_jax import device
from tidar_jax.bench.compiled import card as cards
from tidar_jax.bench.compiled import hlo, training_collectives
from tidar_jax.bench.compiled.training_collectives import Traffic
from tidar_jax.model import sharding, stacking
from tidar_jax.model.config import BackboneConfig
from tidar_jax.training import placement
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.dry_run import StepShapes, step_shapes
from tidar_jax.training.recipes.recipe import build_module
from tidar_jax.training.step import lower_step, memory_needed

DEVICES = 8
CONFIGS = {"joint": "paper/8b", "drafter": "drafter_8b"}
TRAFFIC_BUDGET = 1.1
"""The most bytes that a device may send, as a multiple of `fsdp_bytes`. The margin is for the
tokens sent to the head. Gathering a joint step's layers once too often would add about 0.3."""


class TrainingReport(NamedTuple):
    """One step of the optimizer, with all its microbatches. The figures are for each device."""

    name: str
    config: str
    tokens: int
    """The real tokens of the whole batch, on all the devices."""
    argument_bytes: int
    scratch_bytes: int
    """It leaves out cuDNN's workspace and NCCL's buffers, which are sized on the card."""
    memory_bytes: int
    usable_bytes: int
    collectives: dict[str, Traffic]
    fsdp_bytes: int
    """What plain FSDP sends: see `fsdp_bytes`."""
    kernels: int
    host_waits: int
    attention_is_fused: bool
    compiled_with_cudnn: bool
    """If False, the memory and the kernels are those of the step with plain attention."""

    @property
    def bytes_sent(self) -> int:
        return sum(traffic.bytes_sent for traffic in self.collectives.values())

    @property
    def ratio(self) -> float:
        return self.bytes_sent / self.fsdp_bytes

    @property
    def problems(self) -> list[str]:
        found = []
        if self.memory_bytes > self.usable_bytes:
            found.append(
                f"it needs {self.memory_bytes / 1e9:.1f} GB on each card, and by default JAX "
                f"allocates {self.usable_bytes / 1e9:.1f}"
            )
        if not self.attention_is_fused:
            found.append("its attention is not a fused kernel")
        if self.ratio > TRAFFIC_BUDGET:
            found.append(f"it sends {self.ratio:.2f} times FSDP's bytes, over {TRAFFIC_BUDGET}")
        if self.host_waits:
            found.append(f"it waits for the host {self.host_waits} times")
        return found


def reports(config: BackboneConfig, card: cards.Card) -> Iterator[TrainingReport]:
    """The layers run as a scan, so a model's full depth compiles as quickly as two layers."""
    devices = cards.devices(card, DEVICES)
    for name, shipped in CONFIGS.items():
        yield report(name, shipped, read_config(shipped), config, card, devices)


def report(
    name: str,
    config_name: str,
    config: TrainConfig,
    backbone: BackboneConfig,
    card: cards.Card,
    devices: list[Any],
) -> TrainingReport:
    """Reports on the step of the config's last stage."""
    where, phase = make_single_device_sharding(devices[0]), config.timeline()[-1]
    with_cudnn = cards.compiles_cudnn(where)
    with cards.tracing_for(where), last_step(config, backbone, devices) as shapes:
        lowered = lower_step(config, phase.stage, *shapes)
        is_fused = attention_is_fused(lowered.as_text(debug_info=True))
        if is_fused and not with_cudnn:
            with device.tracing_for("gpu", compute_capability=None):
                lowered = lower_step(config, phase.stage, *shapes)
        compiled = lowered.compile(cards.OPTIONS_WITHOUT_CARD)
    text: Any = compiled.as_text()
    memory: Any = compiled.memory_analysis()
    costs = hlo.count(text)
    return TrainingReport(
        name,
        config_name,
        tokens=phase.stage.batch_size * phase.data.seq_len,
        argument_bytes=memory.argument_size_in_bytes,
        scratch_bytes=memory.temp_size_in_bytes,
        memory_bytes=memory_needed(compiled),
        usable_bytes=card.usable_bytes,
        collectives=training_collectives.count(text, len(devices)),
        fsdp_bytes=fsdp_bytes(config, shapes),
        kernels=costs.kernels,
        host_waits=costs.host_waits.total(),
        attention_is_fused=is_fused,
        compiled_with_cudnn=is_fused and with_cudnn,
    )


@contextlib.contextmanager
def last_step(
    config: TrainConfig, backbone: BackboneConfig, devices: list[Any] | None = None
) -> Iterator[StepShapes]:
    """Enters the config's mesh, and gives the shapes of its last stage's step."""
    mesh, untrained = placement.mesh_for(config, devices), build_module(config, backbone)
    with sharding.on_mesh(mesh, untrained):
        yield step_shapes(config, config.timeline()[-1], untrained, mesh)


def attention_is_fused(lowered: str) -> bool:
    """Whether all attention, in a program lowered with its names, is a call to cuDNN."""
    return "__cudnn$fmha" in lowered and not re.search(r"plain_attention[/)]", lowered)


def fsdp_bytes(config: TrainConfig, shapes: StepShapes) -> int:
    """The bytes that a device sends in one step of plain FSDP, in the compute type.

    For each microbatch, a sharded weight is gathered for each pass that uses it, and its gradient
    is scattered once. A layer's backward pass gathers it again. The embedding and the head are
    gathered only once.
    """
    module, total = shapes.module, 0
    for is_trained, weights in ((True, shapes.state.weights), (False, shapes.frozen)):
        for (_, name, *_), weight in flatten_dict(weights).items():
            if not (layer := stacking.LAYER_KEY.fullmatch(name)):
                gathers = int(not (name == "readout" and module.drafter.shortlist_size))
            elif is_trained:
                gathers = 2
            else:  # one pass computes the states, and then the masks run forward and backward
                runs_masks = int(layer[2]) >= module.drafter.entry_layer
                gathers = (not config.reads_states) + 2 * runs_masks
            elsewhere = weight.size - math.prod(weight.sharding.shard_shape(weight.shape))
            total += (gathers + is_trained) * elsewhere
    microbatches = config.timeline()[-1].stage.microbatches
    return microbatches * total * jnp.dtype(module.dtype).itemsize
