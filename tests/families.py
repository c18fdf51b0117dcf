"""The tiny model of each family; see tests/references/record_families.py."""

import dataclasses
import re
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import REFERENCES, causal_logits
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter
from tidar_jax.drafters.joint import JointMasks
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.model import place
from tidar_jax.files import read_json, write_json
from tidar_jax.model.host_weights import mean_mask

FOLDER = REFERENCES / "families"
MAIN = ["mistral", "ministral3", "gemma3", "smollm3", "phi3", "granitemoe", "qwen3_moe", "mixtral"]
VARIANTS = ["ministral", "gemma3_text", "qwen3", "granite", "granitemoeshared", "qwen3_moe_mixed"]
CONVERTED = [*MAIN, "granite", "granitemoeshared"]
"""These also have a GGUF file from llama.cpp's converter."""
HYBRIDS = [
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"),
    *("lfm2", "lfm2_biased", "lfm2_moe", "lfm2_moe_scaled"),
    *("granitemoehybrid", "granitemoehybrid_dense"),
]
"""Masks cannot run through their recurrent layers."""
OTHER_ATTENTION = ["gpt_oss", "gemma4", "gemma4_text", "gemma4_unified_text"]
"""Their attention has sinks, heads of two sizes, or shared keys and values."""
SHORT = 30


def recorded(name):
    return load_file(FOLDER / f"{name}.safetensors")


def edited(source, folder, **changes):
    """A copy of a model, with these keys in its config."""
    shutil.copytree(source, folder)
    write_json(folder / "config.json", read_json(folder / "config.json") | changes)
    return folder


def with_biases(source, folder, projections, **changes):
    """A copy with random biases on some of the attention's projections, such as "qkv"."""
    export(source, folder)
    weights, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for name in [name for name in weights if re.search(rf"\.[{projections}]_proj\.weight", name)]:
        weights[name.replace("weight", "bias")] = rng.normal(size=len(weights[name])).astype("f4")
    save_file(weights, folder / "model.safetensors")
    plain = {"architectures": None, "no_rope_layers": None, "attention_bias": True}
    write_json(folder / "config.json", read_json(folder / "config.json") | plain | changes)
    return folder


def exportable(name, folder):
    """The family's model, without a window that llama.cpp would ignore."""
    changes = {"sliding_window": None} if name in ("mistral", "phi3", "mixtral") else {}
    return edited(FOLDER / name, folder / name, **changes)


def logits_error(params, name):
    reference = recorded(name)
    return np.abs(causal_logits(params, reference["prompt"])[:, ::2] - reference["logits"]).max()


def with_masks(name):
    """Its masks are untrained, and its copies are sometimes right."""
    stored = read_model(FOLDER / name)
    config = JointMasks(4, lookup_match=1)
    drafter = StoredDrafter(config, {"masks": mean_mask(stored.backbone)})
    return place(dataclasses.replace(stored, drafter=drafter), runtime.compute_dtype("float32"))
