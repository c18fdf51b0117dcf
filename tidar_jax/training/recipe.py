"""What the loop needs from a recipe, and the parts that the two recipes share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.training.config import TrainConfig
from tidar_jax.training.step import Objective


@dataclass(frozen=True)
class Recipe:
    module: Transformer
    objective: Objective
    rows: Any
    """Training rows, by index."""
    trained: tuple[str, ...]
    """The top-level groups of weights that train."""
    given: Weights = field(default_factory=dict)
    """Host arrays: weights of a trained group start from these, and the others stay frozen."""
    on_checkpoint: Callable[[Weights], None] = lambda weights: None


def drafter_config(config: TrainConfig, backbone: BackboneConfig) -> DrafterConfig:
    """The config's drafter on this backbone, or an error if the two do not fit."""
    section, frozen = config.drafter, config.recipe == "drafter"
    if config.data.seq_len > backbone.context_len:
        raise UsageError(
            f"data.seq_len {config.data.seq_len} is past the context of {backbone.context_len}"
        )
    return DrafterConfig(
        draft_len=section.draft_len,
        shift=int(frozen),
        # The paper has one mask token. A frozen backbone needs help to tell the slots apart.
        mask_embeddings=section.draft_len - 1 if frozen else 1,
        entry_layer=max(backbone.layers - (section.layers or backbone.layers), 0),
        adapter_rank=section.adapter_rank,
        head_width=section.head_width,
        shortlist_size=min(section.shortlist_size, backbone.vocab_size),
        copy_match=section.copy_match,
    )
