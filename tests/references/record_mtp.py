"""Records a multi-token prediction head for each tiny Qwen hybrid in `families/`, and its drafts.

pip install torch transformers
PYTHONPATH=LLAMA_CPP_SOURCE:LLAMA_CPP_SOURCE/gguf-py python tests/references/record_mtp.py

transformers ignores `mtp.*`, so the head is built here from its decoder layer, with the dataflow of
vLLM's `qwen3_5_mtp.py` and `qwen3_next_mtp.py`. It has no cache: each draft runs the whole text.
It is trained briefly on part of the reply, so that some drafts are accepted and some are not.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers
from record_families import OUT as FAMILIES
from record_families import convert
from safetensors.torch import load_file, save_file

OUT = Path(__file__).parent / "mtp"
PROMPT, REPLY, DEPTHS, BEAM = 37, 36, 3, 3
NAMES, CONVERTED = ("qwen3_5", "qwen3_5_moe", "qwen3_next"), ("qwen3_5", "qwen3_5_moe")


class Head(torch.nn.Module):
    def __init__(self, text_model):
        super().__init__()
        config, norm = text_model.config, type(text_model.norm)
        width, index = config.hidden_size, config.layer_types.index("full_attention")
        self.fc = torch.nn.Linear(2 * width, width, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            norm(width, config.rms_norm_eps) for _ in range(3)
        )
        self.layers = torch.nn.ModuleList([type(text_model.layers[index])(config, index)])
        for weight in self.parameters():
            torch.nn.init.normal_(weight, 0, 0.25)

    def forward(self, text_model, states, next_tokens):
        """Position i has the state of token i and the embedding of token i + 1."""
        embedded = self.pre_fc_norm_embedding(text_model.embed_tokens(next_tokens))
        x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], -1))[None]
        position = torch.arange(len(states))[None]
        if "mrope_section" in text_model.config.rope_parameters:
            position = position.expand(3, 1, -1)
        mask = torch.full((len(states),) * 2, -torch.inf).triu(1)[None, None]
        rotation = text_model.rotary_emb(x, position)
        return self.norm(self.layers[0](x, position_embeddings=rotation, attention_mask=mask))[0]


def train(head, model, text_model, states, text):
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    is_learned = (torch.arange(len(text)) >= PROMPT) & (torch.rand(len(text)) < 0.75)
    for _ in range(30):
        loss, inputs = 0, states[:-1]
        for depth in range(1, DEPTHS + 1):
            inputs = head(text_model, inputs[:-1], text[depth:-1])
            chosen = is_learned[depth + 1 :]
            logits = model.lm_head(inputs)[chosen]
            loss += torch.nn.functional.cross_entropy(logits, text[depth + 1 :][chosen])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    head.bfloat16().float()


@torch.no_grad()
def drafts(head, model, text_model, states, text):
    """The logits of a greedy chain after the text, and the paths of a beam search with their
    probabilities. `states` are the backbone's for all but the text's last token."""

    def logits_after(path):
        inputs, tokens = states, text[1:]
        for token in path:
            inputs = torch.cat([inputs, head(text_model, inputs, tokens)[-1:]])
            tokens = torch.cat([tokens, torch.tensor([token])])
        return model.lm_head(head(text_model, inputs, tokens)[-1])

    chain, tips, tree = [], [(1.0, ())], []
    for _ in range(DEPTHS):
        chain.append(logits_after([int(logits.argmax()) for logits in chain]))
        children = [
            (probability * float(p), (*path, token))
            for probability, path in tips
            for token, p in enumerate(logits_after(path).softmax(-1))
        ]
        tree += (tips := sorted(children, reverse=True)[:BEAM])
    paths = [[*path, *[-1] * (DEPTHS - len(path))] for _, path in tree]
    return torch.stack(chain), torch.tensor(paths).int(), torch.tensor([p for p, _ in tree])


def as_published(head):
    """The checkpoints store each of the head's experts by itself."""
    tensors = {}
    for name, weight in head.state_dict().items():
        module, _, last = f"mtp.{name}".rpartition(".")
        if not module.endswith(".experts"):
            tensors[f"mtp.{name}"] = weight
            continue
        parts = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
        for expert, matrix in enumerate(weight):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                tensors[f"{module}.{expert}.{part}.weight"] = rows
    return {name: weight.bfloat16() for name, weight in tensors.items()}


def record(name):
    torch.manual_seed(0)
    config = json.loads((FAMILIES / name / "config.json").read_text())
    auto = "AutoModelForImageTextToText" if "text_config" in config else "AutoModelForCausalLM"
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = getattr(transformers, auto).from_pretrained(
        FAMILIES / name, dtype=torch.float32, **options
    )
    text_model = getattr(model.requires_grad_(False).model, "language_model", model.model)
    ids = torch.randint(11, 64, (1, PROMPT))
    [text] = model.generate(ids, attention_mask=ids > 0, max_new_tokens=REPLY, do_sample=False)
    [states] = text_model(text[None]).last_hidden_state  # after the final norm
    train(head := Head(text_model), model, text_model, states, text)

    anchors = range(PROMPT, len(text))
    by_anchor = [drafts(head, model, text_model, states[:at], text[: at + 1]) for at in anchors]
    recorded = zip(("chains", "paths", "probabilities"), zip(*by_anchor, strict=True), strict=True)
    tensors = {key: torch.stack(values) for key, values in recorded}
    tensors |= {"prompt": text[:PROMPT].int(), "reply": text[PROMPT:].int()}
    save_file(tensors, OUT / f"{name}_drafts.safetensors")
    save_file(as_published(head), OUT / f"{name}.safetensors")
    if name in CONVERTED:
        with tempfile.TemporaryDirectory() as scratch:
            weights = Path(shutil.copytree(FAMILIES / name, f"{scratch}/m")) / "model.safetensors"
            save_file(load_file(FAMILIES / name / weights.name) | as_published(head), weights)
            convert(weights.parent, OUT / f"{name}.gguf")


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    for name in NAMES:
        record(name)
