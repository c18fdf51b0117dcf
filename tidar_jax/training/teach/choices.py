"""Chooses a teaching run's config from the model, the device and the drafter to start from."""

import math
from pathlib import Path
from typing import Any

import jax

from tidar_jax import device
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.dspark import DSpark
from tidar_jax.drafters.pointer import Pointer
from tidar_jax.engine.planning.costs import weights_read
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import Drafter, DrafterSettings
from tidar_jax.model.layer import layers_after_recurrent
from tidar_jax.model.quantization import block_formats
from tidar_jax.model.transformer import has_uniform_keys_values
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.config.shipped import DRAFTER_STAGE, SHIPPED, config_name
from tidar_jax.training.config.stages import MAX_DIMENSION

MAX_EPOCHS = 8
"""More passes over the distillation data would only overfit it."""
WORTH_QUANTIZING = 1e8
"""On a CPU, a model with more weights generates its distillation data with 4-bit weights."""
LATER_RATE_SHARE = 0.35
"""An already trained drafter continues at this fraction of a new drafter's learning rate."""


def default_kind(backbone: BackboneConfig) -> str:
    """With the little data that a CPU generates, a pointer drafter learns most in the same minutes;
    see docs/benchmarks.md. The kinds have not been compared on an accelerator."""
    if device.current().is_host:
        return Pointer.kind
    return Adapters.kind if _takes_adapters(backbone) else DSpark.kind


def check_kind(kind: str, backbone: BackboneConfig) -> None:
    if kind == Adapters.kind and not _takes_adapters(backbone):
        raise UsageError(
            "adapters need a model that ends in attention layers, and whose layers each have keys "
            "and values of their own, of one size; teach this one with --kind pointer or dspark"
        )


def teaching_config(
    source: str, model: StoredModel, kind: str, start: Drafter | None = None
) -> TrainConfig:
    """Adapts the shipped config for this device. The data and the step count are set later."""
    backbone, cpu, devices = model.config, device.current().is_host, jax.device_count()
    seq_len = min(512 if cpu else 1024, backbone.context_len)
    if seq_len < 16:
        raise UsageError(f"a context of {seq_len} tokens is too short to teach in")
    quantize = (
        cpu and weights_read(backbone) > WORTH_QUANTIZING and not block_formats(model.backbone)
    )
    shipped = read_config(_shipped_path(kind))
    settings = (start and start.training_settings(backbone)) or drafter_settings(backbone, kind)
    rate = shipped.stages["draft"].learning_rate
    changes: dict[str, Any] = {
        "model.pretrained": source,
        "drafter": settings._asdict() | {"kind": kind},
        "data": {"train": None, "held_out": 0, "seq_len": seq_len},
        "answers": {
            "count": MAX_DIMENSION,
            "max_new_tokens": min(shipped.answers.max_new_tokens, seq_len // 2),
            "quantize": "int4" if quantize else None,
            "store_states": cpu and devices == 1,
            "state_budget_gb": 20,
        },
        "mesh.fsdp": math.gcd(devices, backbone.width),
        "stages.draft": {
            "steps": MAX_DIMENSION,
            "batch_size": DRAFTER_STAGE["batch_size"] * devices,
            "warmup_steps": DRAFTER_STAGE["warmup_steps"],
            "learning_rate": rate * LATER_RATE_SHARE if start else rate,
        },
        "eval.every": None,
        "checkpoint_every": 100 if cpu else 1000,
        "keep_checkpoints": 1,
    }
    return read_config(_shipped_path(kind), changes)


def drafter_settings(backbone: BackboneConfig, kind: str = Adapters.kind) -> DrafterSettings:
    """The shape of a new drafter on this device."""
    shipped = read_config(_shipped_path(kind)).drafter.fitted_to(backbone)
    most = backbone.layers // 4
    if kind not in (DSpark.kind, Pointer.kind):  # which run none of the backbone's layers
        most = min(most, layers_after_recurrent(backbone))
    return shipped._replace(layers=min(shipped.layers, max(most, 1)))


def _takes_adapters(backbone: BackboneConfig) -> bool:
    return layers_after_recurrent(backbone) > 0 and has_uniform_keys_values(backbone)


def _shipped_path(kind: str) -> Path:
    return SHIPPED / f"{config_name(kind)}{'' if device.current().is_host else '_full'}.yaml"
