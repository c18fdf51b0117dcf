"""Gemma 4, whose layers differ in their heads, and may share keys and values."""

import dataclasses
from typing import Any

from tidar_jax.checkpoints.families.family import FULL, SLIDING, Family, stack_names
from tidar_jax.errors import UsageError
from tidar_jax.model.layer import Attention, ExpertsBesideMlp, Mlp
from tidar_jax.model.parts.part import FeedForward, Mixer


def _attention(settings: Any, layer: int) -> Mixer:
    window, (head_dim, kv_heads) = settings.window(layer), _head_sizes(settings, layer)
    if window and layer == settings.num_hidden_layers - 1:
        raise UsageError(f"layer_types must end with {FULL}")
    if settings.num_attention_heads % (kv_heads or 1):
        raise UsageError(f"layer {layer}'s num_key_value_heads does not divide num_attention_heads")
    return Attention(
        window=window,
        head_dim=head_dim,
        kv_heads=kv_heads,
        scaled=False,
        value_norm=True,
        keys_as_values=settings.attention_k_eq_v and not window,
        kv_layer=_kv_layer(settings, layer),
    )


def _head_sizes(settings: Any, layer: int) -> tuple[int | None, int | None]:
    """The layer's `head_dim` and `num_key_value_heads`, each None if it is the model's."""
    head_dim = kv_heads = None
    if settings.per_layer_config is not None:
        if sizes := settings.per_layer_config.get(layer):
            head_dim, kv_heads = sizes.head_dim, sizes.num_key_value_heads
    elif not settings.window(layer):
        head_dim = settings.global_head_dim
        kv_heads = settings.num_global_key_value_heads if settings.attention_k_eq_v else None
    return (
        None if head_dim == settings.head_dim else head_dim,
        None if kv_heads == settings.num_key_value_heads else kv_heads,
    )


def _kv_layer(settings: Any, layer: int) -> int | None:
    """One of the last `num_kv_shared_layers` reads the last layer of its type before those."""
    if layer < (first := settings.num_hidden_layers - settings.num_kv_shared_layers):
        return None
    alike = [index for index in range(first) if settings.window(index) == settings.window(layer)]
    if not alike or _head_sizes(settings, alike[-1]) != _head_sizes(settings, layer):
        raise UsageError(f"num_kv_shared_layers leaves no layer whose keys layer {layer} can read")
    return alike[-1]


def _feed_forward(settings: Any, layer: int) -> FeedForward:
    is_wide = settings.use_double_wide_mlp and _kv_layer(settings, layer) is not None
    width = 2 * settings.intermediate_size if is_wide else None
    if not settings.enable_moe_block:
        return Mlp(width=width)
    counts = (settings.num_local_experts, settings.num_experts_per_tok)
    return ExpertsBesideMlp(*counts, settings.moe_intermediate_size, mlp_width=width)


KEYS = (
    *("attention_bias", "sliding_window", "layer_types", "final_logit_softcapping"),
    *("global_head_dim", "num_global_key_value_heads", "per_layer_config", "attention_k_eq_v"),
    *("num_kv_shared_layers", "use_double_wide_mlp"),
)
DEFAULTS = {
    **{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216},
    **{"num_hidden_layers": 30, "num_attention_heads": 8, "num_key_value_heads": 4},
    **{"head_dim": 256, "tie_word_embeddings": True},
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
GEMMA4 = Family(
    "Gemma4ForCausalLM",
    gguf=("gemma4",),
    reads=(
        *(*KEYS, "hidden_size_per_layer_input", "vocab_size_per_layer_input", "enable_moe_block"),
        *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    ),
    aliases={"top_k_experts": "num_experts_per_tok"},
    defaults=DEFAULTS
    | {"max_position_embeddings": 131072, "sliding_window": 512}
    | {"hidden_size_per_layer_input": 256},
    always={
        **{"query_key_norm": True, "output_norms": True},
        **{"activation": "gelu", "scaled_layers": True},
    },
    mixer=_attention,
    feed_forward=_feed_forward,
    slides=lambda settings, layer: (layer + 1) % 6 > 0 and layer + 1 < settings.num_hidden_layers,
    names=stack_names("router.proj", "experts.gate_up_proj", "experts.down_proj"),
    scales_embedding=True,
    rope_types=("linear", "llama3", "yarn", "proportional"),
)

FAMILIES = {
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": dataclasses.replace(
        GEMMA4,
        architecture="Gemma4UnifiedForCausalLM",
        reads=KEYS,
        aliases={},
        defaults=DEFAULTS | {"max_position_embeddings": 262144, "sliding_window": 1024},
    ),
}
