"""The drafter that `tidar teach` trains: masks with low-rank adapters, on a frozen backbone.

The masks usually run through the last few layers only. The mask at position p predicts the token at
p + 1, as a real token does. Nothing here can change the model's output, only its drafts.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import jax.numpy as jnp
import numpy as np

from tidar_jax.drafters.masks import MaskDrafter
from tidar_jax.model import layout as layouts
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import DraftCost, DrafterSettings, LayerAdapters
from tidar_jax.model.host_weights import Deferred, floats
from tidar_jax.model.layer import active_weights, adapted_weights, routed_weights
from tidar_jax.model.params import Params
from tidar_jax.model.quantization import block_formats, quantize_named, quantize_weight
from tidar_jax.model.weights import Weights

if TYPE_CHECKING:
    from tidar_jax.training.objectives.chunks import Scored
    from tidar_jax.training.objectives.objective import LossTerms

FORMAT = "Q8_0"
MASK_LAYERS = "mask_layers"
"""The key of the weights that hold 8-bit copies of the masks' layers, with the adapters merged."""


@dataclass(frozen=True, kw_only=True)
class Adapters(MaskDrafter):
    kind: ClassVar[str] = "adapters"
    block_formats: ClassVar[tuple[str, ...]] = (FORMAT,)

    skips_experts: bool = False
    """Whether the masks leave out the routed experts of a mixture of experts. Masks that go through
    one layer draft as well without them, and then decode and train faster."""

    def layer_adapters(self, weights: Weights, layout: layouts.Layout) -> LayerAdapters:
        adapters = super().layer_adapters(weights, layout)
        return adapters._replace(masks_skip_experts=self.skips_experts)

    def decoding_weights(
        self, weights: Weights, backbone: BackboneConfig, cpu_kernels: bool
    ) -> Weights:
        """On the CPU kernels, drafting costs the time to read its weights, so they get 8 bits."""
        if not (cpu_kernels and self.entry_layer):
            return weights
        layers, drafter = weights["backbone"], weights["drafter"]
        changed = {"drafter": quantize_named(drafter, FORMAT, "head_in", "head_out")}
        if "shortlist" in weights:
            changed["shortlist"] = quantize_named(weights["shortlist"], FORMAT, "readout")
        adapted = {
            i: adapted_weights(backbone, i) for i in range(self.entry_layer, backbone.layers)
        }
        # An adapter that corrects no single matrix, such as the experts' bypass, cannot be merged.
        can_merge = all(
            set(members) <= set(layers[f"layer_{index}"])
            for index, groups in adapted.items()
            for members in groups.values()
        )
        if can_merge and not block_formats(layers):
            changed[MASK_LAYERS] = {
                f"layer_{i}": _merged(layers[f"layer_{i}"], drafter.get(f"adapters_{i}"), groups)
                for i, groups in adapted.items()
            }
        return weights | changed

    def block_model(self, params: Params) -> Params:
        if MASK_LAYERS not in params.weights:
            return params
        module = params.module.clone(drafter=dataclasses.replace(self, adapter_rank=0))
        backbone = params.weights["backbone"] | params.weights[MASK_LAYERS]
        return params.replace(module=module, weights=params.weights | {"backbone": backbone})

    def cost(self, backbone: BackboneConfig, weights: Weights) -> DraftCost:
        cost, last = super().cost(backbone, weights), backbone.layers - 1
        skipped = self.skips_experts * routed_weights(backbone, last)
        share = cost.layer_share * (1 - skipped / active_weights(backbone, last))
        return cost._replace(layer_share=share, quantized=MASK_LAYERS in weights)

    @classmethod
    def for_training(cls, backbone: BackboneConfig, settings: DrafterSettings) -> "Adapters":
        return cls(
            draft_len=1,
            # A frozen backbone cannot tell the slots apart unless each has its own embedding.
            mask_embeddings=settings.draft_len - 1,
            entry_layer=max(backbone.layers - settings.layers, 0),
            adapter_rank=settings.adapter_rank,
            head_width=settings.head_width,
            shortlist_size=min(settings.shortlist_size, backbone.vocab_size),
            lookup_match=settings.copy_match,
            skips_experts=settings.layers == 1
            and routed_weights(backbone, backbone.layers - 1) > 0,
        )

    def training_settings(self, backbone: BackboneConfig) -> DrafterSettings:
        return DrafterSettings(
            draft_len=self.mask_embeddings + 1,
            layers=backbone.layers - self.entry_layer,
            adapter_rank=self.adapter_rank,
            head_width=self.head_width,
            shortlist_size=self.shortlist_size,
            copy_match=self.lookup_match,
        )

    def loss(self, params: Params, terms: "LossTerms") -> "Scored":
        """Only the masks run. They attend to the backbone's stored keys and values."""
        assert terms.blocks is not None
        entry, final, keys_values = terms.backbone_states()
        layout = layouts.blocks_alone(terms.blocks.origin, terms.blocks.target.shape[2])
        masks = params.forward(jnp.zeros_like(layout.position), layout, keys_values, entry).hidden
        return terms.drafts(final, masks)


def _merged(layer: Weights, adapters: Weights | None, groups: dict[str, Any]) -> Weights:
    def read(group: str, name: str) -> np.ndarray:
        matrix = floats(layer[name]).astype(np.float32)
        if adapters:
            matrix += np.matmul(adapters[name], adapters[group], dtype=np.float32)
        return matrix

    return layer | {
        name: quantize_weight(
            Deferred(layer[name].shape, "float32", functools.partial(read, group, name)), FORMAT
        )
        for group, names in groups.items()
        for name in names
    }
