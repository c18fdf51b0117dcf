"""The GGUF files of hybrids, gpt-oss and Gemma 4; see tests/references/record_gguf_families.py."""

import dataclasses
import os
import subprocess
import sys

import gguf
import jax
import numpy as np
import pytest
from safetensors.flax import load_file, save_file

import tidar_jax
from tests.checkpoints.test_gguf import fuse
from tests.checkpoints.test_gguf_export import error_of_llama_cpp
from tests.families import FOLDER, edited, logits_error
from tests.gguf_files import llama_cpp_source, rewritten
from tests.support import REFERENCES, causal_logits
from tidar_jax.checkpoints.drafters.taught import with_found_drafter
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.gguf import gguf_config, gguf_file, head_order
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import config_to_json
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json
from tidar_jax.model.host_weights import floats, format_of, is_weight
from tidar_jax.model.layer import Experts

NAMES = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "lfm2_moe"),
    *("granitemoehybrid", "gpt_oss", "gemma4", "gemma4_text"),
]
F32 = gguf.GGMLQuantizationType.F32
NEAR_TIE = 0.15
"""A gap between two logits, in standard deviations of all logits."""


def assert_same_model(ours, theirs):
    ours, theirs = (head_order.reordered(model, tiled=False) for model in (ours, theirs))
    configs = [config_to_json(model.config) | {"family": ""} for model in (ours, theirs)]
    assert jax.tree.leaves(configs[0]) == pytest.approx(jax.tree.leaves(configs[1]))

    def compare(*weights):
        np.testing.assert_allclose(*(floats(w).astype("f4") for w in weights), rtol=1e-6)

    jax.tree.map(compare, ours.backbone, theirs.backbone, is_leaf=is_weight)


def exportable(name, folder):
    """llama.cpp truncates YaRN's range, and gpt-oss does not."""
    if name != "gpt_oss":
        return FOLDER / name
    rope = read_json(FOLDER / name / "config.json")["rope_parameters"] | {"truncate": True}
    return edited(FOLDER / name, folder / name, rope_parameters=rope)


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_file_holds_the_model_that_it_was_converted_from(name):
    assert_same_model(read_model(FOLDER / f"{name}.gguf"), read_model(FOLDER / name))


@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in NAMES[1:])]
)
def test_a_converted_file_gives_the_logits_of_transformers(name):
    model = tidar_jax.load(FOLDER / f"{name}.gguf", dtype="float32")
    assert logits_error(model.params, name) < 1e-4


@pytest.mark.parametrize("name", NAMES)
def test_an_export_has_the_converters_tensors_and_reads_back(name, tmp_path):
    def separated(_, tensors):
        """The converter fuses these, and llama.cpp also reads them apart."""
        for tensor in list(tensors):
            if any(part in tensor for part in ("qkv_gate", "beta_alpha", "gate_up_exps")):
                del tensors[tensor]

    source = exportable(name, tmp_path)
    path = export(source, tmp_path / "model.gguf")
    ours = gguf_file.read(path)[1]
    theirs = gguf_file.read(rewritten(FOLDER / f"{name}.gguf", tmp_path / "a.gguf", separated))[1]
    for tensor in theirs:
        assert (tensor, ours[tensor].type) == (tensor, theirs[tensor].type)
        values = (np.squeeze(found[tensor].read()).astype("f4") for found in (ours, theirs))
        np.testing.assert_allclose(*values, rtol=1e-6, err_msg=tensor)
    assert_same_model(read_model(path), read_model(source))


def test_a_file_with_tiled_heads_exports_as_a_folder_with_grouped_heads(tmp_path):
    assert read_model(FOLDER / "qwen3_5.gguf").config.layer_specs[0].mixer.tiled_heads
    exported = read_model(export(FOLDER / "qwen3_5.gguf", tmp_path))
    assert not exported.config.layer_specs[0].mixer.tiled_heads
    assert_same_model(exported, read_model(FOLDER / "qwen3_5"))


def test_heads_are_reordered_before_an_export_quantises(tmp_path):
    exported = read_model(export(FOLDER / "qwen3_5", tmp_path / "model.gguf", "int8"))
    converted = read_model(FOLDER / "qwen3_5.gguf")
    ours, theirs = (model.backbone["layer_0"]["mixer_out"] for model in (exported, converted))
    assert format_of(ours) == "Q8_0"
    np.testing.assert_allclose(floats(ours), floats(theirs).astype("f4"), atol=0.005)


def test_a_files_prediction_head_goes_with_its_export(tmp_path):
    source = REFERENCES / "mtp" / "qwen3_5.gguf"
    ours, theirs = (
        with_found_drafter(read_model(path)).drafter
        for path in (export(source, tmp_path / "model.gguf"), source)
    )
    assert ours.config == theirs.config
    arrays = (jax.tree.map(floats, head.weights, is_leaf=is_weight) for head in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, *arrays)


def early_qwen3_next(_, tensors):
    """Queries, keys, values and gates were one tensor, as in the checkpoint."""
    stored = load_file(FOLDER / "qwen3_next" / "model.safetensors")
    for layer in range(3):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        fused = stored[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = (F32, np.asarray(fused, "f4"))


def early_qwen35(metadata, _):
    del metadata["qwen35.attention.recurrent_layers"]


def early_gpt_oss(metadata, _):
    del metadata["gpt-oss.rope.scaling.yarn_truncate"]


def gemma4_with_unused_keys(_, tensors):
    for module in ("attn_k", "attn_v", "attn_k_norm"):
        tensors[f"blk.3.{module}.weight"] = tensors[f"blk.1.{module}.weight"]
        tensors[f"blk.4.{module}.weight"] = tensors[f"blk.2.{module}.weight"]
    for layer in (2, 4):
        fuse(tensors, layer, "attn_qkv", ["attn_q", "attn_k", "attn_v"], "weight")


def granite_with_kv_heads_by_layer(metadata, _):
    """As the converter writes a Granite 4 that has no Mamba layers."""
    metadata["granite.attention.head_count_kv"] = [1, 1]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen3_next", early_qwen3_next),
        ("qwen3_5", early_qwen35),
        ("gpt_oss", early_gpt_oss),
        ("gemma4", gemma4_with_unused_keys),
        ("granite", granite_with_kv_heads_by_layer),
    ],
)
def test_other_versions_of_the_converter_write_the_same_model(name, change, tmp_path):
    path = rewritten(FOLDER / f"{name}.gguf", tmp_path / "model.gguf", change)
    assert_same_model(read_model(path), read_model(FOLDER / name))


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("qwen3_5", "ssm.time_step_rank", 0, "ssm.time_step_rank"),
        ("qwen3_5", "nextn_predict_layers", 4, "block_count"),
        ("qwen3_5", "attention.recurrent_layers", [True], "fewer entries"),
        ("qwen3_5", "ssm.conv_kernel", 2, "ssm_conv1d.weight of shape"),
        ("qwen3_next", "ssm.state_size", 8, "its config implies"),
        ("lfm2", "attention.sliding_window", 8, "sliding_window = 8, which is not implemented"),
        ("lfm2_moe", "expert_gating_func", 1, "expert_gating_func"),
        ("granitemoehybrid", "attention.head_count_kv", [0, 2, 0], "attn_k.weight of shape"),
        ("gemma4", "rope.scaling.type", "yarn", "rope.scaling.type"),
        ("gemma4", "rope.dimension_count", 16, "dimension_count must equal"),
    ],
)
def test_metadata_that_is_wrong_or_not_implemented_is_named(name, key, value, cause, tmp_path):
    def change(metadata, _):
        metadata[f"{metadata['general.architecture']}.{key}"] = value

    with pytest.raises(UsageError, match=cause):
        read_model(rewritten(FOLDER / f"{name}.gguf", tmp_path / "model.gguf", change))


def test_gemma_4_needs_the_divisors_of_proportional_rope():
    metadata, tensors = gguf_file.read(FOLDER / "gemma4.gguf")
    with pytest.raises(UsageError, match="file has no rope_freqs"):
        gguf_config.read(metadata, {}, "file", tensors)
    with pytest.raises(UsageError, match="not proportional RoPE"):
        gguf_config.read(metadata, {"rope_freqs.weight": np.arange(1.0, 17)}, "file", tensors)


def test_gemma_4_26b_has_its_published_shape():
    """The keys are those of llama.cpp's models/ggml-vocab-gemma-4.gguf."""
    slides = [index % 6 < 5 for index in range(30)]
    keys = {
        **{"block_count": 30, "context_length": 262144, "embedding_length": 2816},
        **{"feed_forward_length": 2112, "expert_feed_forward_length": 704},
        **{"expert_count": 128, "expert_used_count": 8, "final_logit_softcapping": 30.0},
        **{"attention.head_count": 16, "attention.head_count_kv": [8 if s else 2 for s in slides]},
        **{"attention.sliding_window": 1024, "attention.sliding_window_pattern": slides},
        **{"attention.key_length": 512, "attention.key_length_swa": 256},
        **{"rope.dimension_count": 512, "rope.dimension_count_swa": 256},
        **{"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6},
        "embedding_length_per_layer_input": 0,
    }
    rope = {"rope_freqs.weight": np.array([1.0] * 64 + [1e30] * 192, "f4")}
    config = gguf_config.read(keys | {"general.architecture": "gemma4"}, rope, "file")
    full = config.layer_specs[5].mixer
    assert (config.kv_heads, config.head_dim, full.kv_heads, full.head_dim) == (8, 256, 2, 512)
    assert full.keys_as_values and dataclasses.astuple(config.rope_scaling)[:2] == (0.25, 1.0)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_5_moe_text", {}, "linear_key_head_dim to equal linear_value_head_dim"),
        ("qwen3_next", {"norm_topk_prob": False}, "norm_topk_prob = false"),
        ("lfm2_biased", {}, "conv_bias = false"),
        ("lfm2_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor = 1"),
        ("lfm2_moe_scaled", {"norm_topk_prob": True, "routed_scaling_factor": 1}, "expert_bias"),
        ("gpt_oss", {}, "truncate = false"),
        ("gpt_oss", {"rope_parameters": {"rope_theta": 9}, "swiglu_limit": 2}, "swiglu_limit = 7"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_not_exported(name, changes, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        export(edited(FOLDER / name, tmp_path / "source", **changes), tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NAMES, "granitemoehybrid_dense", "gemma4_unified_text"])
def test_llama_cpp_runs_an_export(name, tmp_path):
    """In float32, since it would round activations to bfloat16 and choose other experts."""
    source = edited(exportable(name, tmp_path), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    save_file({key: weights[key].astype("f4") for key in weights}, source / "model.safetensors")
    assert error_of_llama_cpp(source, export(source, tmp_path / "model.gguf")) < 0.03


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The converter needs the `gguf` package of its own source, and so a process of its own."""
    source, folder = llama_cpp_source(), tmp_path_factory.mktemp("wide")
    for module in ("llama_cpp", "torch", "transformers", "sentencepiece"):
        pytest.importorskip(module)
    paths = (REFERENCES.parents[1], REFERENCES.parent, source, source / "gguf-py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    script = REFERENCES / "record_gguf_families.py"
    subprocess.run([sys.executable, script, folder], env=environment, check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [*(f"{n}-{kind}" for n in NAMES for kind in ("F32", "Q8_0", "Q4_K_M")), "gpt_oss-MXFP4_MOE"],
)
def test_it_gives_the_next_token_of_llama_cpp_but_for_near_ties(name, wide):
    path, recorded = wide / f"{name}.gguf", np.load(wide / f"{name}.npz")
    params, theirs = tidar_jax.load(path, dtype="float32").params, recorded["logits"]
    ours = causal_logits(params, recorded["prompt"])
    shortfall = theirs.max(-1) - theirs[np.arange(len(theirs)), ours.argmax(-1)]
    error = np.abs(ours - theirs).mean(-1) / theirs.std()
    print(f"{name}: {(shortfall == 0).sum()} of {len(theirs)} tokens are llama.cpp's")
    assert params.backbone_bytes < 1.05 * path.stat().st_size
    if name.endswith("F32"):  # llama.cpp computes Gemma's GELU in float16
        assert not shortfall.any() and error.max() < (2e-3 if "gemma" in name else 1e-4)
    # Both quantise activations. A near-tie in a router then gives a token other experts.
    has_experts = any(isinstance(spec.feed_forward, Experts) for spec in params.config.layer_specs)
    assert np.median(error) < 0.05
    assert (shortfall > NEAR_TIE * theirs.std()).sum() <= (4 if has_experts else 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_llama_cpp_runs_a_quantised_export(name, wide, tmp_path):
    path = export(wide / name, tmp_path / "model.gguf", "int4")
    assert error_of_llama_cpp(path, path) < 0.4  # other tokens' logits differ by about 1
