import numpy as np
import pytest
from safetensors.numpy import load_file

import tidar_jax
from tests.support import REFERENCES, padded, story_prompts
from tidar_jax import Settings, decode, decode_tokens


@pytest.mark.filterwarnings("ignore:this model is not trained to draft")
@pytest.mark.parametrize(
    ("name", "mode"),
    [("llama", "ar"), ("llama", "tidar"), pytest.param("qwen3", "ar", marks=pytest.mark.slow)],
)
@pytest.mark.thorough
def test_guided_tokens_equal_those_of_transformers(name, mode):
    model = tidar_jax.load(REFERENCES / name, dtype="float32")
    recorded = {k: v.tolist() for k, v in load_file(REFERENCES / f"{name}.safetensors").items()}
    assert recorded["greedy"] != recorded["guided"] != recorded["guided_away"]
    for kind, negative in (("guided", None), ("guided_away", recorded["negative_prompt"])):
        options = {"guidance_scale": 2.5, "negative_prompt": negative, "max_new_tokens": 32}
        [completion] = decode(model, [recorded["prompt"]], mode=mode, **options)
        assert completion.token_ids == recorded[kind]


@pytest.mark.parametrize(
    "fixture", [pytest.param("joint_model", marks=pytest.mark.slow), "drafter_model"]
)
@pytest.mark.parametrize("temperature", [pytest.param(0, marks=pytest.mark.slow), 0.8])
@pytest.mark.thorough
def test_guided_tidar_is_exact_and_still_drafts_well(request, fixture, temperature):
    model = request.getfixturevalue(fixture)
    prompts = story_prompts(model, 16)

    def run(**options):
        options |= {"temperature": temperature, "seed": 0, "max_new_tokens": 30}
        replies = [decode(model, [prompt], **options)[0] for prompt in prompts]
        tokens = [reply.token_ids for reply in replies]
        return tokens, sum(len(reply) - 1 for reply in tokens) / sum(r.steps for r in replies)

    plain, plain_rate = run(draft_len=3)
    guided, guided_rate = run(draft_len=3, guidance_scale=1.5, negative_prompt="The")
    assert plain != guided == run(mode="ar", guidance_scale=1.5, negative_prompt="The")[0]
    assert guided_rate - 1 > 0.6 * (plain_rate - 1) > 0.2


@pytest.mark.thorough
def test_decode_tokens_takes_a_scale_and_a_negative_prompt_for_each_row(joint_model):
    prompts, negatives, scales = story_prompts(joint_model, 3), [[], [7, 8, 9], [5]], [3, 2, 1]
    decoded = decode_tokens(
        joint_model.params,
        *padded(prompts, 40),
        Settings.create(3),
        output_len=12,
        draft_len=2,
        guidance_scale=np.array(scales),
        negative_prompt=padded(negatives, 4),
    )
    for row, prompt in enumerate(prompts):
        options = {"guidance_scale": scales[row], "negative_prompt": negatives[row]}
        [alone] = decode(joint_model, [prompt], mode="ar", max_new_tokens=12, **options)
        assert decoded.token_ids[row, : decoded.lengths[row]].tolist() == alone.token_ids
