"""A drafter's own weights in 8 bits, for the CPU kernels.

Drafting costs the time to read its weights, and rounding them can change a draft but never the
output. Masks that run alone read a copy of their layers, with the adapters added in.
"""

import numpy as np

from tidar_jax.kernels.matmul import pack_rounded
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.layer import GROUPS
from tidar_jax.model.weights import Weights

MASK_LAYERS = "mask_layers"


def with_rounded_drafter(
    weights: Weights, config: BackboneConfig, drafting: DrafterConfig
) -> Weights:
    """Only for a drafter whose masks join late. A joint model's may have a say in the output."""
    if not (drafting.shift and drafting.entry_layer):
        return weights
    drafter = weights["drafter"]
    layers = {
        f"layer_{index}": _merged(
            weights["backbone"][f"layer_{index}"], drafter.get(f"adapters_{index}")
        )
        for index in range(drafting.entry_layer, config.layers)
    }
    rounded = {MASK_LAYERS: layers, "drafter": _rounded(drafter, "head_in", "head_out")}
    if "shortlist" in weights:
        rounded["shortlist"] = _rounded(weights["shortlist"], "readout")
    return weights | rounded


def _merged(layer: Weights, adapters: Weights | None) -> Weights:
    merged = dict(layer)
    for group, names in GROUPS.items():
        for name in names:
            matrix = layer[name].astype(np.float32)
            if adapters:
                matrix += np.matmul(adapters[name], adapters[group], dtype=np.float32)
            merged[name] = pack_rounded(matrix)
    return merged


def _rounded(weights: Weights, *names: str) -> Weights:
    return weights | {name: pack_rounded(weights[name]) for name in names if name in weights}
