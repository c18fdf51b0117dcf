"""What a GGUF file can say but llama.cpp ignores or refuses, by the file's architecture.

The sources are its `src/models/ARCHITECTURE.cpp` and `llama-context.cpp`.
"""

import math

from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import Attention, Experts, specs_of
from tidar_jax.model.rope import Llama3Scaling, LongRope, Yarn, yarn_magnitude

WITH_WINDOWS = ("gemma3",)
LIKE_LLAMA = ("llama", "mistral3", "granite", "granitemoe")
WITH_ROPE_DIVISORS = LIKE_LLAMA
WITH_LONGROPE = (*LIKE_LLAMA, "phi3")
WITH_YARN_BETAS = ("mistral3",)
WITH_ALL_BIASES = LIKE_LLAMA
"""Other architectures support biases only for queries, keys and values."""
WITH_ONLY_EXPERTS = ("granitemoe", "qwen3moe")
WITH_HEADS_THAT_FILL_THE_WIDTH = ("qwen2", "phi3")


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
    if 0 < len(experts) < len(blocks):
        return "llama.cpp needs experts in every layer or in none; export a folder"
    if not experts and architecture in WITH_ONLY_EXPERTS:
        return f"llama.cpp's {architecture} needs experts"
    if not all(block.normalize for block in experts):
        return "llama.cpp ignores norm_topk_prob = false; export a folder"
    if setting := _rope_difference(config, architecture):
        return f"llama.cpp's {architecture} does not compute its {setting}"
    return None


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
