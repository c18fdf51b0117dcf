"""What a GGUF file can say but llama.cpp ignores or refuses, by the file's architecture.

The sources are its `src/models/ARCHITECTURE.cpp` and `llama-context.cpp`.
"""

import math
from collections.abc import Iterator

from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import (
    Attention,
    Experts,
    GatedDeltaNet,
    Mamba2,
    ShortConvolution,
    attention_layers,
    specs_of,
)
from tidar_jax.model.rope import Llama3Scaling, LongRope, Yarn, yarn_magnitude

WITH_WINDOWS = ("gemma3", "gemma4", "gpt-oss")
LIKE_LLAMA = ("llama", "mistral3", "granite", "granitemoe")
WITH_ROPE_DIVISORS = LIKE_LLAMA
WITH_LONGROPE = (*LIKE_LLAMA, "phi3")
WITH_YARN_BETAS = ("mistral3",)
WITH_ALL_BIASES = (*LIKE_LLAMA, "granitehybrid", "gpt-oss")
"""Other architectures support biases only for queries, keys and values."""
WITH_ONLY_EXPERTS = ("granitemoe", "qwen3moe", "qwen35moe", "qwen3next")
WITH_FIRST_LAYERS_DENSE = ("lfm2moe",)
WITH_HEADS_THAT_FILL_THE_WIDTH = ("qwen2", "phi3", "lfm2", "lfm2moe")
GPT_OSS_GATE = (7.0, 1.702)
"""The clamp and the sharpness of the experts' gate, for which GGUF has no keys."""


def difference(config: BackboneConfig, architecture: str) -> str | None:
    """Why llama.cpp would not compute what we do, if the model were written as `architecture`."""
    window = min(spec.mixer.window or config.context_len for spec in specs_of(config))
    if window < config.context_len and architecture not in WITH_WINDOWS:
        return (
            f"llama.cpp ignores its sliding window, and would differ past {window} tokens; export "
            f"a folder, and to get a GGUF file for texts up to that length, set that folder's "
            f"max_position_embeddings to {window} and export it"
        )
    others = [name for name in config.biases if name not in ("query", "key", "value")]
    if others and architecture not in WITH_ALL_BIASES:
        return f"llama.cpp's {architecture} has no bias for the {others[0]} projection"
    fills_width = config.heads * config.head_dim == config.width
    if not fills_width and architecture in WITH_HEADS_THAT_FILL_THE_WIDTH:
        return f"llama.cpp's {architecture} needs head_dim to be hidden_size over the heads"
    blocks = [spec.feed_forward for spec in specs_of(config)]
    experts = [block for block in blocks if isinstance(block, Experts)]
    if 0 < len(experts) < len(blocks) and architecture not in WITH_FIRST_LAYERS_DENSE:
        return "llama.cpp needs experts in every layer or in none; export a folder"
    if not experts and architecture in WITH_ONLY_EXPERTS:
        return f"llama.cpp's {architecture} needs experts"
    if not all(block.normalize for block in experts):
        return "llama.cpp ignores norm_topk_prob = false; export a folder"
    if setting := _rope_difference(config, architecture):
        return f"llama.cpp's {architecture} does not compute its {setting}"
    need = next(_unmet_needs(config, architecture), None)
    return need and f"llama.cpp's {architecture} needs {need}; export a folder"


def _unmet_needs(config: BackboneConfig, architecture: str) -> Iterator[str]:
    for mixer, block in (spec.parts for spec in specs_of(config)):
        if isinstance(mixer, GatedDeltaNet) and mixer.key_dim != mixer.value_dim:
            yield "linear_key_head_dim to equal linear_value_head_dim"
        if isinstance(mixer, Mamba2) and mixer.heads * mixer.value_dim != 2 * config.width:
            yield "mamba_expand = 2"
        if isinstance(mixer, Mamba2) and mixer.projection_bias:
            yield "mamba_proj_bias = false"
        if isinstance(mixer, ShortConvolution) and mixer.bias:
            yield "conv_bias = false"
        if not isinstance(block, Experts):
            continue
        if block.routed_scale != 1:
            yield "routed_scaling_factor = 1"
        if architecture == "lfm2moe" and not block.selection_bias:
            yield "use_expert_bias = true"
        if architecture == "gpt-oss" and (block.clamp, block.sharpness) != GPT_OSS_GATE:
            yield "swiglu_limit = {} and swiglu_alpha = {}".format(*GPT_OSS_GATE)
    if architecture == "gpt-oss" and (config.tied_embeddings or "output" not in config.biases):
        yield "tie_word_embeddings = false and attention_bias = true"
    if architecture == "gemma4":
        layers = attention_layers(config).values()
        with_keys = sum(layer.kv_layer is None for layer in layers)
        sources = {(bool(m.window), m.kv_layer) for m in layers if m.kv_layer is not None}
        if with_keys < 2 or sources - {(True, with_keys - 2), (False, with_keys - 1)}:
            yield "a sliding and then a full layer just before those that share keys and values"


def _rope_difference(config: BackboneConfig, architecture: str) -> str | None:
    scaling = config.rope_scaling
    if isinstance(scaling, Llama3Scaling) or config.rope_divisors:
        return None if architecture in WITH_ROPE_DIVISORS else "llama3 rope scaling"
    if isinstance(scaling, LongRope) and architecture not in WITH_LONGROPE:
        return "longrope scaling"
    if not isinstance(scaling, Yarn):
        return None
    if not scaling.truncate:
        return "YaRN with truncate = false"
    has_usual_betas = (scaling.beta_fast, scaling.beta_slow) == (Yarn.beta_fast, Yarn.beta_slow)
    if not has_usual_betas and architecture not in WITH_YARN_BETAS:
        return "YaRN beta_fast and beta_slow"
    # It would apply an attention factor to the layers that have a rope of their own too.
    has_usual_factor = math.isclose(scaling.magnitude, yarn_magnitude(scaling.factor), rel_tol=1e-6)
    mixers = [spec.mixer for spec in config.layer_specs]
    if not has_usual_factor and any(isinstance(m, Attention) and m.rope for m in mixers):
        return "YaRN attention_factor"
    return None
