"""What a kind of drafter in a file of your own is made from. See docs/research.md."""

from tidar_jax.decoding.sources.block import BlockSource
from tidar_jax.decoding.state import take
from tidar_jax.kernels.matmul import project
from tidar_jax.model.drafter import DraftCost, Drafter
from tidar_jax.model.parts.part import WeightSpec
from tidar_jax.model.weights import fan_in_normal, rms_norm

__all__ = [
    "BlockSource",
    "DraftCost",
    "Drafter",
    "WeightSpec",
    "fan_in_normal",
    "project",
    "rms_norm",
    "take",
]
