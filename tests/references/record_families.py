"""Records a tiny random model of each family in `families/`, with what transformers computes.

pip install torch transformers
PYTHONPATH=LLAMA_CPP_SOURCE:LLAMA_CPP_SOURCE/gguf-py python tests/references/record_families.py

Give names as arguments to record only those models. Windows and original rope lengths are shorter
than the texts. The reply to the short prompt crosses LongRoPE's original length, and the long
prompt already exceeds it.
"""

import json
import shutil
import sys
from pathlib import Path

import conversion
import gguf
import torch
import transformers
from safetensors.torch import save_file

OUT = Path(__file__).parent / "families"
SHORT, LONG, REPLY = 30, 60, 24
TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
SHAPE = TOKENS | {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 128,
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
VISION |= {"image_size": 4, "patch_size": 2}
PLAIN = {"rope_type": "default", "rope_theta": 100.0}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 32}
BOTH = ["sliding_attention", "full_attention"]
NO_HEAD_DIM = {key: value for key, value in SHAPE.items() if key != "head_dim"}
GRANITE = NO_HEAD_DIM | {
    "rope_parameters": PLAIN,
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.25,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = SHAPE | {"rope_parameters": PLAIN, "num_experts": 6, "num_experts_per_tok": 3}
LINEAR_LAYER, FULL_LAYER = "linear_attention", "full_attention"
DELTA_NET = SHAPE | {
    **{"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "rope_parameters": PLAIN | {"partial_rotary_factor": 0.5},
}
MROPE = {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN3_5 = DELTA_NET | {"rope_parameters": PLAIN | MROPE}
QWEN3_5_EXPERTS = {
    **{"num_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
}
QWEN3_5_VISION = {
    **{"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2},
    **{"out_hidden_size": 32, "num_position_embeddings": 4},
}
# Heads of unequal sizes, another kernel size and YaRN, which Qwen's model cards advise.
QWEN3_5_VARIANT = QWEN3_5 | {
    **{"num_hidden_layers": 3, "layer_types": [LINEAR_LAYER, FULL_LAYER, LINEAR_LAYER]},
    **{"linear_value_head_dim": 8, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3},
    "rope_parameters": YARN | MROPE,
}
LFM2 = NO_HEAD_DIM | {
    **{"num_hidden_layers": 4, "layer_types": ["conv", "conv", FULL_LAYER, "conv"]},
    "rope_parameters": PLAIN,
}
MAMBA = GRANITE | {
    **{"num_hidden_layers": 3, "layer_types": [LINEAR_LAYER, FULL_LAYER, LINEAR_LAYER]},
    **{"mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16},
    "shared_intermediate_size": 64,
}
GEMMA4 = SHAPE | {
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "global_head_dim": 32},
    **{"sliding_window": 10, "final_logit_softcapping": 3.0},
    "rope_parameters": {
        "sliding_attention": PLAIN | {"rope_theta": 30.0},
        "full_attention": PLAIN | {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
}
CONFIGS = {
    "mistral": transformers.MistralConfig(**SHAPE, rope_parameters=PLAIN, sliding_window=10),
    "ministral": transformers.MinistralConfig(
        **SHAPE, rope_parameters=LINEAR, sliding_window=10, layer_types=BOTH
    ),
    "ministral3": transformers.Mistral3Config(
        text_config=SHAPE
        | {
            "model_type": "ministral3",
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.5}
            | {"beta_fast": 2.0, "beta_slow": 0.25},
        },
        vision_config=VISION | {"head_dim": 8},
        tie_word_embeddings=False,
    ),
    "gemma3": transformers.Gemma3Config(
        text_config=SHAPE
        | {"num_hidden_layers": 6, "sliding_window": 10, "query_pre_attn_scalar": 16}
        | {"rope_parameters": dict(zip(BOTH, [PLAIN | {"rope_theta": 30.0}, LINEAR], strict=True))},
        vision_config=VISION,
        mm_tokens_per_image=1,
    ),
    "gemma3_text": transformers.Gemma3TextConfig(
        **SHAPE,
        sliding_window=10,
        layer_types=BOTH,
        query_pre_attn_scalar=6,
        rope_parameters=dict(zip(BOTH, [LINEAR | {"rope_theta": 30.0}, YARN], strict=True)),
    ),
    "smollm3": transformers.SmolLM3Config(**SHAPE | {"num_hidden_layers": 4}, rope_parameters=YARN),
    "phi3": transformers.Phi3Config(
        **SHAPE,
        sliding_window=20,
        original_max_position_embeddings=40,
        rope_parameters={
            **{"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
            **{"short_factor": [1.0, 1.25, 1.5, 2.0], "long_factor": [2.0, 3.0, 5.0, 8.0]},
        },
    ),
    "qwen3": transformers.Qwen3Config(
        **SHAPE,
        use_sliding_window=True,
        sliding_window=10,
        max_window_layers=1,
        rope_parameters=YARN | {"attention_factor": 1.3, "truncate": False},
    ),
    "granite": transformers.GraniteConfig(**GRANITE),
    "granitemoe": transformers.GraniteMoeConfig(**GRANITE, **EXPERTS),
    "granitemoeshared": transformers.GraniteMoeSharedConfig(
        **GRANITE | {"intermediate_size": 16},
        **EXPERTS,
        shared_intermediate_size=24,
        tie_word_embeddings=True,
    ),
    "mixtral": transformers.MixtralConfig(
        **SHAPE, **EXPERTS, rope_parameters=PLAIN, sliding_window=10
    ),
    "qwen3_moe": transformers.Qwen3MoeConfig(
        **QWEN3_MOE | {"intermediate_size": 48}, moe_intermediate_size=32, norm_topk_prob=True
    ),
    # Only its second layer has experts: the step leaves out the first and third, and the list the
    # fourth.
    "qwen3_moe_mixed": transformers.Qwen3MoeConfig(
        **QWEN3_MOE | {"num_hidden_layers": 4},
        moe_intermediate_size=16,
        norm_topk_prob=False,
        decoder_sparse_step=2,
        mlp_only_layers=[3],
        use_sliding_window=True,
        sliding_window=10,
    ),
    "qwen3_5": transformers.Qwen3_5Config(
        text_config=QWEN3_5 | {"tie_word_embeddings": True},
        vision_config=QWEN3_5_VISION,
        tie_word_embeddings=True,
    ),
    "qwen3_5_text": transformers.Qwen3_5TextConfig(**QWEN3_5_VARIANT, attention_bias=True),
    "qwen3_5_moe": transformers.Qwen3_5MoeConfig(
        text_config={k: v for k, v in QWEN3_5.items() if k != "intermediate_size"}
        | QWEN3_5_EXPERTS,
        vision_config=QWEN3_5_VISION,
    ),
    "qwen3_5_moe_text": transformers.Qwen3_5MoeTextConfig(
        **QWEN3_5_VARIANT | QWEN3_5_EXPERTS | {"moe_intermediate_size": 8}
    ),
    "qwen3_next": transformers.Qwen3NextConfig(**DELTA_NET, **QWEN3_5_EXPERTS),
    # The MLP's width comes to 64.
    "lfm2": transformers.Lfm2Config(**LFM2 | {"intermediate_size": 72}, block_multiple_of=32),
    "lfm2_biased": transformers.Lfm2Config(
        **LFM2, conv_bias=True, conv_L_cache=4, block_auto_adjust_ff_dim=False, norm_eps=0.01
    ),
    "lfm2_moe": transformers.Lfm2MoeConfig(
        **LFM2 | {"intermediate_size": 64},
        **{"num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2},
        moe_intermediate_size=32,
    ),
    "lfm2_moe_scaled": transformers.Lfm2MoeConfig(
        **LFM2,
        **{"num_dense_layers": 2, "num_experts": 4, "num_experts_per_tok": 2},
        **{"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
        moe_intermediate_size=8,
    ),
    "granitemoehybrid": transformers.GraniteMoeHybridConfig(
        **MAMBA, **EXPERTS, position_embedding_type="nope", tie_word_embeddings=True
    ),
    "granitemoehybrid_dense": transformers.GraniteMoeHybridConfig(
        **MAMBA,
        **{"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
        mamba_n_groups=2,
    ),
    "gpt_oss": transformers.GptOssConfig(
        **SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64},
        **EXPERTS,
        sliding_window=10,
        rope_parameters=YARN | {"truncate": False},
    ),
    # As Gemma 4 E2B. The last two layers read the keys and values of the two before them.
    "gemma4": transformers.Gemma4Config(
        text_config=GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [BOTH[0], *BOTH, *BOTH]}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 64, "pad_token_id": 0},
        vision_config={key: VISION[key] for key in VISION if key != "image_size"}
        | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
    ),
    # As Gemma 4 26B-A4B.
    "gemma4_text": transformers.Gemma4TextConfig(
        **GEMMA4 | {"intermediate_size": 64},
        **{"layer_types": BOTH, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        moe_intermediate_size=32,
        hidden_size_per_layer_input=0,
    ),
    # As Gemma 4 12B.
    "gemma4_unified_text": transformers.Gemma4UnifiedTextConfig(
        **GEMMA4, layer_types=BOTH, attention_k_eq_v=True, num_global_key_value_heads=1
    ),
}
CONVERTED = (
    *("mistral", "ministral3", "gemma3", "smollm3", "phi3"),
    *("granite", "granitemoe", "granitemoeshared", "mixtral", "qwen3_moe"),
)
ALSO_STACKED = ("granitemoe", "mixtral", "qwen3_moe")
"""These are saved a second time, with the tensors that transformers 5 holds in memory."""
PUBLISHED_STACKED = ("qwen3_5_moe",)
"""These are published with those tensors."""


def randomised(model):
    """The default initialisation sets norms to 1, which hides mistakes. All values fit bfloat16."""
    kind = model.config.model_type
    adds_one = kind.startswith(("gemma3", "qwen3_5", "qwen3_next"))
    buffers = [(k, w) for k, w in model.named_buffers() if k.endswith(("_scalar", "expert_bias"))]
    for key, weight in [*model.named_parameters(), *buffers]:
        is_norm = "norm" in key and (not adds_one or "linear_attn" in key)
        weight.normal_(1.0 if is_norm or key.endswith(("scale", "scalar", ".D")) else 0.0, 0.25)
        if key.endswith("A_log"):  # some heads remember the whole text, and some a few tokens
            weight.copy_(torch.linspace(-4, 0.5, len(weight)) + weight)
        if kind == "gpt_oss" and key.endswith(("gate_up_proj", "down_proj")):
            weight.mul_(4 if "gate" in key else 1 / 16)  # so that some activations are clamped
        if key.endswith("sinks"):
            weight.mul_(4).add_(2)
        if kind.startswith("gemma4") and key.endswith(("q_norm.weight", "k_norm.weight")):
            weight.mul_(0.5)  # its attention has no other scale
        if kind.startswith(("gemma4", "granitemoehybrid")) and key.endswith("model.norm.weight"):
            weight[::2] *= -1  # or their scaled and tied embeddings would repeat one token
        weight.copy_(weight.bfloat16())
    return model.eval()


def greedy(model, ids):
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return model.generate(ids, max_new_tokens=REPLY, **options)[0, ids.shape[1] :]


def convert(folder, path):
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(architecture)(
        folder, gguf.LlamaFileType.MOSTLY_BF16, path, model_name="tiny"
    )
    own = getattr(converter, "impl", converter)
    own.set_vocab = own._set_vocab_none
    own._create_vocab_sentencepiece = lambda: [range(SHAPE["vocab_size"])]
    (folder / "tokenizer.model").touch()
    converter.write()
    (folder / "tokenizer.model").unlink()


@torch.no_grad()
def main(names):
    for name in names:
        config = CONFIGS[name]
        torch.manual_seed(0)
        is_multimodal = hasattr(config, "vision_config")
        auto = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
        auto, folder = getattr(transformers, auto), OUT / name
        shutil.rmtree(folder, ignore_errors=True)
        model = randomised(auto.from_config(config)).bfloat16()
        model.save_pretrained(folder, save_original_format=name not in PUBLISHED_STACKED)
        model = auto.from_pretrained(folder, dtype=torch.float32)
        ids = torch.randint(11, SHAPE["vocab_size"], (1, LONG))
        tensors = {
            "prompt": ids[0].int(),
            "logits": model(ids).logits[0, :, ::2].contiguous(),
            "after_short": greedy(model, ids[:, :SHORT]).int(),
            "after_long": greedy(model, ids).int(),
        }
        save_file(tensors, OUT / f"{name}.safetensors")
        if name in ALSO_STACKED:
            model.bfloat16().save_pretrained(OUT / f"{name}_stacked", save_original_format=False)
        if name in CONVERTED:
            convert(folder, OUT / f"{name}.gguf")


if __name__ == "__main__":
    main(sys.argv[1:] or CONFIGS)
