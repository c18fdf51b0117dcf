"""A key of `config.json` that transformers computes with is implemented or refused.

Any other loads quietly.
"""

import dataclasses

import pytest

from tests.families import FOLDER, edited
from tests.support import REFERENCES
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.families import FAMILIES
from tidar_jax.checkpoints.huggingface import hf_config, hf_keys, hf_rope, hf_settings
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tidar_jax")
OF_TOOLS = {"axolotl_version": "0.9", "llamafactory": {"stage": "sft"}, "num_labels": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
SOURCES = {
    name: (FOLDER if (FOLDER / name).exists() else REFERENCES) / name
    for name, family in FAMILIES.items()
    if family.in_transformers
}


def test_keys_that_transformers_ignores_load_quietly(tmp_path):
    source = FOLDER / "smollm3"
    rope = read_json(source / "config.json")["rope_parameters"]
    rope |= {"attn_factor": 0.88, "comment": "for long texts"}
    folder = edited(source, tmp_path / "model", **OF_TOOLS, rope_parameters=rope)
    assert read_model(folder).config == read_model(source).config


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("transformers_weights", "other.safetensors"),
        ("kv_sharing_modes", ["share"]),
        ("is_encoder_decoder", True),
    ],
)
def test_keys_that_it_acts_on_and_we_do_not_are_refused(key, value, tmp_path):
    with pytest.raises(UsageError, match=f"sets {key} = "):
        read_model(edited(REFERENCES / "qwen3", tmp_path / "model", **{key: value}))


def test_a_family_that_brings_its_own_code_may_compute_with_any_key(tmp_path):
    source = REFERENCES / "nemotron"
    tuned = edited(source, tmp_path / "tuned", axolotl_version="0.9")
    assert read_model(tuned).config == read_model(source).config
    with pytest.raises(UsageError, match="sets residual_scale = 2, which the code"):
        read_model(edited(source, tmp_path / "novel", residual_scale=2))


@pytest.mark.parametrize("name", ["qwen3", "smollm3"])
def test_added_rope_scaling_never_loses_the_models_theta(name, tmp_path):
    with pytest.raises(UsageError, match="lose its rope_theta of 100"):
        read_model(edited(FOLDER / name, tmp_path / "lost", rope_scaling=YARN))
    kept = edited(FOLDER / name, tmp_path / "kept", rope_scaling=YARN | {"rope_theta": 50})
    assert read_model(kept).config.rope_theta == 50


def test_sampling_settings_in_the_config_count_if_they_have_no_file(tmp_path):
    folder = edited(REFERENCES / "qwen3", tmp_path / "model", do_sample=True, temperature=0.6)
    assert read_model(folder).sampling_defaults == {}
    (folder / "generation_config.json").unlink()
    assert read_model(folder).sampling_defaults == {"temperature": 0.6}


NOT_ARITHMETIC = {
    *("init_std", "initializer_factor"),  # for weights that a checkpoint lacks
    *("mlp_layer_types", "mtp_layer_types"),  # validated, and not used by these families
    *("decoder", "generator", "text_config", "text_encoder"),  # looked for, to find a text model
    *("vision_aspect_ratio", "vision_feature_layer", "vision_feature_select_strategy"),
    "fusion_config",  # the same arithmetic in fewer modules
    "number_of_conv_states",  # only sizes a list in its cache
    *("num_heads", "embed_dim"),  # only validated
    *("transformers_version", "tidar_format_version"),
}


class WatchedRope(dict):
    """Notes the keys that are looked up."""

    def __init__(self, values, seen):
        super().__init__(values)
        self.seen = seen

    def __getitem__(self, key):
        self.seen.add(key)
        return super().__getitem__(key)

    def get(self, key, default=None):
        self.seen.add(key)
        return super().get(key, default)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_every_key_that_transformers_declares_or_reads_is_settled(name, tmp_path, monkeypatch):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    base, config_class = transformers.PreTrainedConfig, transformers.CONFIG_MAPPING[name]
    declared = {field.name for field in dataclasses.fields(config_class)}
    keys = set(declared)
    folder, look_up = export(SOURCES[name], tmp_path), base.__getattribute__

    def watched(config, key):
        if not hasattr(config_class, key):  # else a method, or a setting of the class
            keys.add(key)
        return look_up(config, key)

    monkeypatch.setattr(base, "__getattribute__", watched)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2, do_sample=False)
    assert "transformers_weights" in keys - declared

    settled = {*hf_config.Settings.model_fields, *hf_keys.NOT_IMPLEMENTED, *hf_keys.IGNORED_KEYS}
    of_sampling = transformers.GenerationConfig().to_dict()
    left = keys - settled - FAMILIES[name].aliases.keys() - NOT_ARITHMETIC - of_sampling.keys()
    assert not {key for key in left if not key.startswith("_")}
    # A key that only some families honour is honoured by each that declares it.
    optional = {*hf_keys.OPTIONAL, "attention_bias", "mlp_bias", "layer_types"}
    optional |= hf_settings.PartSettings.model_fields.keys()
    if name == "gemma3_text":  # no published Gemma 3 sets it, and it is refused
        optional.remove("final_logit_softcapping")
    assert declared & optional <= {*FAMILIES[name].reads}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "llama3", "yarn", "longrope"])
def test_every_rope_key_that_transformers_reads_is_implemented(kind):
    transformers = pytest.importorskip("transformers")
    rope = YARN | {"rope_type": kind, "rope_theta": 100.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    config, seen = transformers.LlamaConfig(head_dim=8), set()
    config.rope_parameters = WatchedRope(rope, seen)
    transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS[kind](config)
    implemented = {*hf_rope.Parameters.model_fields, *hf_rope.READ_ELSEWHERE, "type"}
    assert "factor" in seen and seen <= implemented
