"""Records GGUF files that llama.cpp made, and what it computes from them, in `gguf/`.

pip install torch transformers sentencepiece llama-cpp-python
PYTHONPATH=tests:LLAMA_CPP_SOURCE:LLAMA_CPP_SOURCE/gguf-py python tests/references/record_gguf.py

With the argument `dense`, `experts` or `tokenizers`, it records only those files.
"""

import ctypes
import json
import os
import sys
import tempfile
from pathlib import Path

import conversion
import gguf
import llama_cpp
import numpy as np
import sentencepiece
import torch
import transformers
from gguf_files import rewritten, with_gemma4_tokenizer
from safetensors.numpy import save_file

from tidar_jax.data.readers import BUILTIN
from tidar_jax.text.gguf_tokenizer import SPLITTINGS
from tidar_jax.text.tokenizer import train_tokenizer

HERE = Path(__file__).parent
OUT, VOCABULARY = HERE / "gguf", 512
TEXTS = [
    "Mina's kite, and WE'LL fly it.",
    " In 2024, 1234567 + 89 = 1234656;\n\n  it was\ttrue.  ",
    "camelCase path/to/\nfile...\r\n\r\n(naïve café) 東京 🙂",
    "",
    "one</s>two <|endoftext|> three",
]
LINES = [*BUILTIN["builtin:stories"].read_text().splitlines(), *TEXTS * 20]
TEXTS.insert(-1, "q\N{COMBINING ACUTE ACCENT}'s हिन्दी")  # the vocabularies are not trained on it
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
    "tie_word_embeddings": True,
    "initializer_range": 0.06,
}


def convert(folder, path, vocabulary=None, pre=None, **options):
    """With llama.cpp's converter, which knows no tokenizer as small as ours."""
    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(architecture)(
        folder, gguf.LlamaFileType.ALL_F32, path, model_name="tiny", **options
    )
    converter.set_vocab = getattr(converter, f"_set_vocab_{vocabulary or 'none'}")
    converter.get_vocab_base_pre = lambda _: pre
    converter.write()


def quantize(source, path, kind):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    paths = map(os.fsencode, (source, path))
    assert not llama_cpp.llama_model_quantize(*paths, ctypes.byref(settings))


def tokens(path):
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return [peer.tokenize(text.encode(), special=True) for text in TEXTS]


def record_logits(path):
    peer = llama_cpp.Llama(str(path), logits_all=True, n_ctx=128, verbose=False)
    prompt = peer.tokenize(LINES[0].encode())[:24]
    peer.eval(prompt)
    tensors = {
        "prompt": np.array(prompt, np.int32),
        "logits": peer.scores[: len(prompt), ::4].copy(),
    }
    save_file(tensors, path.with_suffix(".safetensors"))


def dense(work):
    torch.manual_seed(0)
    for name in ("llama", "qwen2", "qwen3"):
        convert(HERE / name, OUT / f"{name}.gguf", split_max_tensors=14 if name == "qwen2" else 0)

    llama, qwen2 = work / "llama", work / "qwen2"
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).save_pretrained(llama)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_prefix=llama / "tokenizer",
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (llama / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    convert(llama, work / "llama.gguf", "sentencepiece")
    quantize(work / "llama.gguf", OUT / "llama-Q4_K_M.gguf", "Q4_K_M")

    config = transformers.Qwen2Config(**SHAPE, eos_token_id=0)
    transformers.Qwen2ForCausalLM(config).save_pretrained(qwen2)
    train_tokenizer(LINES, VOCABULARY).save(qwen2)
    convert(qwen2, work / "qwen2.gguf", "gpt2", "qwen2")
    quantize(work / "qwen2.gguf", OUT / "qwen2-Q3_K_M.gguf", "Q3_K_M")

    for name in ("llama-Q4_K_M.gguf", "qwen2-Q3_K_M.gguf"):
        record_logits(OUT / name)


def tokenizers(work):
    def changed(name, source, change):
        return tokens(
            rewritten(OUT / source, work / name, lambda keys, _: keys.update(change(keys)))
        )

    recorded = {"texts": TEXTS, "sentencepiece": tokens(OUT / "llama-Q4_K_M.gguf")}
    recorded["gemma4"] = changed("gemma4", "llama-Q4_K_M.gguf", with_gemma4_tokenizer)
    for pre in (name for names in SPLITTINGS for name in names):
        recorded[pre] = changed(
            pre, "qwen2-Q3_K_M.gguf", lambda _, pre=pre: {"tokenizer.ggml.pre": pre}
        )
    (OUT / "tokens.json").write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


def experts(work):
    """The router's weights are large, so that rounding seldom changes which experts it chooses."""
    torch.manual_seed(0)
    config = transformers.GraniteMoeSharedConfig(
        **SHAPE | {"intermediate_size": 32},
        **{"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 32},
        **{"attention_multiplier": 0.1, "embedding_multiplier": 2.0},
        **{"residual_multiplier": 0.7, "logits_scaling": 1.25, "eos_token_id": 0},
    )
    model, folder = transformers.GraniteMoeSharedForCausalLM(config), work / "granite"
    model.model.layers[0].block_sparse_moe.router.weight.data *= 3
    model.save_pretrained(folder)
    train_tokenizer(LINES, VOCABULARY).save(folder)
    convert(folder, work / "granite.gguf", "gpt2", "refact")
    quantize(work / "granite.gguf", OUT / "granitemoe-Q4_K_M.gguf", "Q4_K_M")
    record_logits(OUT / "granitemoe-Q4_K_M.gguf")


if __name__ == "__main__":
    OUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        recorders = {record.__name__: record for record in (dense, experts, tokenizers)}
        for name in sys.argv[1:] or recorders:
            recorders[name](Path(folder))
