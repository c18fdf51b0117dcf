"""TiDAR's drafter: mask tokens that the backbone itself has been trained to fill in.

The mask at position p predicts the token at p. Real tokens and masks train in one forward pass.
"""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import jax.numpy as jnp

from tidar_jax.drafters.masks import MaskDrafter
from tidar_jax.model import layout as layouts
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import DrafterSettings, LayerAdapters
from tidar_jax.model.params import Params
from tidar_jax.model.weights import Weights

if TYPE_CHECKING:
    from tidar_jax.training.objectives.chunks import Scored
    from tidar_jax.training.objectives.objective import LossTerms


@dataclass(frozen=True, kw_only=True)
class JointMasks(MaskDrafter):
    kind: ClassVar[str] = "joint"
    shift: ClassVar[int] = 0
    trains_backbone: ClassVar[bool] = True

    revealed_blocks: bool = False
    """Whether it has trained on partly revealed blocks."""
    reveals_anchor: bool = False
    """A block that runs after its anchor is known has that token in place of its first mask, as in
    Nemotron-Labs-Diffusion. The adapters then apply to such blocks only."""

    def layer_adapters(self, weights: Weights, layout: layouts.Layout) -> LayerAdapters:
        anchor_is_unknown = self.reveals_anchor and layout.real_len
        return super().layer_adapters({} if anchor_is_unknown else weights, layout)

    @property
    def preferred_layout(self) -> Literal["tree", "linear"] | None:
        """Inside the pass that verifies, a block would not know its anchor."""
        return super().preferred_layout or ("linear" if self.reveals_anchor else None)

    @property
    def supports_diffusion(self) -> bool:
        return self.revealed_blocks

    @property
    def blocks_start_with_anchor(self) -> bool:
        return self.reveals_anchor

    @classmethod
    def for_training(cls, backbone: BackboneConfig, settings: DrafterSettings) -> "JointMasks":
        return cls(
            draft_len=1,
            entry_layer=max(backbone.layers - settings.layers, 0),
            adapter_rank=settings.adapter_rank,
            head_width=settings.head_width,
        )

    def loss(self, params: Params, terms: "LossTerms") -> "Scored":
        """The pass includes masks only if the stage's loss has a term for them."""
        tokens, blocks = terms.batch["tokens"], terms.blocks
        (rows, seq_len), layout = tokens.shape, layouts.packed(terms.batch["document"])
        if blocks:
            layout = layouts.add_blocks(
                layout, blocks.origin, blocks.target.shape[2], blocks.stride
            )
            layout = layout.replace(masked=~blocks.revealed.reshape(rows, -1))
            tokens = jnp.hstack([tokens, terms.target_tokens().reshape(rows, -1)])
        output = params.forward(tokens, layout)
        real, masks = jnp.split(output.hidden, [seq_len], axis=1)
        return terms.total(
            terms.drafts(real, masks), terms.next_tokens(real), terms.balance(output.routing)
        )

    def trained_for(self, draft_len: int, revealed_blocks: bool) -> "JointMasks":
        return dataclasses.replace(self, draft_len=draft_len, revealed_blocks=revealed_blocks)
