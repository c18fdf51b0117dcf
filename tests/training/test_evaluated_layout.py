"""An evaluation's tokens per step are those of `decode`, for each kind of drafter."""

import numpy as np
import pytest

import tidar_jax
from tests.families import FOLDER
from tests.support import REFERENCES, story_prompts
from tidar_jax.cli.main import main
from tidar_jax.decoding.state import NO_TOKEN
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.planning.plans import Plans
from tidar_jax.files import read_json, write_log
from tidar_jax.training.evaluation.acceptance import Verified, acceptance_scores
from tidar_jax.training.evaluation.scoring import served_plan

NEMOTRON = REFERENCES / "nemotron"


def evaluated(source, prompts, folder, *flags):
    write_log(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    command = f"eval --model {source} --data {folder}/prompts.jsonl --json {folder}/out"
    assert main([*command.split(), "--dtype", "float32", "--max-new-tokens", "20", *flags]) == 0
    return read_json(folder / "out")


def assert_as_decoded(result, model, prompts, **options):
    replies = tidar_jax.decode(model, sorted(prompts, key=len), max_new_tokens=20, **options)
    assert result["steps_by_prompt"] == [reply.steps for reply in replies]
    tokens = sum(len(reply.token_ids) - 1 for reply in replies)
    assert result["tokens_per_step"] == pytest.approx(tokens / sum(r.steps for r in replies))


@pytest.mark.slow
def test_nemotrons_pass_of_masks_is_a_step(tmp_path):
    prompts, model = [[7, 8, 9], [3, 4, 5, 6]], tidar_jax.load(NEMOTRON, dtype="float32")
    result = evaluated(NEMOTRON, prompts, tmp_path)
    assert_as_decoded(result, model, prompts, draft_len=model.params.drafter.draft_len)
    assert result["layout"] == "linear"
    assert result["tokens_per_step"] == pytest.approx((1 + sum(result["acceptance"])) / 2)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", [None, "linear"])
def test_a_late_entry_drafter_is_a_tree_unless_a_layout_is_given(
    layout, drafter_run, drafter_model, tmp_path
):
    prompts, flags = story_prompts(drafter_model, 4), ["--layout", layout] if layout else []
    result = evaluated(drafter_run, prompts, tmp_path, *flags)
    assert_as_decoded(result, drafter_model, prompts, draft_len=8, layout=layout)
    assert result["layout"] == (layout or "tree")
    assert result["tokens_per_step"] == pytest.approx(1 + sum(result["acceptance"]))


@pytest.mark.parametrize("kind", ["joint", "dflash", "prompt lookup"])
def test_the_layout_is_the_one_that_a_request_with_no_options_gets(kind, joint_model):
    drafter = REFERENCES / "dflash" if kind == "dflash" else None
    model = joint_model if kind == "joint" else tidar_jax.load(FOLDER / "smollm3", drafter=drafter)
    served = Plans(model).policy_for(DecodeOptions()).plan
    draft_len = model.params.drafter.draft_len if model.can_draft else 4
    assert served_plan(model.params, None, None) == (draft_len, served.layout)


def test_in_a_tree_acceptance_is_by_depth_and_follows_the_accepted_branch():
    # anchor ─┬─ 5 ── 7      The first step takes the lower branch, whose drafts were looked up. The
    #         └─ 6 ── 7      second takes neither, and has no fourth draft.
    from_lookup = np.array([[0, 1, 0, 1], [0, 1, 0, 0]], bool)
    drafts = np.array([[5, 6, 7, 7], [5, 6, 7, NO_TOKEN]])
    steps = Verified(
        counts=np.array([3, 1]),
        added=np.array([[6, 7, 9, 0], [8, 7, 0, 0]]),
        drafts=drafts,
        parents=np.array([[0, 0, 1, 2]] * 2),
        from_masks=~from_lookup & (drafts != NO_TOKEN),
        from_lookup=from_lookup,
    )
    assert acceptance_scores(steps) == {
        "acceptance": [0.5, 0.5, 0, 0],
        "first_draft_acceptance": 0,
        "by_source": {
            "masks": {"drafted": [1, 1, 0, 0], "accepted": [0, 0, 0, 0]},
            "copying": {"drafted": [1, 0.5, 0, 0], "accepted": [0.5, 0.5, 0, 0]},
        },
    }
