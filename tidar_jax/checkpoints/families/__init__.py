"""The model families, by their `model_type`. Each entry says how one differs from Llama."""

from tidar_jax.checkpoints.families import attention_only, gemma4, hybrids
from tidar_jax.checkpoints.families.family import (
    GGUF_NAMES,
    LLAMA_NAMES,
    Family,
    TensorNames,
    gguf_names_of,
    names_of,
)

__all__ = ["GGUF_NAMES", "LLAMA_NAMES", "Family", "TensorNames", "gguf_names_of", "names_of"]

FAMILIES = attention_only.FAMILIES | gemma4.FAMILIES | hybrids.FAMILIES
MULTIMODAL = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "mistral3": ("Mistral3ForConditionalGeneration", "mistral"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}
"""For each multimodal `model_type`: its class name, and its text model's default family."""
