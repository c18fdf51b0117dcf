"""What the loop needs from a recipe, and the parts that the two recipes share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from tidar_jax.data.sources import Source
from tidar_jax.drafters.descriptions import kind_named
from tidar_jax.engine.loading.runtime import compute_dtype
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.layer import layers_after_recurrent, recurrent_layers
from tidar_jax.model.parts.recurrent import NO_MASKS
from tidar_jax.model.transformer import Transformer, check_states_can_be_stored
from tidar_jax.model.weights import Weights
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.evaluation.held_out import HeldOut

DEFAULT_KINDS = {"joint": "joint", "drafter": "adapters"}
"""The kind of drafter that each recipe trains unless `drafter.kind` is set."""


class Part(NamedTuple):
    """One source's share of a stage's data."""

    name: str
    rows: Any
    """Training rows, which can be read by index."""
    weight: float
    digest: str
    """It changes whenever the rows do."""
    sources: tuple[Source, ...]
    """What the rows were read from."""
    has_chats: bool = False
    counts: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Recipe:
    module: Transformer
    data: dict[str, list[Part]]
    """By the stage's name."""
    held_out: HeldOut | None
    given: Weights
    """Host arrays: the frozen weights, and the initial values of trained weights that have one."""
    on_checkpoint: Callable[[Drafter, Weights], None] = lambda drafter, weights: None
    fingerprint: str | None = None
    """The pretrained backbone's fingerprint."""


def build_module(config: TrainConfig, backbone: BackboneConfig) -> Transformer:
    """Returns this backbone with the config's untrained drafter."""
    if (seq_len := max(phase.data.seq_len for phase in config.timeline())) > backbone.context_len:
        raise UsageError(f"data.seq_len {seq_len} is past the context of {backbone.context_len}")
    kind = kind_named(config.drafter.kind or DEFAULT_KINDS[config.recipe])
    if config.recipe != (recipe := "joint" if kind.trains_backbone else "drafter"):
        raise UsageError(f"drafter.kind {kind.kind} needs recipe: {recipe}")
    drafter = kind.for_training(backbone, config.drafter.fitted_to(backbone))
    drafter = drafter.with_confidence_head(any(s.loss.confidence for s in config.stages.values()))
    _check_recurrent_layers(backbone, drafter)
    if not drafter.trains_backbone:
        check_states_can_be_stored(backbone, drafter.entry_layer)
    return Transformer(backbone, drafter, compute_dtype(config.dtype), remat=config.remat)


def _check_recurrent_layers(backbone: BackboneConfig, drafter: Drafter) -> None:
    if not (recurrent := recurrent_layers(backbone)):
        return
    if drafter.trains_backbone:
        raise UsageError(f"the joint recipe is not defined for a hybrid model, since {NO_MASKS}")
    if drafter.masks_share_pass and drafter.entry_layer <= max(recurrent):
        left = layers_after_recurrent(backbone)
        advice = f"set drafter.layers to {left}" if left else "this model's last layer is one"
        raise UsageError(f"{NO_MASKS}; {advice}. The kinds pointer and dspark need no such layer")


def module_at(config: TrainConfig, module: Transformer, step: int) -> Transformer:
    """The module as it is after this step, with the K that its drafter was last trained for."""
    drafter = module.drafter
    for phase in config.timeline():
        if phase.begin < step and phase.stage.loss.mask_terms:
            revealed = drafter.supports_diffusion or phase.stage.reveal > 0
            drafter = drafter.trained_for(phase.draft_len, revealed)
    return module.clone(drafter=drafter)
