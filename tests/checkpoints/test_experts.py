"""Mixtures of experts: their routers, the ways that files store them, and their runs.

`test_families.py` compares each family's logits with those of transformers.
"""

import dataclasses
import shutil
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tidar_jax
from tests.families import FOLDER, edited, logits_error, recorded
from tests.gguf_files import rewritten
from tests.support import GGUF, causal_logits
from tidar_jax.checkpoints import tensors
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.gguf import gguf_config, gguf_file
from tidar_jax.checkpoints.huggingface import lora
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import open_safetensors
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, write_json
from tidar_jax.model.host_weights import fetch, floats, format_of, is_weight

Q4_K_M = GGUF / "granitemoe-Q4_K_M.gguf"
KERNELS = ["auto", "off"]


def load(source):
    return tidar_jax.load(source, dtype="float32")


def assert_same_weights(source, other):
    ours, theirs = read_model(source), read_model(other)
    assert (ours.config, ours.fingerprint()) == (theirs.config, theirs.fingerprint())
    arrays = (jax.tree.map(floats, m.backbone, is_leaf=is_weight) for m in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, *arrays)


def with_tensors(source, folder, change):
    """A copy of a model, after `change` has edited the dictionary of its tensors."""
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_router_that_normalises_at_the_wrong_point_gives_other_logits(tmp_path):
    """`test_families.py` shows that the same weights match transformers with the right setting."""
    folder = edited(FOLDER / "qwen3_moe", tmp_path / "model", norm_topk_prob=False)
    assert logits_error(load(folder).params, "qwen3_moe") > 0.1


def test_mixtral_normalises_whatever_its_config_says(tmp_path):
    folder = edited(FOLDER / "mixtral", tmp_path / "model", norm_topk_prob=False)
    assert read_model(folder).config == read_model(FOLDER / "mixtral").config


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_tie_in_the_router_goes_to_the_first_experts_alone_and_in_a_batch(
    kernels, tmp_path, monkeypatch
):
    """Every token ties among all four experts, so only the first two may have an effect."""
    monkeypatch.setenv("TIDAR_KERNELS", kernels)

    def tie(tensors):
        for name in (name for name in tensors if "router" in name):
            tensors[name] = np.repeat(tensors[name][:1], 4, axis=0)

    def keep_two(tensors):
        tensors |= {name: tensors[name][:2] for name in tensors if "block_sparse_moe" in name}

    tied = with_tensors(FOLDER / "granitemoe", tmp_path / "tied", tie)
    two = with_tensors(tied, tmp_path / "two", keep_two)
    write_json(two / "config.json", read_json(two / "config.json") | {"num_local_experts": 2})
    prompt, params = recorded("granitemoe")["prompt"], load(tied).params
    expected = causal_logits(load(two).params, prompt)
    np.testing.assert_allclose(causal_logits(params, prompt), expected, atol=1e-5)
    np.testing.assert_allclose(causal_logits(params, prompt[:1]), expected[:1], atol=1e-5)


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "qwen3_moe"])
def test_the_stacks_of_transformers_5_load_like_the_published_tensors(name):
    assert_same_weights(FOLDER / f"{name}_stacked", FOLDER / name)


def test_the_fingerprint_changes_with_any_one_expert(tmp_path):
    def change(tensors):
        tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"] *= 2

    tuned = with_tensors(FOLDER / "mixtral", tmp_path / "model", change)
    assert read_model(tuned).fingerprint() != read_model(FOLDER / "mixtral").fingerprint()


def test_a_missing_or_extra_expert_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.{}.up_proj.weight".format
    changes = {
        rf"has no {name(5)}": lambda tensors: tensors.pop(name(5)),
        rf"has {name(6)}": lambda tensors: tensors.update({name(6): tensors[name(5)]}),
    }
    for at, (message, change) in enumerate(changes.items()):
        with pytest.raises(UsageError, match=message):
            read_model(with_tensors(FOLDER / "qwen3_moe", tmp_path / str(at), change))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("granitemoe", {"num_local_experts": 0}, "number of experts, which is 0"),
        ("granitemoe", {"shared_intermediate_size": 8}, "sets shared_intermediate_size"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling"),
        ("qwen3_moe", {"num_experts": 4}, "different values for num_experts"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("mixtral", {"residual_multiplier": 0.5}, "sets residual_multiplier"),
    ],
)
def test_a_config_that_cannot_run_is_refused(name, changes, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_model(edited(FOLDER / name, tmp_path / "model", **changes))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("granite", {"granite.rope.scaling.finetuned": False}, "finetuned = False"),
        ("granitemoe", {"granitemoe.expert_used_count": 0}, "num_experts_per_tok is 0"),
        ("qwen3_moe", {"qwen3moe.expert_group_count": 2}, "expert_group_count = 2"),
        ("smollm3", {"smollm3.expert_count": 8}, "expert_count = 8"),
        ("mixtral", {"general.architecture": "jamba"}, "'jamba' is not implemented"),
    ],
)
def test_a_gguf_file_that_cannot_run_is_refused(name, changes, message):
    with pytest.raises(UsageError, match=message):
        gguf_config.read(gguf_file.read(FOLDER / f"{name}.gguf")[0] | changes, {}, "file")


@pytest.mark.parametrize("kernels", KERNELS)
def test_quantised_experts_keep_their_size_and_give_the_logits_of_llama_cpp(kernels, monkeypatch):
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    params, theirs = load(Q4_K_M).params, load_file(Q4_K_M.with_suffix(".safetensors"))
    errors = np.abs(causal_logits(params, theirs["prompt"])[:, ::4] - theirs["logits"])
    assert errors.mean() < 0.03 and errors.max() < 0.25  # each rounds activations in its own way
    in_file = sum(tensor.n_bytes for tensor in gguf.GGUFReader(Q4_K_M).tensors)
    assert in_file <= params.backbone_bytes < 1.1 * in_file  # the kernels pad the router


def fuse_gate_and_up(_, tensors):
    (kind, gate), (_, up) = (
        tensors.pop(f"blk.0.ffn_{name}_exps.weight") for name in ("gate", "up")
    )
    tensors["blk.0.ffn_gate_up_exps.weight"] = (kind, np.concatenate([gate, up], axis=1))


def split_into_experts(_, tensors):
    for name in ("gate", "up", "down"):
        kind, stack = tensors.pop(f"blk.0.ffn_{name}_exps.weight")
        tensors |= {f"blk.0.ffn_{name}.{at}.weight": (kind, stack[at]) for at in range(len(stack))}


@pytest.mark.parametrize("change", [fuse_gate_and_up, split_into_experts])
def test_the_other_layouts_of_a_gguf_file_stay_quantised(change, tmp_path):
    path = rewritten(Q4_K_M, tmp_path / "model.gguf", change)
    assert_same_weights(path, Q4_K_M)
    assert format_of(fetch(read_model(path).backbone["layer_0"]["expert_up"])) == "Q4_K"


def test_a_quantised_file_exports_unchanged_and_as_a_folder(tmp_path):
    paths = (export(Q4_K_M, tmp_path / "model.gguf"), Q4_K_M)
    ours, theirs = (
        {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}
        for path in paths
    )
    assert ours == theirs
    folder, source = read_model(export(Q4_K_M, tmp_path / "folder")), read_model(Q4_K_M)
    assert folder.config == source.config and folder.config.family == "granitemoeshared"
    for name, weight in source.backbone["layer_0"].items():
        np.testing.assert_array_equal(floats(folder.backbone["layer_0"][name]), floats(weight))


def test_a_lora_on_one_expert_and_on_the_router_is_merged(tmp_path):
    base, rng = FOLDER / "mixtral", np.random.default_rng(0)
    block, factors, changes = "base_model.model.model.layers.1.block_sparse_moe", {}, {}
    for module, rows in (("experts.2.w3", 32), ("gate", 4)):
        into, out_of = (rng.normal(size=shape).astype("f4") for shape in ((2, 32), (rows, 2)))
        factors |= {
            f"{block}.{module}.lora_{side}.weight": f
            for side, f in zip("AB", (into, out_of), strict=True)
        }
        changes[module] = 3 * out_of @ into
    save_file(factors, tmp_path / lora.WEIGHTS)
    config = {"base_model_name_or_path": str(base), "r": 2, "lora_alpha": 6}
    write_json(tmp_path / lora.CONFIG, config)
    tuned, plain = read_model(tmp_path), read_model(base)
    after, before = (
        {name: np.array(w, "f4") for name, w in model.backbone["layer_1"].items()}
        for model in (tuned, plain)
    )
    before["expert_up"][2] += changes["experts.2.w3"]
    before["router"] += changes["gate"]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), after, before)
    assert tuned.fingerprint() != plain.fingerprint()

    write_json(tmp_path / lora.CONFIG, config | {"target_parameters": ["mlp.experts.down_proj"]})
    with pytest.raises(UsageError, match=r"LoRA on experts.*merge_and_unload"):
        read_model(tmp_path)


def test_stacking_many_experts_holds_few_files_open(tmp_path):
    experts = {f"expert.{at}": np.full((2, 2), at, "f4") for at in range(300)}
    save_file(experts, tmp_path / "model.safetensors")
    found, counts = open_safetensors(tmp_path / "model.safetensors")[0], []

    def counted(tensor):
        def read():
            counts.append(len(list(Path("/dev/fd").iterdir())))
            return tensor.read()

        return dataclasses.replace(tensor, read=read)

    table = {"expert.{}": tensors.Entry({"stack": (300, 2, 2)})}
    weights = tensors.to_weights({name: counted(found[name]) for name in found}, table, "")
    np.testing.assert_array_equal(fetch(weights["stack"])[:, 0, 0], np.arange(300))
    assert max(counts) - counts[0] < 20
