"""LoRAs that PEFT saved, against its logits; see tests/references/record_lora.py."""

import re
import shutil

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tidar_jax
from tests.support import REFERENCES, SMOLLM2, causal_logits
from tidar_jax.checkpoints.drafters.matching import with_shipped_drafter
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.huggingface import lora
from tidar_jax.checkpoints.sources import read_architecture, read_model
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, write_json

RECORDED = load_file(REFERENCES / "lora.safetensors")


@pytest.fixture(autouse=True)
def beside_the_bases(monkeypatch):
    monkeypatch.chdir(REFERENCES)


def edited(folder, name="dora", **changes):
    shutil.copytree(REFERENCES / "lora" / name, folder, dirs_exist_ok=True)
    write_json(folder / lora.CONFIG, read_json(folder / lora.CONFIG) | changes)
    return folder


@pytest.mark.parametrize("name", sorted(RECORDED.keys() - {"prompt"}))
def test_a_merged_lora_gives_the_logits_of_peft(name):
    params = tidar_jax.load(f"lora/{name}", dtype="float32").params
    np.testing.assert_allclose(
        causal_logits(params, RECORDED["prompt"])[-4:], RECORDED[name], atol=1e-4
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [3]),
        ("trainable_token_indices", [3]),
        ("an_option_of_next_year", True),
        ("base_model_name_or_path", None),
        ("base_model_name_or_path", "/no/such/folder"),
        ("rank_pattern", {"(": 2}),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(key, value, tmp_path):
    with pytest.raises(UsageError, match=key):
        read_model(edited(tmp_path, **{key: value}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_dora": False}, "lora_magnitude_vector"),
        ({"r": 3}, "do not fit rank 3"),
        ({"base_model_name_or_path": "qwen3"}, "do not fit"),
        ({"base_model_name_or_path": "families/phi3"}, "not a matrix of its base"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(changes, cause, tmp_path):
    with pytest.raises(UsageError, match=cause):
        read_model(edited(tmp_path, **changes))


def test_pickled_weights_are_refused(tmp_path):
    (edited(tmp_path) / lora.WEIGHTS).rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UsageError, match="pickled"):
        read_model(tmp_path)


def all_weights(source):
    return np.concatenate([np.ravel(w) for w in jax.tree.leaves(read_model(source).backbone)])


def test_a_lora_beside_full_weights_is_applied_once(tmp_path):
    merged = export("lora/dora", tmp_path / "merged")
    unmerged = shutil.copytree("qwen2", tmp_path / "unmerged")
    wanted = all_weights(merged)
    assert not np.array_equal(all_weights(unmerged), wanted)
    for folder in (merged, unmerged):
        np.testing.assert_array_equal(all_weights(edited(folder)), wanted)
    for base in ("/on/another/machine", str(merged)):
        with pytest.raises(UsageError, match="cannot tell whether it is merged"):
            read_model(edited(merged, base_model_name_or_path=base))


@pytest.mark.slow
def test_every_default_option_of_peft_is_taken(tmp_path):
    pytest.importorskip("peft").LoraConfig(r=3).save_pretrained(tmp_path)
    assert lora.read_config(tmp_path).r == 3


def test_it_is_found_by_name_with_its_base_at_its_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    base = tmp_path / "models--owner--base"
    for commit, name in (("a" * 40, "qwen2"), ("b" * 40, "qwen3")):
        shutil.copytree(name, base / "snapshots" / commit)
    (base / "refs").mkdir()
    (base / "refs" / "old").write_text("a" * 40)
    (base / "refs" / "main").write_text("b" * 40)
    own = tmp_path / "models--owner--tuned" / "snapshots" / ("c" * 40)
    edited(own, base_model_name_or_path="owner/base", revision="old")
    assert read_model("owner/tuned").fingerprint() == read_model("lora/dora").fingerprint()
    assert read_architecture("owner/tuned") == read_model("qwen2").config


def random_lora(folder, base, width):
    """With a saved norm, so that the merged model does not look like its base."""
    rng, module = np.random.default_rng(0), "base_model.model.model.layers.1.self_attn.o_proj"
    shapes = {f"{module}.lora_A.weight": (2, width), f"{module}.lora_B.weight": (width, 2)}
    shapes["base_model.model.model.norm.weight"] = (width,)
    save_file(
        {k: rng.normal(size=s).astype("f4") for k, s in shapes.items()}, folder / lora.WEIGHTS
    )
    write_json(folder / lora.CONFIG, {"base_model_name_or_path": str(base), "r": 2})
    return folder


def test_it_gets_the_shipped_drafter_of_its_base(smollm2, tmp_path):
    model = read_model(random_lora(tmp_path, smollm2, 576))
    assert model.norms_fingerprint() != model.base.norms_fingerprint()
    assert with_shipped_drafter(model).drafter and model.tokenizer.chat_template
    (tmp_path / "chat_template.jinja").write_text("its own")
    assert read_model(tmp_path).tokenizer.chat_template == "its own"


def test_it_gets_the_drafter_of_an_export_and_exports_merged(drafter_run, tmp_path):
    random_lora(tmp_path, export(drafter_run, tmp_path / "base"), 64)
    tuned, merged = read_model(tmp_path), read_model(export(tmp_path, tmp_path / "merged"))
    assert merged.drafter.config == read_model(drafter_run).drafter.config
    ours, theirs, base = (m.backbone["layer_1"]["output"] for m in (tuned, merged, tuned.base))
    assert np.array_equal(ours, theirs) and not np.array_equal(ours, base)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["qwen3_5", "qwen3_next", "lfm2", "granitemoehybrid_dense", "gpt_oss", "gemma4"]
)
def test_it_merges_into_recurrent_mixers_and_fused_projections(name, tmp_path):
    torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
    torch.manual_seed(0)
    is_multimodal = name in ("qwen3_5", "gemma4")
    auto = getattr(
        transformers, f"AutoModelFor{'ImageTextToText' if is_multimodal else 'CausalLM'}"
    )
    base = auto.from_pretrained(f"families/{name}", dtype=torch.float32)
    targets = [
        key
        for key, module in base.named_modules()
        if type(module) is torch.nn.Linear
        and not re.search("vis|expert|lm_head|mamba.out_proj", key)
    ]
    tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets))
    for key, weight in tuned.named_parameters():
        if "lora_B" in key:
            weight.data.normal_(0, 0.2)
    tuned.save_pretrained(tmp_path)
    prompt = RECORDED["prompt"]
    expected = tuned.eval()(torch.tensor(prompt[None]).long()).logits[0].detach().numpy()
    merged, plain = (
        causal_logits(tidar_jax.load(source, dtype="float32").params, prompt)
        for source in (tmp_path, f"families/{name}")
    )
    np.testing.assert_allclose(merged, expected, atol=1e-4)
    assert np.abs(plain - expected).max() > 0.1


@pytest.mark.slow
def test_on_smollm2_it_gives_the_tokens_of_peft_and_drafts(smollm2, tmp_path):
    torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    tuned = peft.get_peft_model(
        base, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    )
    for name, weight in tuned.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.03)
    tuned.save_pretrained(tmp_path)
    model = tidar_jax.load(tmp_path, dtype="float32")
    chat = [{"role": "user", "content": "Write a Python function that reverses a string."}]
    ids = torch.tensor([model.tokenizer.encode(model.tokenizer.render_chat(chat))])
    theirs = (
        tuned.eval().generate(ids, max_new_tokens=64, do_sample=False)[0, ids.shape[1] :].tolist()
    )
    [fast] = tidar_jax.decode(model, [chat], max_new_tokens=64, layout="linear", draft_len=4)
    [plain] = tidar_jax.decode(tidar_jax.load(smollm2, dtype="float32"), [chat], max_new_tokens=64)
    assert model.can_draft and fast.token_ids == theirs != plain.token_ids
    assert len(theirs) > 1.5 * fast.steps
