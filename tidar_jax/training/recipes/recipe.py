"""What the loop needs from a recipe, and the parts that the two recipes share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from tidar_jax.data.sources import Source
from tidar_jax.engine.loading.runtime import compute_dtype
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.evaluation.held_out import HeldOut


class Part(NamedTuple):
    """One source's share of a stage's data."""

    name: str
    rows: Any
    """By index."""
    weight: float
    digest: str
    """Changes with the rows."""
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
    """Host arrays: weights that train start from these, and the others stay frozen."""
    on_checkpoint: Callable[[DrafterConfig, Weights], None] = lambda drafting, weights: None
    fingerprint: str | None = None
    """Of the pretrained backbone."""


def build_module(config: TrainConfig, backbone: BackboneConfig) -> Transformer:
    """The config's drafter on this backbone, untrained, or an error if the two do not fit."""
    section = config.drafter.fitted_to(backbone)
    frozen, phases = config.recipe == "drafter", config.timeline()
    if (seq_len := max(phase.data.seq_len for phase in phases)) > backbone.context_len:
        raise UsageError(f"data.seq_len {seq_len} is past the context of {backbone.context_len}")
    drafting = DrafterConfig(
        draft_len=1,
        shift=int(frozen),
        # The paper has one mask token. A frozen backbone needs help to tell the slots apart.
        mask_embeddings=section.draft_len - 1 if frozen else 1,
        entry_layer=max(backbone.layers - section.layers, 0),
        adapter_rank=section.adapter_rank,
        head_width=section.head_width,
        shortlist_size=min(section.shortlist_size, backbone.vocab_size),
        copy_match=section.copy_match,
        joint=not frozen,
    )
    return Transformer(backbone, drafting, compute_dtype(config.dtype), remat=config.remat)


def module_at(config: TrainConfig, module: Transformer, step: int) -> Transformer:
    """The module with what its masks have trained for by this step: their latest K, and more."""
    drafting = module.drafting
    for phase in config.timeline():
        if phase.begin < step and phase.stage.loss.mask_terms:
            revealed = drafting.revealed_blocks or phase.stage.reveal > 0
            drafting = dataclasses.replace(
                drafting, draft_len=phase.draft_len, revealed_blocks=revealed
            )
    return module.clone(drafting=drafting)
