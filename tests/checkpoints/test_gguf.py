"""On files that llama.cpp converted and quantised; see tests/references/record_gguf.py."""

import itertools
import shutil
import struct
import warnings

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import tidar_jax
from tests.families import FOLDER, with_biases
from tests.gguf_files import rewritten
from tests.support import GGUF, REFERENCES, assert_equals_transformers, causal_logits
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.gguf import gguf_config, gguf_file, gguf_rope
from tidar_jax.checkpoints.sources import read_architecture, read_model
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.rope import Llama3Scaling

Q4_K_M, Q3_K_M = GGUF / "llama-Q4_K_M.gguf", GGUF / "qwen2-Q3_K_M.gguf"
FLOAT32 = {"llama": "llama.gguf", "qwen2": "qwen2-00002-of-00002.gguf", "qwen3": "qwen3.gguf"}


def assert_close_to_llama_cpp(logits, theirs):
    """Both round activations, each in its own way. Logits of other tokens differ by about 1."""
    assert np.abs(logits - theirs).mean() < 0.03 and np.abs(logits - theirs).max() < 0.25


@pytest.mark.parametrize("name", FLOAT32)
@pytest.mark.thorough
def test_a_float32_file_whole_or_split_equals_transformers(name):
    assert_equals_transformers(tidar_jax.load(GGUF / FLOAT32[name], dtype="float32"), name)
    assert (
        read_model(GGUF / FLOAT32[name]).fingerprint()
        == read_model(REFERENCES / name).fingerprint()
    )


@pytest.mark.parametrize("kernels", ["auto", "off"])
def test_a_quantised_file_keeps_its_size_and_gives_the_logits_of_llama_cpp(kernels, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    model, recorded = (
        tidar_jax.load(Q4_K_M, dtype="float32"),
        load_file(Q4_K_M.with_suffix(".safetensors")),
    )
    assert_close_to_llama_cpp(
        causal_logits(model.params, recorded["prompt"])[:, ::4], recorded["logits"]
    )
    assert model.params.backbone_bytes == sum(t.n_bytes for t in gguf.GGUFReader(Q4_K_M).tensors)
    assert model.compute_path.endswith("on Q4_K and Q6_K weights")
    assert read_architecture(str(Q4_K_M)) == model.params.config


def test_a_file_in_three_bits_keeps_its_size_and_exports_unchanged(tmp_path):
    model, recorded = tidar_jax.load(Q3_K_M), load_file(Q3_K_M.with_suffix(".safetensors"))
    assert_close_to_llama_cpp(
        causal_logits(model.params, recorded["prompt"])[:, ::4], recorded["logits"]
    )
    assert model.params.backbone_bytes == sum(t.n_bytes for t in gguf.GGUFReader(Q3_K_M).tensors)
    assert main(["export", str(Q3_K_M), str(tmp_path / "again.gguf")]) == 0
    before, after = (gguf_file.read(path)[1] for path in (Q3_K_M, tmp_path / "again.gguf"))
    assert all(after[name].raw().tobytes() == before[name].raw().tobytes() for name in before)


def relabelled(path, kind, change=lambda blocks: None):
    """A copy of the Q4_K_M file whose first output projection is in another format."""
    reader, name = gguf.GGUFReader(Q4_K_M), "blk.0.attn_output.weight"
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        data, stored_as = np.array(tensor.data), tensor.tensor_type
        if tensor.name == name:
            data, stored_as = gguf.quantize(gguf.dequantize(data, stored_as), kind), kind
            change(data)
            weights = gguf.dequantize(data, kind)
        writer.add_tensor(tensor.name, data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def test_another_type_is_converted_with_a_notice(tmp_path):
    weights = relabelled(tmp_path / "a.gguf", gguf.GGMLQuantizationType.Q4_1)
    with pytest.warns(UserWarning, match="the Q4_1 weights of a.gguf are converted"):
        output = read_model(tmp_path / "a.gguf").backbone["layer_0"]["output"]
    assert output.format == "Q8_0"
    np.testing.assert_allclose(np.asarray(output), weights, atol=abs(weights).max() / 200)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_mxfp4_is_kept_and_an_exponent_that_overflows_is_damage(tmp_path):
    kind = gguf.GGMLQuantizationType.MXFP4
    weights = relabelled(tmp_path / "a.gguf", kind)
    output = read_model(tmp_path / "a.gguf").backbone["layer_0"]["output"]
    assert output.format == "MXFP4"
    np.testing.assert_array_equal(np.asarray(output), weights)
    relabelled(tmp_path / "b.gguf", kind, lambda blocks: blocks.put(0, 255))
    with pytest.raises(ValueError, match=r"attn_output\.weight is not finite"):
        tidar_jax.load(tmp_path / "b.gguf")


def test_the_header_reads_as_the_gguf_package_reads_it():
    (metadata, tensors), theirs = gguf_file.read(Q3_K_M), gguf.GGUFReader(Q3_K_M)
    assert metadata == {k: f.contents() for k, f in theirs.fields.items() if "GGUF." not in k}
    assert {name: tensor.raw().tobytes() for name, tensor in tensors.items()} == {
        tensor.name: tensor.data.tobytes() for tensor in theirs.tensors
    }


def test_a_file_cut_anywhere_gets_one_line(tmp_path, capsys):
    whole, path = Q4_K_M.read_bytes(), tmp_path / "cut.gguf"
    for size in (0, 3, 10, 30, 500, 9000, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:size])
        assert main(["serve", "--model", str(path), "--prompt", "a"]) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert str(path) in line and ("cut short" if size > 3 else "not a GGUF file") in line


def test_a_damaged_header_is_refused_or_reads_and_never_crashes(tmp_path):
    whole, path, rng = Q4_K_M.read_bytes(), tmp_path / "damaged.gguf", np.random.default_rng(0)
    end, refused = min(tensor.offset for tensor in gguf_file.read(Q4_K_M)[1].values()), 0
    for at in [*range(4, 32), *rng.integers(32, 900, 100), *rng.integers(end - 1200, end, 100)]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        try:
            read_model(path)
        except UsageError:
            refused += 1
    assert refused > 100


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    data, at = (
        bytearray(Q4_K_M.read_bytes()),
        gguf_file.read(Q4_K_M)[1]["blk.0.ffn_up.weight"].offset,
    )
    data[at : at + 2] = struct.pack("<e", np.nan)
    (tmp_path / "MODEL.GGUF").write_bytes(data)
    with pytest.raises(UsageError, match=r"damaged: blk\.0\.ffn_up\.weight is not finite"):
        tidar_jax.load(tmp_path / "MODEL.GGUF")


def test_a_missing_file_or_part_is_named(tmp_path):
    with pytest.raises(UsageError, match="there is no file at"):
        tidar_jax.load(tmp_path / "none.gguf")
    part = shutil.copy(GGUF / "qwen2-00001-of-00002.gguf", tmp_path)
    with pytest.raises(UsageError, match=r"qwen2-00002-of-00002\.gguf is missing"):
        tidar_jax.load(part)
    with pytest.raises(UsageError, match="must keep its name"):
        tidar_jax.load(shutil.copy(part, tmp_path / "renamed.gguf"))
    with pytest.raises(UsageError, match="name one, such as"):
        tidar_jax.load(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "gemma2"),
        ("llama.rope.scaling.type", "dynamic"),
        ("llama.attention.scale", 0.5),
        ("llama.rope.dimension_count", 32),
        ("llama.final_logit_softcapping", 30.0),
        ("llama.nextn_predict_layers", 1),
        ("llama.attention.key_length_swa", 32),
        ("prism.hadamard.version", 1),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(key, value):
    with pytest.raises(UsageError, match=f"{value}.* not implemented"):
        gguf_config.read(gguf_file.read(Q4_K_M)[0] | {key: value}, {}, "file")


def test_keys_that_llama_cpp_ignores_load_quietly():
    metadata = gguf_file.read(FOLDER / "smollm3.gguf")[0]
    more = {"smollm3.rope.scaling.yarn_attn_factor": 0.88, "quantize.imatrix.file": "a.dat"}
    with warnings.catch_warnings(action="error"):
        assert gguf_config.read(metadata | more, {}, "") == gguf_config.read(metadata, {}, "")


def fuse(tensors, layer, fused, parts, kind):
    names = [f"blk.{layer}.{part}.{kind}" for part in parts]
    types, rows = zip(*map(tensors.pop, names), strict=True)
    assert len(set(types)) == 1
    tensors[f"blk.{layer}.{fused}.{kind}"] = (types[0], np.concatenate(rows))


def assert_same_weights(path, source):
    ours, theirs = read_model(path), read_model(source)
    assert (ours.config, ours.fingerprint()) == (theirs.config, theirs.fingerprint())
    arrays = (jax.tree.map(np.asarray, model.backbone) for model in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, *arrays)


@pytest.mark.parametrize(
    ("source", "kinds"),
    [
        (GGUF / "llama.gguf", ["weight"]),  # its queries and keys are permuted
        (GGUF / FLOAT32["qwen2"], ["weight", "bias"]),
        (GGUF / FLOAT32["qwen2"], ["weight"]),
        (FOLDER / "gemma3.gguf", ["weight"]),
        ("quantised, with permuted biases", ["weight", "bias"]),
    ],
    ids=lambda value: getattr(value, "stem", str(value)),
)
def test_fused_projections_load_in_any_family(source, kinds, tmp_path):
    if isinstance(source, str):
        folder = with_biases(FOLDER / "smollm3", tmp_path / "biased", "qkvo", model_type="llama")
        source = export(folder, tmp_path / "biased.gguf", "int8")

    def change(_, tensors):
        for layer, kind in itertools.product((0, 1), kinds):
            fuse(tensors, layer, "attn_qkv", ["attn_q", "attn_k", "attn_v"], kind)
        fuse(tensors, 1, "ffn_up", ["ffn_gate", "ffn_up"], "weight")

    assert_same_weights(rewritten(source, tmp_path / "fused.gguf", change), source)


def test_a_fused_tensor_of_the_wrong_size_is_named(tmp_path):
    def change(_, tensors):
        fuse(tensors, 0, "attn_qkv", ["attn_q", "attn_k"], "weight")
        del tensors["blk.0.attn_v.weight"]

    with pytest.raises(UsageError, match=r"blk\.0\.attn_qkv\.weight with \d+ rows"):
        read_model(rewritten(GGUF / "llama.gguf", tmp_path / "fused.gguf", change))


def test_llama_3s_rope_tensor_is_known_for_its_settings():
    plain = {"vocab_size": 9, "width": 128, "layers": 1, "heads": 1, "kv_heads": 1, "head_dim": 128}
    plain |= {"mlp_width": 8, "context_len": 99, "rope_theta": 5e5}
    scaled = BackboneConfig(**plain, rope_scaling=Llama3Scaling(32.0, 1.0, 4.0, 8192))
    divisors = gguf_rope.divisors_of(scaled)
    assert gguf_rope.with_divisors(BackboneConfig(**plain), divisors, "file") == scaled


@pytest.mark.parametrize("name", FLOAT32)
def test_an_export_has_the_tensors_that_llama_cpps_converter_writes(name, tmp_path):
    ours = gguf.GGUFReader(export(REFERENCES / name, tmp_path / "new" / "model.gguf")).tensors
    theirs = gguf_file.read(GGUF / FLOAT32[name])[1]
    assert {tensor.name for tensor in ours} == set(theirs)
    for tensor in ours:
        np.testing.assert_allclose(tensor.data, theirs[tensor.name].raw().view("f4"), rtol=1e-5)
    with pytest.raises(UsageError, match="already exists"):
        export(REFERENCES / name, tmp_path / "new" / "model.gguf")


def test_a_quantised_export_is_the_model_that_load_quantises(drafter_run, tmp_path, capsys):
    assert main(["export", str(drafter_run), str(tmp_path / "out"), "--quantize", "int4"]) == 0
    assert capsys.readouterr().out == f"{tmp_path}/out/model-int4.gguf\n"
    exported, loaded = (
        tidar_jax.load(tmp_path / "out"),
        tidar_jax.load(drafter_run, quantize="int4"),
    )
    options = {"draft_len": 3, "layout": "tree", "max_new_tokens": 20, "logprobs": 0}
    [ours], [theirs] = (
        tidar_jax.decode(model, "One day", **options) for model in (exported, loaded)
    )
    assert exported.can_draft and (ours.text, ours.logprobs) == (theirs.text, theirs.logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_llama_cpp_runs_an_export(smollm2, quantize, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = export(smollm2, tmp_path / "model.gguf", quantize)
    peer = llama_cpp.Llama(str(path), n_ctx=256, verbose=False)
    chat = [{"role": "user", "content": "What is the capital of France? It has 20 districts."}]
    theirs = peer.create_chat_completion(chat, max_tokens=6, temperature=0, repeat_penalty=1)
    model = tidar_jax.load(path)
    [ours] = tidar_jax.decode(model, [chat], max_new_tokens=6)
    assert model.can_draft and ours.text == theirs["choices"][0]["message"]["content"]
    text = model.tokenizer.render_chat(chat)
    assert peer.tokenize(text.encode(), special=True) == model.tokenizer.encode(text)
