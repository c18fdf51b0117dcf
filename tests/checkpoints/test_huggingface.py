import json
import shutil
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tidar_jax
from tests.support import REFERENCES, assert_equals_transformers
from tidar_jax.checkpoints import stored
from tidar_jax.checkpoints.drafters.matching import SHIPPED, SHIPPED_FOLDER, with_shipped_drafter
from tidar_jax.checkpoints.huggingface.hf_config import read_config
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.engine.prepare import encode
from tidar_jax.model.quantization import quantize_weight

EMBEDDING, READOUT = "model.embed_tokens.weight", "lm_head.weight"


def edited(tmp_path, name, tensors=None, **settings):
    """A copy of a reference model. A setting or a tensor that is given as None is removed."""
    folder = shutil.copytree(REFERENCES / name, tmp_path / name)

    def without_none(values):
        return {key: value for key, value in values.items() if value is not None}

    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(without_none(config)), encoding="utf-8-sig")
    if tensors:
        weights = load_file(folder / "model.safetensors") | tensors
        save_file(without_none(weights), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("kernels", ["auto", pytest.param("off", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_tiny_models_equal_transformers(monkeypatch, name, kernels):
    monkeypatch.setenv("TIDAR_KERNELS", kernels)
    assert_equals_transformers(tidar_jax.load(REFERENCES / name, dtype="float32"), name)


@pytest.mark.thorough
def test_smollm2_equals_transformers(smollm2):
    model = tidar_jax.load(smollm2, dtype="float32")
    chat = [{"role": "user", "content": "Why is the sky blue? Answer for a naïve child."}]
    prompt = load_file(REFERENCES / "smollm2.safetensors")["prompt"]
    assert encode(chat, model.tokenizer, model.params.config).tolist() == prompt.tolist()
    assert_equals_transformers(model, "smollm2", vocabulary_stride=128)


@pytest.mark.parametrize(("name", "theta"), [("llama", 500), ("qwen2", 300)])
def test_old_and_new_config_styles_agree(tmp_path, name, theta):
    rope = json.loads((REFERENCES / name / "config.json").read_text())["rope_parameters"]
    old_style = {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope if name == "llama" else None,
    }
    old = read_config(edited(tmp_path, name, rope_parameters=None, **old_style))
    assert old == read_config(REFERENCES / name) and old.rope_theta == theta


def test_every_end_token_is_used_and_the_pad_token_is_an_ordinary_one(tmp_path):
    reference = load_file(REFERENCES / "qwen3.safetensors")
    prompt, greedy = reference["prompt"].tolist(), reference["greedy"].tolist()
    in_prompt = next(token for token in prompt if token not in greedy)
    folder = edited(tmp_path, "qwen3", eos_token_id=in_prompt, pad_token_id=in_prompt)
    assert read_config(folder).end_tokens == (in_prompt,)
    generation = {"eos_token_id": [in_prompt, greedy[5]], "pad_token_id": in_prompt}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    completion, _ = tidar_jax.decode(tidar_jax.load(folder, dtype="float32"), [prompt, [1]])
    assert completion.token_ids == greedy[: greedy.index(greedy[5]) + 1]
    assert completion.finish_reason == "stop"


def test_tied_embeddings_with_a_copy_in_the_file(tmp_path):
    embedding = load_file(REFERENCES / "qwen2" / "model.safetensors")[EMBEDDING]
    folder = edited(tmp_path, "qwen2", {READOUT: embedding.copy()})
    assert "readout" not in read_model(folder).backbone
    assert_equals_transformers(tidar_jax.load(folder, dtype="float32"), "qwen2")


def test_tied_embeddings_with_another_matrix_in_the_file_use_it(tmp_path):
    folder = edited(tmp_path, "qwen3", tie_word_embeddings=True)
    assert_equals_transformers(tidar_jax.load(folder, dtype="float32"), "qwen3")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tensors": {READOUT: None}}, "no lm_head.weight"),
        ({"tensors": {"model.layers.0.mlp.up_proj.bias": np.zeros(40)}}, "up_proj.bias"),
        ({"intermediate_size": 41}, "config implies"),
        ({"hidden_size": None}, "hidden_size"),
        ({"model_type": "gpt2"}, "gpt2"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"num_experts": 8}, "num_experts"),
        ({"query_pre_attn_scalar": 9}, "query_pre_attn_scalar"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_scaling": {"type": "yarn", "factor": 4, "mrope_section": [4, 4]}}, "mrope_section"),
        (
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [2]}},
            "8 numbers",
        ),
        ({"rope_scaling": {"type": "linear"}}, "needs factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_what_is_wrong_or_not_implemented_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(ValueError, match=cause):
        tidar_jax.load(edited(tmp_path, "qwen3", **changes))


def test_cut_or_pickled_weights_are_refused(tmp_path):
    weights = edited(tmp_path, "qwen3") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut short"):
        tidar_jax.load(weights.parent)
    weights.rename(weights.with_name("pytorch_model.bin"))
    with pytest.raises(ValueError, match="pickled"):
        tidar_jax.load(weights.parent)


def test_a_missing_folder_is_refused():
    with pytest.raises(ValueError, match="there is no model or run at /no/such/folder"):
        tidar_jax.load("/no/such/folder")


@pytest.mark.thorough
def test_the_shipped_drafter_is_small_and_drafts_well(smollm2):
    sizes = {path.name: path.stat().st_size for path in SHIPPED_FOLDER.glob("*.safetensors")}
    assert sorted(sizes) == sorted(SHIPPED.values()) and max(sizes.values()) <= 15_000_000
    assert sizes["smollm2-135m-instruct.safetensors"] <= 10_000_000
    model = tidar_jax.load(smollm2, dtype="float32")
    chat = [[{"role": "user", "content": "Write a Python function that reverses a string."}]]
    [fast] = tidar_jax.decode(model, chat, max_new_tokens=48)
    [slow] = tidar_jax.decode(model, chat, max_new_tokens=48, mode="ar")
    assert fast.token_ids == slow.token_ids and slow.steps > 1.7 * fast.steps


def test_the_shipped_drafter_is_for_that_backbone_and_its_rounded_copies(smollm2):
    model = read_model(smollm2)
    layer = model.backbone["layer_7"]
    assert model.drafter is None and with_shipped_drafter(model).drafter
    layer["down"] = quantize_weight(layer["down"], "Q4_K")
    assert with_shipped_drafter(model).drafter
    layer["mlp_norm"] = np.asarray(layer["mlp_norm"]) * 1.01
    assert with_shipped_drafter(model).drafter is None


def test_loading_holds_one_tensor_of_the_file_at_a_time(monkeypatch):
    held, most, mapped = weakref.WeakValueDictionary(), [], stored.mapped

    def watched(*where):
        held[where] = tensor = mapped(*where)
        most.append(len(held))
        return tensor

    monkeypatch.setattr(stored, "mapped", watched)
    monkeypatch.setenv("TIDAR_THREADS", "1")
    for dtype in ("float32", "bfloat16"):
        model = tidar_jax.load(REFERENCES / "llama", dtype=dtype)
        assert not held and max(most) == 1 and len(most) >= len(jax.tree.leaves(model.params))
