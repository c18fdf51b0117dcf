"""FP8 and MXFP4 checkpoints, against full-precision checkpoints of the same values."""

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tidar_jax
from tests.families import FOLDER, edited, recorded
from tests.support import causal_logits
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.errors import UsageError
from tidar_jax.files import write_json
from tidar_jax.model.host_weights import fetch, floats, format_of, is_weight
from tidar_jax.model.quantization import block_formats

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
WHOLE = 1 << 20


def fine_grained(block):
    return {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {
        **{"quant_method": "compressed-tensors", "format": "float-quantized"},
        **{"config_groups": {"group_0": group}, "sparsity_config": {}, "transform_config": {}},
    }


SCHEMES = {
    "blocks": (fine_grained([4, 16]), (4, 16)),
    "partial blocks": (fine_grained([24, 24]), (24, 24)),
    "tensor": (fine_grained(None), (WHOLE, WHOLE)),
    "compressed tensor": (compressed(strategy="tensor"), (WHOLE, WHOLE)),
    "compressed channel": (compressed(strategy="channel"), (1, WHOLE)),
    "compressed blocks": (compressed(strategy="block", block_structure=[8, 16]), (8, 16)),
}
"""A `quantization_config`, and the rows and columns that share a scale."""


def saved(name, folder, tensors, **changes):
    save_file(tensors, edited(FOLDER / name, folder, **changes) / "model.safetensors")
    return folder


def in_fp8(name, folder, scheme):
    """The model with its projections in FP8, and the same values in float32."""
    (config, (height, width)), rng = SCHEMES[scheme], np.random.default_rng(0)
    plain = load_file(FOLDER / name / "model.safetensors")
    stored, is_compressed = dict(plain), "compressed" in scheme
    for key, matrix in plain.items():
        if ".layers." not in key or "vision" in key or "proj" not in key or matrix.ndim < 2:
            continue
        *stack, rows, columns = matrix.shape
        scales = rng.uniform(0.002, 0.02, (*stack, -(-rows // height), -(-columns // width)))
        scales = scales.astype(np.float32)
        each = scales[..., np.arange(rows)[:, None] // height, np.arange(columns) // width]
        stored[key] = np.clip(matrix / each, -448, 448).astype(FP8)
        plain[key] = stored[key].astype(np.float32) * each
        if height == WHOLE and not stack:
            scales = scales.reshape(1 if is_compressed else ())
        stored[key + ("_scale" if is_compressed else "_scale_inv")] = scales
        if not stack:
            unused = "input_scale" if is_compressed else "activation_scale"
            stored[key.removesuffix("weight") + unused] = np.ones((), np.float32)
    fp8 = saved(name, folder / "fp8", stored, quantization_config=config)
    return fp8, saved(name, folder / "plain", plain)


def in_mxfp4(folder):
    """gpt-oss with random MXFP4 experts, and the same values in float32."""
    plain, rng = load_file(FOLDER / "gpt_oss" / "model.safetensors"), np.random.default_rng(0)
    stored = dict(plain)
    for key in [key for key in plain if key.endswith("_proj")]:
        count, inputs, outputs = stored.pop(key).shape
        codes = rng.integers(16, size=(count, outputs, inputs // 32, 32), dtype=np.uint8)
        stored[f"{key}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        stored[f"{key}_scales"] = rng.integers(120, 124, codes.shape[:-1], dtype=np.uint8)
        scales = stored[f"{key}_scales"].view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
        values = codes.view(FP4).astype(np.float32) * scales[..., None]
        plain[key] = np.ascontiguousarray(values.reshape(count, outputs, inputs).swapaxes(1, 2))
    config = {"quant_method": "mxfp4"}
    packed = saved("gpt_oss", folder / "mxfp4", stored, quantization_config=config)
    return packed, saved("gpt_oss", folder / "plain", plain)


def weights_of(folder):
    return jax.tree.leaves(read_model(folder).backbone, is_weight)


def assert_close_weights(ours, theirs):
    """Q8_0 is off by at most half of one of its 127 steps, and by its scale's rounding."""
    for weight, expected in zip(weights_of(ours), map(floats, weights_of(theirs)), strict=True):
        expected = expected.astype(np.float32)
        limit = np.abs(expected).max(-1, keepdims=True) / 240 * (format_of(weight) == "Q8_0")
        assert (np.abs(floats(weight) - expected) <= limit).all()


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        *(("qwen3", scheme) for scheme in SCHEMES),
        ("ministral3", "tensor"),
        *((name, "blocks") for name in ("qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text")),
    ],
)
def test_fp8_has_the_values_of_its_codes_and_scales(name, scheme, tmp_path):
    fp8, plain = in_fp8(name, tmp_path, scheme)
    assert block_formats(read_model(fp8).backbone) == ["Q8_0"]
    assert_close_weights(fp8, plain)


def test_a_lora_merges_into_fp8(tmp_path):
    rng, merged = np.random.default_rng(0), []
    module = "base_model.model.model.layers.0.linear_attn.in_proj_qkvz"
    factors = {"lora_A": (8, 32), "lora_B": (192, 8)}
    lora = {f"{module}.{k}.weight": rng.normal(size=factors[k]).astype("f4") for k in factors}
    for base in in_fp8("qwen3_next", tmp_path, "blocks"):
        (folder := base.with_suffix(".lora")).mkdir()
        write_json(folder / "adapter_config.json", {"base_model_name_or_path": str(base)})
        save_file(lora, folder / "adapter_model.safetensors")
        merged.append(floats(read_model(folder).backbone["layer_0"]["mixer_gate"]))
    assert merged[0].std() > 2
    np.testing.assert_allclose(*merged, atol=0.005)


def test_mxfp4_stays_packed_and_loses_nothing(tmp_path):
    packed, plain = in_mxfp4(tmp_path)
    gate = read_model(packed).backbone["layer_0"]["expert_gate"]
    assert sum(a.nbytes for a in jax.tree.leaves(fetch(gate))) == np.prod(gate.shape) * 17 / 32
    assert_close_weights(packed, plain)
    assert_close_weights(export(packed, tmp_path / "export"), plain)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "quant_method = awq"),
        (fine_grained([4, 16]) | {"expert_dtype": "fp4"}, "expert_dtype"),
        (fine_grained([8, 8]), "weight_scale_inv has the shape"),
        (compressed(strategy="channel", type="int"), "weights.type"),
        (compressed(strategy="channel", symmetric=False), "weights.symmetric"),
        (compressed(strategy="channel") | {"transform_config": {"u": 1}}, "transform_config"),
        ({"quant_method": "mxfp4"}, "dtype F8_E4M3"),
        (None, "dtype F8_E4M3"),
    ],
)
def test_other_quantisations_are_refused(config, cause, tmp_path):
    fp8, _ = in_fp8("qwen3", tmp_path, "blocks")
    with pytest.raises(UsageError, match=cause):
        read_model(edited(fp8, tmp_path / "other", quantization_config=config))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize("kind", ["blocks", "tensor", "mxfp4"])
def test_transformers_dequantises_to_the_same_model(kind, kernels, tmp_path, monkeypatch):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    folder, _ = in_mxfp4(tmp_path) if kind == "mxfp4" else in_fp8("qwen3", tmp_path, kind)
    config = transformers.Mxfp4Config if kind == "mxfp4" else transformers.FineGrainedFP8Config
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=config(dequantize=True)
    ).float()
    prompt = recorded("qwen3")["prompt"]
    expected = model(torch.tensor(prompt[None]).long()).logits[0].detach().numpy()
    errors = np.abs(causal_logits(tidar_jax.load(folder).params, prompt) - expected)
    if (kind, kernels) == ("mxfp4", "off"):
        assert errors.max() < 1e-4
    assert errors.mean() < 0.06  # other tokens' logits differ by about 1
