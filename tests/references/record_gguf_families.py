"""Converts tiny models of `families/` with llama.cpp's converter, to `families/NAME.gguf`.

pip install torch transformers llama-cpp-python
PYTHONPATH=LLAMA_CPP_SOURCE:LLAMA_CPP_SOURCE/gguf-py python tests/references/record_gguf_families.py

Given a folder, it instead writes models there that are wide enough for K-quants. llama.cpp converts
and quantises each, and its logits are saved beside each file. A slow test runs it so.
"""

import ctypes
import json
import shutil
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from record_families import OUT, randomised
from record_gguf import quantize

NAMES = (
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe"),
    *("granitemoehybrid", "gpt_oss", "gemma4", "gemma4_text"),
)
WIDE = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 256),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size"), 256),
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 512),
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 64),
    **{"num_attention_heads": 4, "mamba_d_head": 128, "block_multiple_of": 256},
}
TOKENS = 100


def convert(source, path, kind=gguf.LlamaFileType.MOSTLY_BF16):
    with tempfile.TemporaryDirectory() as work:
        folder = Path(shutil.copytree(source, Path(work) / "model"))
        config = json.loads((folder / "config.json").read_text())
        if config["model_type"] == "granitemoehybrid":  # it knows only the published names
            names = {"full_attention": "attention", "linear_attention": "mamba"}
            config["layer_types"] = [names[kind] for kind in config["layer_types"]]
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.model").touch()
        model_class = conversion.get_model_class(config["architectures"][0])
        model_class.no_mtp = b'"mtp.' not in (folder / "model.safetensors").read_bytes()
        converter = model_class(folder, kind, path, model_name="tiny")
        size = config.get("text_config", config)["vocab_size"]

        def set_vocab():
            converter._set_vocab_none()
            converter.gguf_writer.add_vocab_size(size)

        converter.set_vocab = set_vocab
        converter._create_vocab_sentencepiece = lambda: [range(size)]
        converter.write()


@torch.no_grad()
def save_wide(name, folder):
    """The text model of a tiny model, with wider matrices whose outputs are as large."""
    keys = json.loads((OUT / name / "config.json").read_text())
    keys = keys.get("text_config", keys)
    keys.pop("time_step_limit", None)  # its infinity is not plain JSON
    keys |= {key: WIDE[key] for key in WIDE if key in keys}
    for sizes in (keys.get("per_layer_config") or {}).values():
        sizes["head_dim"] = 128
    if "mrope_section" in keys["rope_parameters"]:
        keys["rope_parameters"]["mrope_section"] = [6, 5, 5]
    if name == "gpt_oss":  # llama.cpp ignores the key
        keys["rope_parameters"]["truncate"] = True
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**keys)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[-1] >= 256:
            weight *= 0.25
    model.save_pretrained(folder)


def logits_of_llama_cpp(path, prompt):
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 128, 1, 1
    settings.type_k = settings.type_v = int(gguf.GGMLQuantizationType.F32)
    settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
    context, rows = llama_cpp.llama_init_from_model(model, settings), []
    for token in prompt:
        batch = llama_cpp.llama_batch_get_one(tokens := (ctypes.c_int32 * 1)(token), len(tokens))
        assert not llama_cpp.llama_decode(context, batch)
        logits = llama_cpp.llama_get_logits_ith(context, -1)
        rows.append(np.ctypeslib.as_array(logits, (WIDE["vocab_size"],)).copy())
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return np.array(rows)


def make_wide(name, folder):
    save_wide(name, folder / name)
    floats = folder / f"{name}-F32.gguf"
    convert(folder / name, floats, gguf.LlamaFileType.ALL_F32)
    prompt = np.random.default_rng(0).integers(WIDE["vocab_size"], size=TOKENS, dtype=np.int32)
    for kind in ("F32", "Q8_0", "Q4_K_M", *["MXFP4_MOE"] * (name == "gpt_oss")):
        if (path := folder / f"{name}-{kind}.gguf") != floats:
            quantize(floats, path, kind)
        np.savez(path.with_suffix(".npz"), prompt=prompt, logits=logits_of_llama_cpp(path, prompt))


if __name__ == "__main__":
    for name in sys.argv[2:] or NAMES:
        if sys.argv[1:]:
            make_wide(name, Path(sys.argv[1]))
        else:
            convert(OUT / name, OUT / f"{name}.gguf")
