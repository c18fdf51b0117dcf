"""Records what transformers computes, for the tests to compare with.

pip install torch transformers && python tests/references/record.py
"""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "Why is the sky blue? Answer for a naïve child."}]
SHAPE = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 300.0}
TINY = {
    "llama": transformers.LlamaConfig(
        **SHAPE, rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True
    ),
    "qwen2": transformers.Qwen2Config(
        **SHAPE, rope_parameters=PLAIN_ROPE, tie_word_embeddings=True
    ),
    "qwen3": transformers.Qwen3Config(**SHAPE, rope_parameters=PLAIN_ROPE, head_dim=16),
}


def record(name, model, prompt, vocabulary_stride=1):
    ids = torch.tensor([prompt])
    negative = ids[:, 3:14]

    def reply(**options):
        text = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, do_sample=False, **options
        )
        return text[0, len(prompt) :]

    tensors = {
        "prompt": ids[0],
        "logits": model(ids).logits[0, :, ::vocabulary_stride].contiguous(),
        "greedy": reply(),
        "guided": reply(guidance_scale=2.5),
        "negative_prompt": negative[0].clone(),
        "guided_away": reply(guidance_scale=2.5, negative_prompt_ids=negative),
    }
    save_file(tensors, HERE / f"{name}.safetensors")


@torch.no_grad()
def main():
    torch.manual_seed(0)
    for name, config in TINY.items():
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        # The default start has unit norms and zero biases, which would hide mistakes in both.
        for key, weight in model.named_parameters():
            weight.normal_(1.0 if "norm" in key else 0.0, 0.25)
        model.save_pretrained(HERE / name, max_shard_size="60KB" if name == "llama" else "1GB")
        record(name, model, torch.randint(100, (40,)).tolist())

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    record("smollm2", model, prompt, vocabulary_stride=128)


if __name__ == "__main__":
    main()
