"""Each family's files against what transformers computes from them."""

import dataclasses
import json
import math
import operator
import shutil
import warnings

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tidar_jax
from tests.families import (
    CONVERTED,
    FOLDER,
    HYBRIDS,
    MAIN,
    OTHER_ATTENTION,
    VARIANTS,
    edited,
    exportable,
    logits_error,
    recorded,
)
from tests.support import REFERENCES, causal_logits
from tidar_jax.checkpoints import tensors
from tidar_jax.checkpoints.drafters import dflash
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.families import FAMILIES, Family, names_of
from tidar_jax.checkpoints.gguf import gguf_file
from tidar_jax.checkpoints.huggingface import hf_config
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, write_json
from tidar_jax.model import layer, stacking
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.quantization import quantize_weight
from tidar_jax.model.rope import LongRope

ALL = [*MAIN, *VARIANTS, *HYBRIDS, *OTHER_ATTENTION]
PUBLISHED = REFERENCES / "published"
BILLIONS = {
    **{
        "mistral-7b-v0.1": 7.24,
        "mistral-7b-instruct-v0.3": 7.25,
        "ministral-8b-instruct-2410": 8.02,
    },
    **{"mistral-small-3.1-24b-instruct-2503": 23.57, "ministral-3-14b-instruct-2512": 13.51},
    **{"gemma-3-270m": 0.27, "gemma-3-1b-it": 1.0, "gemma-3-4b-it": 3.88, "gemma-3-27b-it": 27.01},
    **{"phi-3-mini-4k-instruct": 3.82, "phi-3.5-mini-instruct": 3.82, "phi-4-mini-instruct": 3.84},
    **{"phi-4": 14.66, "smollm3-3b": 3.08, "qwen2.5-7b-instruct": 7.62, "qwen3-8b": 8.19},
    **{"llama-3.1-8b-instruct": 8.03, "nemotron-labs-diffusion-3b": 3.83},
    **{"nemotron-labs-diffusion-8b": 8.49, "nemotron-labs-diffusion-14b": 13.51},
    **{"granite-3.1-1b-a400m-instruct": 1.33, "qwen3-30b-a3b": 30.53, "mixtral-8x7b-v0.1": 46.7},
    **{"qwen3.5-4b": 4.21, "qwen3.5-122b-a10b": 122.11, "qwen3-next-80b-a3b-thinking": 79.67},
    **{"gemma-4-e2b": 4.63, "gemma-4-31b-it": 30.7, "gpt-oss-20b": 20.91},
    **{"lfm2-1.2b": 1.17, "granite-4.0-h-350m": 0.34},
}
"""The weights of each text model."""


def load(source, **options):
    return tidar_jax.load(source, dtype="float32", **options)


def published(name, folder, **changes):
    write_json(folder / "config.json", read_json(PUBLISHED / f"{name}.json") | changes)
    return folder


def marks_for(name, path):
    if name in MAIN + VARIANTS:
        return pytest.mark.thorough if path == "plain" else ()
    if path == "kernels":
        return () if name in ("qwen3_5", "gpt_oss", "gemma4") else pytest.mark.thorough
    return pytest.mark.thorough if (name, path) == ("qwen3_5", "scanned") else pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "path"),
    [
        pytest.param(name, path, marks=marks_for(name, path))
        for name in ALL
        for path in ("kernels", "scanned", "plain")
    ],
)
def test_the_logits_are_those_of_transformers(name, path, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", "auto" if path == "kernels" else "off")
    monkeypatch.setattr(stacking, "wanted", lambda _: path == "scanned")
    with warnings.catch_warnings(action="error"):
        params = load(FOLDER / name).params
    assert logits_error(params, name) < 1e-4
    assert not layer.why_no_kernel(params.config)


def without_each_trait(config):
    """By a trait's name, the config with that one as Llama has it."""
    replace, specs = dataclasses.replace, config.layer_specs
    names = ("activation", "output_norms", "query_key_norm", "rope_scaling")
    for name in (
        *names,
        "embedding_scale",
        "query_scale",
        "query_growth",
        "residual_scale",
        "logit_scale",
    ):
        yield name, replace(config, **{name: getattr(BackboneConfig, name)})
    if config.unrotated:
        lists = {
            key: 2 * getattr(config.rope_scaling, key)
            for key in ("short_divisors", "long_divisors")
        }
        yield (
            "unrotated",
            replace(config, unrotated=0, rope_scaling=replace(config.rope_scaling, **lists)),
        )
    for name in ("window", "rotary", "rope"):
        plain = tuple(
            replace(s, mixer=replace(s.mixer, **{name: getattr(layer.Attention, name)}))
            for s in specs
        )
        yield name, replace(config, layer_specs=plain)
    wider = tuple(
        replace(s, mixer=replace(s.mixer, window=s.mixer.window and s.mixer.window + 1))
        for s in specs
    )
    yield "the window's edge", replace(config, layer_specs=wider)
    for name, change in (("normalize", operator.not_), ("per_token", lambda count: count + 1)):
        blocks = [s.feed_forward for s in specs]
        blocks = [
            replace(b, **{name: change(getattr(b, name))}) if hasattr(b, name) else b
            for b in blocks
        ]
        changed = (replace(s, feed_forward=b) for s, b in zip(specs, blocks, strict=True))
        yield name, replace(config, layer_specs=tuple(changed))
    usual = {"magnitude": 1.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": True}
    scaling = config.rope_scaling
    usual["long_divisors"] = getattr(scaling, "short_divisors", None)
    for name in (name for name in usual if hasattr(scaling, name)):
        yield name, replace(config, rope_scaling=replace(scaling, **{name: usual[name]}))


@pytest.mark.thorough
@pytest.mark.parametrize("name", MAIN + VARIANTS)
def test_without_any_one_trait_they_are_not(name):
    model = load(FOLDER / name)
    params, errors = model.params, {}
    for trait, config in without_each_trait(params.config):
        if config != params.config:
            backbone = {
                key: {n: w for n, w in own.items() if n in weights_of(config)}
                if "layer" in key
                else own
                for key, own in params.weights["backbone"].items()
            }
            module, weights = (
                params.module.clone(config=config),
                params.weights | {"backbone": backbone},
            )
            errors[trait] = logits_error(params.replace(module=module, weights=weights), name)
    assert errors and min(errors.values()) > 1e-2, errors


def weights_of(config):
    entries = tensors.table(config, names_of(FAMILIES[config.family])).values()
    return {path.split("/")[-1] for entry in entries for path in entry.parts}


def assert_same_model(ours, theirs):
    flat = [jax.tree.leaves(dataclasses.asdict(m.config) | {"family": ""}) for m in (ours, theirs)]
    assert flat[0] == pytest.approx(flat[1])
    assert ours.fingerprint() == theirs.fingerprint()


@pytest.mark.parametrize("name", CONVERTED)
def test_llama_cpps_converter_writes_the_same_model(name, tmp_path):
    converted, model = read_model(FOLDER / f"{name}.gguf"), read_model(FOLDER / name)
    source = exportable(name, tmp_path)
    if name in ("mistral", "mixtral"):  # the converter drops the window, which llama.cpp ignores
        model = read_model(source)
    assert_same_model(converted, model)
    ours = gguf.GGUFReader(export(source, tmp_path / "model.gguf")).tensors
    theirs = gguf_file.read(FOLDER / f"{name}.gguf")[1]
    assert {t.name: t.data.tobytes() for t in ours} == {
        n: t.raw().tobytes() for n, t in theirs.items()
    }
    assert_same_model(read_model(tmp_path / "model.gguf"), read_model(source))


def test_what_gguf_has_no_key_for_is_not_exported(tmp_path):
    with pytest.raises(UsageError, match="cannot store its query_scale"):
        export(FOLDER / "gemma3_text", tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ALL)
def test_an_export_is_the_same_model(name, tmp_path):
    ours, theirs = read_model(export(FOLDER / name, tmp_path)), read_model(FOLDER / name)
    assert_same_model(ours, theirs)
    assert ours.config.family == theirs.config.family


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", [*ALL, "gemma3.gguf", "phi3.gguf", "mixtral.gguf", "../nemotron"]
)
def test_transformers_loads_an_export(source, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    export(FOLDER / source, tmp_path)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    prompt = recorded("phi3")["prompt"]
    expected = model(torch.tensor(prompt[None]).long()).logits[0].detach().numpy()
    np.testing.assert_allclose(
        causal_logits(load(FOLDER / source).params, prompt), expected, atol=1e-4
    )


@pytest.mark.thorough
@pytest.mark.parametrize("name", MAIN)
def test_it_quantises_as_it_loads_and_as_it_exports(name, tmp_path):
    params = load(FOLDER / name, quantize="int8").params
    reference = recorded(name)
    error = np.abs(causal_logits(params, reference["prompt"])[:, ::2] - reference["logits"]).mean()
    assert params.quantized and 1e-3 < error < 0.15  # other tokens' logits differ by about 1
    exported = load(export(exportable(name, tmp_path), tmp_path / "model.gguf", "int8")).params
    jax.tree.map(np.testing.assert_array_equal, exported.weights, params.weights)


def test_a_fused_tensor_has_the_format_of_its_finest_part():
    rows = np.random.default_rng(0).normal(size=(3, 2, 256)).astype("f4")
    weights = {
        name: quantize_weight(own, "Q6_K" if name == "c" else "Q4_K")
        for name, own in zip("abc", rows, strict=True)
    }
    [fused] = tensors.to_tensors(
        weights, {"": tensors.Entry(dict.fromkeys("abc", (2, 256)))}
    ).values()
    assert fused.format == "Q6_K"
    np.testing.assert_allclose(fused, rows.reshape(6, 256), atol=0.3)


@pytest.mark.parametrize("name", BILLIONS)
def test_a_published_config_loads_quietly_and_gives_its_size(name, tmp_path):
    with warnings.catch_warnings(action="error"):
        config = hf_config.read_config(published(name, tmp_path))
    entries = tensors.table(config, names_of(FAMILIES[config.family]))
    size = sum(math.prod(entry.shape) for entry in entries.values())
    untied = name.startswith("mistral-small")  # only its tensors say so
    assert round((size + untied * config.vocab_size * config.width) / 1e9, 2) == BILLIONS[name]
    assert not layer.why_no_kernel(config)


def test_published_configs_have_their_traits(tmp_path):
    gemma, phi, smollm = (
        hf_config.read_config(published(name, tmp_path))
        for name in ("gemma-3-27b-it", "phi-4-mini-instruct", "smollm3-3b")
    )
    assert [spec.mixer.window for spec in gemma.layer_specs[:7]] == [1024] * 5 + [None, 1024]
    assert (gemma.rope_scaling.factor, gemma.rope_theta, gemma.layer_specs[0].mixer.rope.theta) == (
        8,
        1e6,
        1e4,
    )
    assert gemma.query_scale * 128**-0.5 == pytest.approx(168**-0.5) and gemma.end_tokens == (
        1,
        106,
    )
    assert isinstance(phi.rope_scaling, LongRope) and (
        phi.rotary_width,
        phi.longrope_switch_len,
    ) == (
        96,
        4096,
    )
    assert phi.rope_scaling.magnitude == pytest.approx(1.190238)  # as in its GGUF files
    assert [spec.mixer.rotary for spec in smollm.layer_specs] == [True, True, True, False] * 9
    with warnings.catch_warnings(action="error"):
        drafter, _ = dflash.read_config(published("dflash-llama-3.1-8b", tmp_path))
    assert drafter.target_layers == (1, 8, 15, 22, 29) and drafter.network.layers == 5


def test_other_keys_are_refused(tmp_path):
    with pytest.raises(UsageError, match="use_bidirectional_attention"):
        hf_config.read_config(published("gemma-3-270m", tmp_path, use_bidirectional_attention=True))
    with pytest.raises(UsageError, match="is a DFlash drafter"):
        hf_config.read_config(published("dflash-llama-3.1-8b", tmp_path))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma-3-1b-it", "rope_parameters", {"full_attention": "yarn"}),
        ("gemma-3-1b-it", "sliding_window_pattern", 0),
        ("gemma-3-4b-it", "text_config", None),
        ("qwen3-8b", "architectures", 5),
        ("smollm3-3b", "no_rope_layers", [1, 0]),
        ("phi-4", "partial_rotary_factor", 0.01),
        ("qwen3-next-80b-a3b-thinking", "linear_num_key_heads", 5),
        ("qwen3-next-80b-a3b-thinking", "output_gate_type", "sigmoid"),
        ("qwen3-30b-a3b", "shared_expert_intermediate_size", 512),
        ("lfm2-1.2b", "layer_types", ["mamba"] * 16),
        ("lfm2-1.2b", "conv_L_cache", 1),
        ("granite-4.0-h-350m", "mamba_d_head", 64),
        ("granite-4.0-h-350m", "mamba_n_groups", 5),
        ("granite-4.0-h-350m", "time_step_limit", [0.001, 100]),
        ("granite-4.0-h-350m", "position_embedding_type", "alibi"),
    ],
)
def test_a_bad_value_is_named(name, key, value, tmp_path):
    with pytest.raises(UsageError, match=key):
        hf_config.read_config(published(name, tmp_path, **{key: value}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_kv_shared_layers", 1),
        ("layer_types", ["full_attention", "sliding_attention"]),
        ("per_layer_config", {"1": {"intermediate_size": 8}}),
        ("use_bidirectional_attention", "all"),
        ("hidden_size_per_layer_input", 8),
    ],
)
def test_a_gemma_4_that_cannot_run_is_refused(key, value, tmp_path):
    with pytest.raises(UsageError, match=key.removeprefix("hidden_")):
        read_model(edited(FOLDER / "gemma4_text", tmp_path / "model", **{key: value}))


def test_keys_and_values_that_a_layer_never_computes_are_left_out(tmp_path):
    """Gemma 4's checkpoints have their weights in the layers that share another's."""
    folder = edited(FOLDER / "gemma4", tmp_path / "model")
    found, layers = load_file(folder / "model.safetensors"), "model.language_model.layers"
    for name in ("k_proj", "v_proj", "k_norm"):
        found[f"{layers}.4.self_attn.{name}.weight"] = found[f"{layers}.2.self_attn.{name}.weight"]
    save_file(found, folder / "model.safetensors")
    assert_same_model(read_model(folder), read_model(FOLDER / "gemma4"))


@pytest.mark.parametrize(
    ("name", "changes", "tensor"),
    [
        ("lfm2", {"conv_L_cache": 4}, "conv.conv.weight"),
        ("qwen3_next", {"linear_key_head_dim": 8}, "conv1d.weight"),
        ("gpt_oss", {"intermediate_size": 32}, "gate_up_proj_bias"),
    ],
)
def test_a_rearranged_tensor_of_another_shape_is_named(name, changes, tensor, tmp_path):
    with pytest.raises(UsageError, match=f"{tensor} of shape"):
        read_model(edited(FOLDER / name, tmp_path / "model", **changes))


def test_a_family_with_no_new_trait_is_one_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "ours", Family("Ours", reads=("sliding_window",)))
    folder = shutil.copytree(FOLDER / "mistral", tmp_path / "ours")
    text = (folder / "config.json").read_text().replace("MistralForCausalLM", "Ours")
    write_json(folder / "config.json", json.loads(text) | {"model_type": "ours"})
    assert logits_error(load(folder).params, "mistral") < 1e-4
    assert read_json(export(folder, tmp_path / "out") / "config.json")["model_type"] == "ours"
