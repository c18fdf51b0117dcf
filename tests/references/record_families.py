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
GRANITE = {key: value for key, value in SHAPE.items() if key != "head_dim"} | {
    "rope_parameters": PLAIN,
    "attention_multiplier": 0.15,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.25,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_MOE = SHAPE | {"rope_parameters": PLAIN, "num_experts": 6, "num_experts_per_tok": 3}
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
}
CONVERTED = (
    *("mistral", "ministral3", "gemma3", "smollm3", "phi3"),
    *("granite", "granitemoe", "granitemoeshared", "mixtral", "qwen3_moe"),
)
ALSO_STACKED = ("granitemoe", "mixtral", "qwen3_moe")
"""These are saved a second time, with the tensors that transformers 5 holds in memory."""


def randomised(model):
    """The default initialisation sets norms to 1, which hides mistakes. All values fit bfloat16."""
    for key, weight in model.named_parameters():
        is_gemma = "gemma" in model.config.model_type
        weight.normal_(1.0 if "norm" in key and not is_gemma else 0.0, 0.25)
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
        randomised(auto.from_config(config)).bfloat16().save_pretrained(folder)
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
