"""What a family's entry holds. The defaults are Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tidar_jax.model.layer import Attention, Mlp
from tidar_jax.model.parts.part import FeedForward, Mixer

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
"""The types of layer."""

TensorNames = Mapping[str, str]
"""A file's names for our weights. Weights that share a name are fused into one tensor.

The parts of a layer name their own tensors, so a family lists only the names that differ.
"""

LLAMA_NAMES: TensorNames = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "readout": "lm_head",
    "layer": "model.layers.{}",
}
GGUF_NAMES: TensorNames = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "readout": "output",
    "layer": "blk.{}",
}


def _attention(settings: Any, layer: int) -> Mixer:
    return Attention(window=settings.window(layer), rotary=settings.rotates(layer))


def _mlp(settings: Any, layer: int) -> FeedForward:
    return Mlp()


@dataclass(frozen=True)
class Family:
    architecture: str
    """The model's class name, as listed under `architectures` in `config.json`."""
    gguf: tuple[str, ...] = ()
    """The architecture names that its GGUF files may have. An export uses the first."""
    reads: tuple[str, ...] = ()
    """The keys of `hf_keys.OPTIONAL` and `hf_settings.PartSettings` that apply to this family."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Its own names for keys of `hf_settings.Settings`. They win over the usual names."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The defaults in transformers for keys that `config.json` leaves out."""
    always: Mapping[str, Any] = field(default_factory=dict)
    """Fixed values for fields of `BackboneConfig` that no config key sets."""
    mixer: Callable[[Any, int], Mixer] = _attention
    feed_forward: Callable[[Any, int], FeedForward] = _mlp
    """`mixer` and `feed_forward` build a layer's parts from the `Settings` and its index."""
    mlp_width: Callable[[Any], int] = lambda settings: settings.intermediate_size
    layer_types: Mapping[str, str] = field(default_factory=lambda: {FULL: FULL, SLIDING: SLIDING})
    """What each entry of `layer_types` means. An export writes the first name of each type."""
    slides: Callable[[Any, int], bool] = lambda settings, layer: True
    """Whether a layer has the sliding window, if `layer_types` does not say."""
    names: TensorNames = field(default_factory=dict)
    """The tensor names in published checkpoints and in exports."""
    stacked_names: TensorNames = field(default_factory=dict)
    """The tensor names that differ when transformers 5 saves with `save_original_format=False`."""
    interleaves_experts: bool = False
    """Whether the stacks of experts are `[inputs, outputs]`, with alternating gates and ups."""
    gguf_names: TensorNames = field(default_factory=dict)
    gguf_interleaves: bool = False
    """Whether llama.cpp's RoPE pairs adjacent dimensions, instead of the two halves of a head."""
    scales_embedding: bool = False
    """Whether embeddings are multiplied by the square root of the width."""
    norm_offset: float = 0.0
    """The constant that transformers adds to norm weights. We and GGUF files store the sum."""
    rope_types: tuple[str, ...] = ("linear", "llama3", "yarn", "longrope")
    """The RoPE scaling types that transformers accepts for this family, and so exports may use."""
    in_transformers: bool = True
    """Whether transformers implements it. If not, it is exported as an equivalent family."""


def names_of(family: Family) -> TensorNames:
    return {**LLAMA_NAMES, **family.names}


def gguf_names_of(family: Family) -> TensorNames:
    return {**GGUF_NAMES, **family.gguf_names}


def stack_names(router: str, gate_and_up: str, down: str) -> TensorNames:
    """Returns the tensor names for a layer whose experts are stored as two stacked tensors."""
    fused = dict.fromkeys(("expert_gate", "expert_up"), gate_and_up)
    return {"router": router, **fused, "expert_down": down}


STACKED_NAMES = stack_names("mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
