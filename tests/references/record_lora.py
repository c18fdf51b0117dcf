"""Records LoRAs that PEFT made for the tiny models, and its logits with each, in `lora/`.

pip install torch transformers peft && python tests/references/record_lora.py
"""

import os
import shutil
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent
OUT, PROMPT = HERE / "lora", torch.arange(20, 44, 2)[None]
ATTENTION = ["q_proj", "v_proj"]
CASES = {
    "patterns": (
        "qwen2",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"v_proj": 3, r"^model\.layers\.1\.mlp\.up_proj": 1},
            "alpha_pattern": {"layers.0.mlp.down_proj": 11},
        },
    ),
    "dora": ("qwen2", {"target_modules": ATTENTION, "use_dora": True, "layers_to_transform": [1]}),
    "biases": ("qwen2", {"target_modules": ATTENTION, "bias": "all", "lora_bias": True}),
    "saved": ("qwen2", {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "norm"]}),
    "tied": (
        "qwen2",
        {
            "target_modules": ATTENTION,
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
    ),
    "embedding": ("qwen2", {"target_modules": ["embed_tokens"]}),
    "tied_embedding": ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "new_tokens": ("qwen2", {"target_modules": ATTENTION}),
    "fused": ("families/phi3", {"target_modules": ["qkv_proj", "gate_up_proj", "lm_head"]}),
    "multimodal": (
        "families/gemma3",
        {"target_modules": ["q_proj"], "modules_to_save": ["k_norm"]},
    ),
    "beside_experts": ("families/granitemoe", {"target_modules": ATTENTION}),
}


@torch.no_grad()
def main():
    os.chdir(HERE)  # so that each base's path is relative
    shutil.rmtree(OUT, ignore_errors=True)
    logits = {}
    for name, (base, options) in CASES.items():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        if name == "new_tokens":
            model.resize_token_embeddings(104)
        config = peft.LoraConfig(r=2, lora_alpha=5, task_type="CAUSAL_LM", **options)
        model = peft.get_peft_model(model, config).eval()
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
        model.save_pretrained(OUT / name, save_embedding_layers=name in ("new_tokens", "embedding"))
        (OUT / name / "README.md").unlink()
        logits[name] = model(PROMPT).logits[0, -4:].clone()
    save_file(logits | {"prompt": PROMPT[0].int()}, HERE / "lora.safetensors")


if __name__ == "__main__":
    main()
