"""llama.cpp runs an exported GGUF file as we run its source, or the export is refused."""

import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers.pre_tokenizers import Metaspace

import tidar_jax
from tests.families import CONVERTED, FOLDER, edited, exportable, recorded, with_biases
from tests.support import GGUF, REFERENCES, causal_logits
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.gguf import gguf_export, gguf_file, llama_cpp_limits
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, write_json
from tidar_jax.text import gguf_tokenizer
from tidar_jax.text.gguf_tokenizer import SPACE

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
YARN["original_max_position_embeddings"] = 32
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


def with_rope(name, rope):
    changes = {"rope_parameters": rope, "use_sliding_window": False, "layer_types": None}
    return lambda folder: edited(FOLDER / name, folder, **changes)


def gemma_with_yarn(folder):
    export(FOLDER / "gemma3", folder)
    scaling = YARN | {"attention_factor": 2.0}
    write_json(
        folder / "config.json", read_json(folder / "config.json") | {"rope_scaling": scaling}
    )
    return folder


def phi3_with_wide_heads(folder):
    edited(FOLDER / "phi3", folder, sliding_window=None, num_attention_heads=3)
    weights, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in weights:
        if shape := {"qkv_proj": (80, 32), "o_proj": (32, 48)}.get(name.split(".")[-2]):
            weights[name] = rng.normal(0, 0.25, shape).astype("f4")
    save_file(weights, folder / "model.safetensors")
    return folder


REFUSED = {
    "mistral window": (lambda _: FOLDER / "mistral", "sliding window.* past 10 tokens"),
    "phi3 window": (lambda _: FOLDER / "phi3", "sliding window.* past 20 tokens"),
    "yarn betas": (with_rope("smollm3", YARN | {"beta_fast": 2, "beta_slow": 0.25}), "beta_fast"),
    "yarn untruncated": (with_rope("qwen3", YARN | {"truncate": False}), "truncate = false"),
    "llama3 rope": (with_rope("qwen3", LLAMA3), "qwen3 does not compute its llama3 rope"),
    "longrope": (with_rope("smollm3", LONGROPE), "smollm3 does not compute its longrope"),
    "gemma yarn": (gemma_with_yarn, "attention_factor"),
    "output bias": (
        lambda folder: with_biases(REFERENCES / "qwen3", folder, "qkvo"),
        "no bias for the output projection",
    ),
    "unnormalised router": (
        lambda folder: edited(FOLDER / "qwen3_moe", folder, norm_topk_prob=False),
        "norm_topk_prob = false",
    ),
    "dense layers": (
        lambda folder: edited(FOLDER / "qwen3_moe_mixed", folder, use_sliding_window=False),
        "experts in every layer",
    ),
    "head_dim": (phi3_with_wide_heads, "needs head_dim"),
}
EXPORTED = {
    **{name: lambda folder, name=name: exportable(name, folder) for name in CONVERTED},
    "llama": lambda _: REFERENCES / "llama",
    "qwen2": lambda _: REFERENCES / "qwen2",
    "yarn factor": with_rope("qwen3", YARN | {"attention_factor": 1.3}),
    "biases": lambda folder: with_biases(FOLDER / "smollm3", folder, "qkvo", model_type="llama"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_llama_cpp_would_run_differently_is_refused(case, tmp_path):
    make, cause = REFUSED[case]
    source = make(tmp_path / "source")
    with pytest.raises(UsageError, match=cause):
        export(source, tmp_path / "out" / "model.gguf")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(("name", "window"), [("mistral", 10), ("phi3", 20)])
def test_a_model_exports_with_a_context_that_ends_at_its_window(name, window, tmp_path):
    folder = export(FOLDER / name, tmp_path / "folder")
    short = edited(folder, tmp_path / "short", max_position_embeddings=window)
    config = read_model(export(short, tmp_path / "model.gguf")).config
    source = read_model(FOLDER / name).config
    assert (config.context_len, config.layer_specs) == (window, source.layer_specs)
    assert getattr(config.rope_scaling, "magnitude", 1) == pytest.approx(
        getattr(source.rope_scaling, "magnitude", 1)
    )


def error_of_llama_cpp(source, path):
    """The largest difference from our logits, or infinity if it does not load the file."""
    llama_cpp = pytest.importorskip("llama_cpp")
    prompt, ours = recorded("phi3")["prompt"], tidar_jax.load(source, dtype="float32").params
    defaults = llama_cpp.llama_model_default_params()
    if not (model := llama_cpp.llama_model_load_from_file(bytes(path), defaults)):
        return np.inf
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 128, 1, 1
    context = llama_cpp.llama_init_from_model(model, settings)
    tokens = (llama_cpp.llama_token * len(prompt))(*prompt)
    assert not llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(prompt)))
    logits = llama_cpp.llama_get_logits_ith(context, -1)
    theirs = np.ctypeslib.as_array(logits, (ours.config.vocab_size,))
    return np.abs(causal_logits(ours, prompt)[-1] - theirs).max()


@pytest.mark.slow
@pytest.mark.parametrize("case", EXPORTED)
def test_llama_cpp_runs_an_export(case, tmp_path):
    source = EXPORTED[case](tmp_path / "source")
    # It rounds its activations to bfloat16.
    assert error_of_llama_cpp(source, export(source, tmp_path / "model.gguf")) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("case", REFUSED)
def test_llama_cpp_does_differ_on_what_is_refused(case, tmp_path, monkeypatch):
    monkeypatch.setattr(llama_cpp_limits, "difference", lambda *_: None)
    if case in ("unnormalised router", "dense layers"):  # the file has no key for either
        monkeypatch.setattr(gguf_export, "choose_export_family", lambda *_: "qwen3_moe")
    source = REFUSED[case][0](tmp_path / "source")
    assert error_of_llama_cpp(source, export(source, tmp_path / "model.gguf")) > 0.15


TEXTS = [
    "Once upon a time,\n\n  é 🍵 the end",
    "<s>[INST] Hello [/INST] Hi</s>[INST] Why?",
    "one</s>two</s> three</s>\nfour",
    " a space first",
    "\na line first",
]


def sentencepiece_model(spaces, merges_line_ends=False):
    """Its tokenizer adds a space before a text alone, after special tokens too, or never."""
    path = GGUF / "llama-Q4_K_M.gguf"
    metadata = gguf_file.read(path)[0]
    tokens = metadata["tokenizer.ggml.tokens"]
    if not merges_line_ends:  # as in Llama 2's and Mistral's
        tokens[:] = [f"unused{at}" if "\n" in text else text for at, text in enumerate(tokens)]
    if spaces == "phi3":  # its special tokens also take the white space after them
        metadata["general.name"], tokens[-1] = "Phi-3 mini", "<|endoftext|>"
    tokenizer = gguf_tokenizer.read(metadata, path)
    if spaces in ("first", "never"):  # as transformers writes Mistral's
        tokenizer.backend.normalizer = None
        tokenizer.backend.pre_tokenizer = Metaspace(SPACE, spaces, split=False)
    return dataclasses.replace(read_model(path), tokenizer=tokenizer)


def test_a_sentencepiece_tokenizer_that_llama_cpp_has_no_form_for_is_refused(tmp_path):
    with pytest.raises(UsageError, match="would split text otherwise"):
        gguf_export.write(sentencepiece_model("first", merges_line_ends=True), tmp_path / "a.gguf")


each_tokenizer = pytest.mark.parametrize("spaces", ["first", "always", "never", "phi3"])


@each_tokenizer
def test_a_sentencepiece_export_adds_spaces_where_its_source_does(spaces, tmp_path):
    model, path = sentencepiece_model(spaces), tmp_path / "model.gguf"
    gguf_export.write(model, path)
    after_special = gguf_file.read(path)[0]["tokenizer.ggml.add_space_prefix"]
    assert after_special == (spaces in ("always", "phi3"))
    again = read_model(path).tokenizer
    assert again.encode_all(TEXTS) == model.tokenizer.encode_all(TEXTS)
    assert again.decode(again.encode(TEXTS[0])) == TEXTS[0]


@pytest.mark.slow
@each_tokenizer
def test_llama_cpp_tokenises_a_sentencepiece_export_as_its_source(spaces, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    model, path = sentencepiece_model(spaces), tmp_path / "model.gguf"
    gguf_export.write(model, path)
    peer = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    theirs = [peer.tokenize(text.encode(), add_bos=False, special=True) for text in TEXTS]
    assert theirs == model.tokenizer.encode_all(TEXTS, add_special_tokens=False)
    assert peer.detokenize(theirs[0]).decode().lstrip(" ") == TEXTS[0]
