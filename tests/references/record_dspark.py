"""Records a tiny DSpark drafter, its reference's passes, and llama.cpp's conversion of its export.

pip install torch transformers && pip install --no-deps nemo-automodel==0.7.0
PYTHONPATH=LLAMA_CPP_SOURCE:LLAMA_CPP_SOURCE/gguf-py python tests/references/record_dspark.py

The reference is NVIDIA's port of DeepSpec's model and loss. DeepSpec itself is not a package.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import conversion
import gguf
import torch
import transformers
from nemo_automodel.components.speculative.dspark import Qwen3DSparkModel, compute_dspark_loss
from safetensors.torch import load_file, save_file

from tidar_jax.checkpoints.drafters import draft_model
from tidar_jax.checkpoints.sources import read_model

HERE = Path(__file__).parent
FOLDER, TARGET = HERE / "dspark", HERE / "families/smollm3"
BLOCK, PROMPT, REPLY, SHORTLIST = 3, 21, 24, 40
SETTINGS = {
    **{"architectures": ["Qwen3DSparkModel"], "block_size": BLOCK, "mask_token_id": 5},
    **{"target_layer_ids": [0, 2], "num_anchors": 512, "markov_rank": 8},
    **{"markov_head_type": "vanilla", "enable_confidence_head": True},
    "confidence_head_with_markov": True,
}


def reference(config, target):
    config = transformers.Qwen3Config(**config, attn_implementation="sdpa")
    drafter = Qwen3DSparkModel(config).float().eval()
    drafter.initialize_embeddings_and_head(
        embed_tokens=target.model.embed_tokens, lm_head=target.lm_head
    )
    return drafter


def passes(drafter, target, text):
    """The greedy chain after each of the reply's tokens, and the loss over the reply."""
    states = target(text, output_hidden_states=True).hidden_states
    tapped = torch.cat([states[layer + 1] for layer in drafter.target_layer_ids], -1)
    chains = []
    for anchor in range(PROMPT, text.shape[1]):
        block = torch.tensor([[text[0, anchor], *[drafter.mask_token_id] * (BLOCK - 1)]])
        hidden = drafter._forward_backbone(
            position_ids=torch.arange(anchor + BLOCK)[None],
            noise_embedding=drafter.embed_tokens(block),
            target_hidden_states=tapped[:, :anchor],
        )
        tokens, logits = drafter.sample_draft_tokens(
            drafter.compute_logits(hidden), first_prev_token_ids=block[:, 0], hidden_states=hidden
        )
        previous = torch.cat([block[:, :1], tokens[:, :-1]], 1)
        chains.append((logits[0], drafter.predict_confidence_step(hidden, previous)[0].sigmoid()))
    logits, confidence = map(torch.stack, zip(*chains, strict=True))

    is_reply = (torch.arange(text.shape[1]) >= PROMPT)[None].float()
    outputs = drafter(text, tapped, is_reply, states[-1])
    shares = {"ce_loss_alpha": 0.1, "l1_loss_alpha": 0.9, "confidence_head_alpha": 1}
    _, terms = compute_dspark_loss(outputs=outputs, loss_decay_gamma=4, return_terms=True, **shares)
    losses = torch.stack(
        [terms[name] for name in ("ce_loss", "l1_loss", "confidence_loss", "loss")]
    )
    return {"logits": logits, "confidence": confidence, "losses": losses, "tapped": tapped[0]}


def export_with_shortlist(folder):
    model = read_model(TARGET, FOLDER)
    drafter = dataclasses.replace(model.drafter, shortlist=torch.arange(SHORTLIST).numpy())
    draft_model.write_folder(dataclasses.replace(model, drafter=drafter), folder)


def convert(folder, path):
    model_class = conversion.get_model_class("Qwen3DSparkModel")
    kind = gguf.LlamaFileType.MOSTLY_BF16
    converter = model_class(folder, kind, path, model_name="tiny", target_model_dir=TARGET)
    # The converter takes this method from the model's class, and the model has no tokenizer.
    conversion.get_model_class("SmolLM3ForCausalLM").set_vocab = model_class._set_vocab_none
    converter.write()


def main():
    target = transformers.AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.float32)
    config = json.loads((HERE / "dflash/config.json").read_text()) | SETTINGS
    del config["dflash_config"], config["auto_map"]
    drafter = reference(config, target)
    for name, weight in drafter.named_parameters():
        if weight.requires_grad:
            weight.copy_(weight.normal_(1.0 if "norm" in name else 0.0, 0.25).bfloat16())
    FOLDER.mkdir(exist_ok=True)
    weights = {name: weight.bfloat16() for name, weight in drafter.state_dict().items()}
    save_file(weights, FOLDER / "model.safetensors")
    (FOLDER / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    text = torch.randint(11, 64, (1, PROMPT))
    for _ in range(REPLY):
        text = torch.cat([text, target(text).logits[:, -1:].argmax(-1)], 1)
    recorded = {"text": text[0].int()} | passes(drafter, target, text)
    with tempfile.TemporaryDirectory() as work:
        export_with_shortlist(exported := Path(work))
        drafter = reference(json.loads((exported / "config.json").read_text()), target)
        left = drafter.load_state_dict(load_file(exported / "model.safetensors"), strict=False)
        assert left == (["embed_tokens.weight", "lm_head.weight"], []), left
        of_export = passes(drafter, target, text)
        recorded |= {f"exported_{key}": of_export[key] for key in ("logits", "confidence")}
        convert(exported, HERE / "dspark.gguf")
    save_file(recorded, HERE / "dspark.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        main()
