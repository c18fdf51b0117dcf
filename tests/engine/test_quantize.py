"""A quantised model is another model, and drafting is exact for that model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import tidar_jax
from tests.support import (
    GGUF,
    REFERENCES,
    TINY,
    causal_logits,
    downloaded,
    random_params,
    story_prompts,
)
from tidar_jax import decode
from tidar_jax.checkpoints.export import export
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredModel
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.loading.model import place
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.host_weights import Deferred
from tidar_jax.model.quantization import quantized


@pytest.mark.thorough
def test_drafting_gives_exactly_the_log_probabilities_of_ar(drafter_run):
    model = tidar_jax.load(drafter_run, dtype="float32", quantize="int4")
    options = {"max_new_tokens": 20, "temperature": 0.8, "seed": 0, "logprobs": 0}
    prompts = story_prompts(model, 4)
    fast = [decode(model, [p], draft_len=3, layout="tree", **options)[0] for p in prompts]
    slow = decode(model, prompts, mode="ar", **options | {"seed": [0] * 4, "reuse_cache": False})
    assert [c.token_ids for c in fast] == [c.token_ids for c in slow]
    assert 1.5 * sum(c.steps for c in fast) < sum(c.steps for c in slow)
    for ours, theirs in zip(fast, slow, strict=True):  # one flipped rounding would show as 1e-3
        np.testing.assert_allclose(
            *([t.logprob for t in c.logprobs] for c in (ours, theirs)), atol=1e-5
        )


def test_more_bits_stay_closer_to_the_original(joint_run, joint_model):
    text = np.resize(story_prompts(joint_model, 2)[1], 128)
    models = [tidar_jax.load(joint_run, dtype="float32", quantize=to) for to in ("int8", "int4")]
    exact, *after_quantizing = (
        causal_logits(model.params, text) for model in (joint_model, *models)
    )
    eight, four = (np.abs(logits - exact).mean() / exact.std() for logits in after_quantizing)
    assert 0 < eight < 0.02 and eight < four < 0.08
    sizes = [model.params.backbone_bytes / joint_model.params.backbone_bytes for model in models]
    assert sizes[1] < sizes[0] < 0.28
    assert len({model.fingerprint for model in (joint_model, *models)}) == 3


def test_int4_has_the_formats_that_llama_cpp_chose_for_smollm2():
    def formats(width):
        matrix = Deferred((width, width), "bfloat16", pytest.fail)
        layer = dict.fromkeys(("query", "value", "down"), matrix)
        backbone = {"embedding": matrix} | {f"layer_{index}": layer for index in range(24)}
        config = BackboneConfig(9, width, 24, 1, 1, 64, width, 9)
        return {
            "/".join(k): w.format
            for k, w in flatten_dict(quantized(backbone, config, "int4")).items()
        }

    six_bits = [0, 1, 2, 5, 8, 11, 14, 17, 20, 21, 22, 23]
    expected = {"embedding"} | {f"layer_{i}/{name}" for i in six_bits for name in ("value", "down")}
    for width, usual, better in ((2048, "Q4_K", "Q6_K"), (576, "Q5_0", "Q8_0")):
        assert formats(width) == {n: better if n in expected else usual for n in formats(width)}


def test_what_has_few_bits_already_is_not_quantised_again():
    path = GGUF / "llama-Q4_K_M.gguf"
    with pytest.warns(UserWarning, match="changes nothing"):
        plain, asked = (tidar_jax.load(path, quantize=to).params for to in (None, "int4"))
    jax.tree.map(np.testing.assert_array_equal, plain, asked)


def test_heads_that_the_layer_kernel_cannot_take_keep_a_quantised_model_off_the_kernels():
    params = random_params(
        PROMPT_LOOKUP_ONLY, dataclasses.replace(TINY, heads=8, head_dim=12, mlp_width=64)
    )
    stored = StoredModel(params.config, jax.device_get(params.weights["backbone"]), None)
    assert place(stored, jnp.float32, None, "int8").compute_path.startswith("XLA")


def test_a_width_that_no_block_fits_gets_a_notice_and_a_bad_name_an_error():
    with pytest.warns(UserWarning, match="40 inputs stay in full precision"):
        tidar_jax.load(REFERENCES / "qwen2", quantize="int8")
    with pytest.raises(ValueError, match="quantize must be 'int8' or 'int4', not 'q4'"):
        tidar_jax.load("no/such-model", quantize="q4")


@pytest.mark.slow
def test_smollm2_1_7b_drafts_exactly_from_a_gguf_file(tmp_path):
    folder = downloaded("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    path = export(folder, tmp_path / "model.gguf", "int4")
    model = tidar_jax.load(path)
    assert (
        model.params.backbone_bytes < 1.06e9
        and model.params.config.width == read_model(folder).config.width
    )
    chat = [[{"role": "user", "content": "Write a Python function that reverses a string."}]]
    [fast], [slow] = (decode(model, chat, max_new_tokens=64, mode=mode) for mode in ("tidar", "ar"))
    assert "def " in fast.text and fast.token_ids == slow.token_ids
    assert model.can_draft and slow.steps > 1.7 * fast.steps
