import dataclasses
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.support import REFERENCES, random_params, state_rows
from tidar_jax.engine.runner import Runner
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log, write_log
from tidar_jax.model.config import DrafterConfig
from tidar_jax.training import states
from tidar_jax.training.answers import Answer, read_prompt_file, write_answers
from tidar_jax.training.config import AnswersSection, DataSection
from tidar_jax.training.config_file import read_config
from tidar_jax.training.train import train


def test_the_answers_are_the_backbones_own_and_the_drafter_learns_them(drafter_run, drafter_model):
    rows = read_log(drafter_run / "answers.jsonl")
    completions = tidar_jax.decode(
        drafter_model, [row["prompt"] for row in rows], max_new_tokens=40, draft_len=4
    )
    assert [c.token_ids for c in completions] == [row["reply"] for row in rows]
    assert sum(len(c.token_ids) - 1 for c in completions) > 2 * sum(c.steps for c in completions)


def test_answering_its_own_prompts_goes_on_after_a_kill(drafter_config, joint_model, tmp_path):
    whole = write_answers(joint_model, None, drafter_config, tmp_path / "a")
    assert len({tuple(answer.tokens[: answer.prompt_len]) for answer in whole}) > 24
    lines = (tmp_path / "a").read_text().splitlines(keepends=True)
    (tmp_path / "b").write_text("".join(lines[:8]) + lines[8][:20])
    resumed = write_answers(joint_model, None, drafter_config, tmp_path / "b")
    assert [a.tokens.tolist() for a in resumed] == [a.tokens.tolist() for a in whole]
    assert len(read_log(tmp_path / "b")) == 32


def test_a_share_of_the_answers_is_sampled(drafter_config, joint_model, tmp_path):
    answers = drafter_config.answers.model_copy(update={"temperature": 3, "sampled_share": 0.25})
    config, prompts = drafter_config.model_copy(update={"answers": answers}), [[5, 6]] * 8
    written = write_answers(joint_model, prompts, config, tmp_path / "answers")
    same = [answer.tokens.tolist() == written[0].tokens.tolist() for answer in written]
    assert same == [True, True, True, False] * 2


def test_a_drafter_keeps_its_acceptance(drafter_run, drafter_model):
    recent = [row["agreement"][0] for row in read_log(drafter_run / "metrics.jsonl")[-4:]]
    assert drafter_model.params.drafting.acceptance == pytest.approx(sum(recent) / 4, abs=0.1)


@pytest.mark.thorough
def test_a_further_stage_costs_only_the_drafters_work(drafter_run, tmp_path, monkeypatch):
    run = shutil.copytree(drafter_run, tmp_path / "run")
    (run / "drafter.safetensors").unlink()
    monkeypatch.setattr(states, "states_of", None)
    monkeypatch.setattr("tidar_jax.training.answers.as_finished", None)
    train(read_config(run / "config.yaml"), run)
    trained = (drafter_run / "drafter.safetensors").read_bytes()
    assert (run / "drafter.safetensors").read_bytes() == trained

    more = {"stages.more": {"steps": 10, "blocks": 4, "draft_len": 3, "loss": {"greedy": 1}}}
    more |= {"eval": {"prompts": 2, "max_new_tokens": 8}}
    more["data.valid"] = read_config(run / "config.yaml").data.train[0].source
    train(read_config(run / "config.yaml", more), run)
    last = read_log(run / "metrics.jsonl")[-1]
    assert last["stage"] == "more" and last["eval_tokens_per_step"] > 1.5
    assert tidar_jax.load(run).params.drafting.draft_len == 3
    assert (run / "drafter.safetensors").read_bytes() != trained


def test_prompts_from_a_file_skip_the_long_and_name_the_bad(drafter_config, joint_model, tmp_path):
    path = tmp_path / "prompts.jsonl"
    config = drafter_config.model_copy(update={"data": DataSection(train=str(path), seq_len=64)})
    rows = [{"prompt": "One day"}, {"prompt": "long " * 99}, {"prompt": [5, 6]}]
    path.write_text("\n".join(map(json.dumps, rows)))
    assert read_prompt_file(joint_model, config) == [
        joint_model.tokenizer.encode("One day"),
        [5, 6],
    ]
    path.write_text('{"prompt": "fine"}\n{"prompt": [99999]}')
    with pytest.raises(UsageError, match="line 2: token ids"):
        read_prompt_file(joint_model, config)


def test_answers_that_end_at_once_get_a_warning(drafter_config, joint_model, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(f"{write_answers.__module__}.log.warning", lambda *a: said.append(a[1:3]))
    for replies in ([[5, 6], [5, 6]], [[0], [5, 6]]):
        rows = [
            {"index": i, "prompt": [7], "reply": r, "backbone": joint_model.fingerprint[:16]}
            for i, r in enumerate(replies)
        ]
        write_log(tmp_path / "answers.jsonl", rows)
        write_answers(joint_model, [[7], [7]], drafter_config, tmp_path / "answers.jsonl")
    assert said == [(1, 2)]


def test_answers_to_other_prompts_or_by_other_weights_are_refused(
    drafter_run, drafter_config, joint_model, tmp_path
):
    answers = shutil.copy(drafter_run / "answers.jsonl", tmp_path / "answers.jsonl")
    with pytest.raises(UsageError, match="prompt 1 is not the one answered"):
        write_answers(joint_model, [[7, 7]], drafter_config, answers)
    with pytest.raises(UsageError, match=r"the weights of .* have changed"):
        write_answers(
            dataclasses.replace(joint_model, fingerprint="other"), None, drafter_config, answers
        )


def test_states_stay_within_the_budget_and_are_reused(tmp_path, monkeypatch):
    params = random_params(DrafterConfig(3, 1, entry_layer=1))
    answers = [Answer(np.arange(start, start + 10, dtype=np.int32), 3) for start in range(3)]
    all_kept = state_rows(params, answers, 16, tmp_path / "all.npy", 10**6)
    one_kept = state_rows(params, answers, 16, tmp_path / "one.npy", 3000)
    assert one_kept.kept == 1 and (tmp_path / "one.npy").stat().st_size <= 3000
    np.testing.assert_equal(one_kept[2], all_kept[2])
    none_kept = state_rows(params, answers, 16, tmp_path / "none.npy", 0)
    np.testing.assert_equal(none_kept[0], all_kept[0])

    monkeypatch.setattr(states, "states_of", None)
    reopened = state_rows(params, answers, 16, tmp_path / "all.npy", 10**6)
    np.testing.assert_equal(reopened[2], all_kept[2])


def test_the_states_come_from_the_pass_that_wrote_the_answers(
    drafter_config, joint_run, tmp_path, monkeypatch
):
    answers = {"count": 2, "max_new_tokens": 40, "quantize": "int8"}
    config = drafter_config.model_copy(update={"answers": AnswersSection(**answers)})
    prefilled, verify = [], Runner.verify

    def counted(runner, step, drafts):
        prefilled.extend(chunk.size for chunk in step.chunks)
        return verify(runner, step, drafts)

    monkeypatch.setattr(Runner, "verify", counted)
    train(config, tmp_path, prepare_only=True)
    rows = read_log(tmp_path / "answers.jsonl")
    assert 0 < sum(prefilled) <= sum(len(row["prompt"]) for row in rows)
    taken = np.load(tmp_path / "states.npy")
    assert taken.any() and not (tmp_path / "states.waiting").exists()

    (tmp_path / "states.npy").unlink()
    train(config, tmp_path, prepare_only=True)
    again = np.load(tmp_path / "states.npy")
    np.testing.assert_allclose(
        *(x.view(jnp.bfloat16).astype("f4") for x in (taken, again)), atol=0.02, rtol=0.02
    )


@pytest.mark.thorough
def test_a_full_depth_drafter_for_a_folder_with_no_tokenizer(tmp_path):
    overrides = {
        "model.pretrained": str(REFERENCES / "qwen3"),
        "data.seq_len": 32,
        "drafter": {"head_width": 0, "shortlist_size": 0, "copy_match": 0},
        "answers": {"count": 1, "max_new_tokens": 16},
        "stages.draft": {"steps": 60, "learning_rate": 2e-2, "warmup_steps": 0},
    }
    train(read_config("drafter", overrides), tmp_path)
    [answer] = read_log(tmp_path / "answers.jsonl")
    model = tidar_jax.load(REFERENCES / "qwen3", drafter=tmp_path / "drafter.safetensors")
    [completion] = tidar_jax.decode(model, [answer["prompt"]], max_new_tokens=16, draft_len=4)
    assert completion.token_ids == answer["reply"] and completion.steps <= 6
