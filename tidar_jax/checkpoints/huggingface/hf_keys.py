"""Which keys of a `config.json` are refused. `hf_settings.Settings` has those that we implement.

Every key that transformers computes with, in any of our families, is in one of the two places;
tests/checkpoints/test_config_keys.py checks this against the source of transformers. Any other key
is ignored, as it is there.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

from tidar_jax.checkpoints.families import FAMILIES
from tidar_jax.errors import UsageError

OPTIONAL: dict[str, tuple[Any, ...]] = {
    "sliding_window": (),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "query_pre_attn_scalar": (),
    "rope_local_base_freq": (),
    "no_rope_layers": (),
    "llama_4_scaling_beta": (0,),
    "attention_multiplier": (),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling"), (1,)),
    **dict.fromkeys(("num_experts", "num_local_experts", "shared_intermediate_size"), (0,)),
    "shared_expert_intermediate_size": (0,),
    **dict.fromkeys(("final_logit_softcapping", "per_layer_config"), ()),
}
"""Keys that only some families honour. In any other, each must be null or have a value given here.
Some also honour `layer_types`, `mask_token_id`, and the two for biases, which the tensors check."""
NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("dual_chunk_attention_config", "sparse_attention"), ()),
    **dict.fromkeys(("attn_logit_softcapping", "clip_qkv", "attention_chunk_size"), ()),
    "n_routed_experts": (0,),
    "use_bidirectional_attention": (False, "vision"),
    "output_gate_type": ("swish", "silu"),
    "time_step_limit": ([0, math.inf], [0, {"__float__": "Infinity"}]),
    **dict.fromkeys(("rope_interleaved", "lm_head_bias"), (False,)),
    **dict.fromkeys(("logit_scale", "full_attn_mod", "interpolate_factor"), (1,)),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "kv_sharing_modes": (),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
    "dlm_paradigm": ("bidirectional", "block_diff", "autoregressive"),
}
"""Keys that would change the forward pass, each with the values that do not."""
IGNORED_KEYS = {
    *("architectures", "auto_map", "dtype", "torch_dtype", "use_cache", "tokenizer_class"),
    *("bos_token_id", "pad_token_id", "sep_token_id", "unk_token_id", "name_or_path"),
    *("attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "pretraining_tp"),
    *("attn_implementation", "cache_implementation", "transformers.js_config", "is_llama_config"),
    *("ar_loss_weight", "dlm_loss_weight", "dp_varying_mask_ratio", "use_mrope"),
    *("output_attentions", "output_hidden_states", "return_dict", "chunk_size_feed_forward"),
    *("id2label", "label2id", "num_labels", "problem_type", "gradient_checkpointing"),
    *("output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("unsloth_fixed", "mamba_chunk_size"),
}
"""Keys that do not affect the logits. For a family that is not in transformers, any other unknown
key is refused."""
ACTIVATIONS = {"silu": ("silu", "swish"), "gelu": ("gelu_pytorch_tanh", "gelu_new")}


def check(raw: Mapping[str, Any], name: str, implemented: Collection[str], where: Any) -> None:
    """Raises if the config of a model of the family `name` asks for what we do not compute."""
    family = FAMILIES[name]
    activations = ACTIVATIONS[family.always.get("activation", "silu")]
    allowed = {key: OPTIONAL[key] for key in OPTIONAL if key not in family.reads} | NOT_IMPLEMENTED
    allowed |= dict.fromkeys(("hidden_act", "hidden_activation"), activations)
    for key, values in allowed.items():
        if raw.get(key) is not None and raw[key] not in values:
            raise UsageError(
                f"{where} sets {key} = {raw[key]}, which is not implemented for {name}"
            )
    if family.in_transformers:
        return
    known = {*implemented, *allowed, *IGNORED_KEYS}
    for key, value in raw.items():
        is_record = key.startswith("_") or key.endswith("_version")
        if value is not None and key not in known and not is_record:
            raise UsageError(
                f"{where} sets {key} = {value}, which the code that comes with {name} models may "
                "compute with; remove the key if it does not"
            )
