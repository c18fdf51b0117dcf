import dataclasses
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import tidar_jax
from tests.support import REFERENCES, ROOT, losses, random_params, state_rows
from tests.training.test_devices import finish, start
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.data.encoding import for_chat
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.engine.running.runner import Runner
from tidar_jax.errors import UsageError
from tidar_jax.files import read_log, write_json, write_log
from tidar_jax.model.layer import Attention, Experts, LayerSpec
from tidar_jax.training.config.loading import read_config
from tidar_jax.training.config.schema import AnswersSection, DataSection
from tidar_jax.training.distillation import states
from tidar_jax.training.distillation.generation import Example, generate_examples
from tidar_jax.training.distillation.given_examples import read_examples
from tidar_jax.training.distillation.prompts import read_prompt_file
from tidar_jax.training.recipes.drafter import state_store
from tidar_jax.training.recipes.recipe import build_module
from tidar_jax.training.train import train


@pytest.fixture(scope="module")
def stored(joint_run):
    return read_model(joint_run)


def answers_of(stored, model, *arguments):
    return generate_examples(stored, lambda: model, *arguments)


def test_the_drafter_learns_the_replies_that_the_backbone_generates(drafter_run, drafter_model):
    rows = read_log(drafter_run / "answers.jsonl")
    completions = tidar_jax.decode(
        drafter_model, [row["prompt"] for row in rows], max_new_tokens=40, draft_len=4
    )
    assert [c.token_ids for c in completions] == [row["reply"] for row in rows]
    assert sum(len(c.token_ids) - 1 for c in completions) > 2 * sum(c.steps for c in completions)


def test_generation_from_synthetic_prompts_resumes_after_a_kill(
    drafter_config, stored, joint_model, tmp_path
):
    whole = answers_of(stored, joint_model, None, drafter_config, tmp_path / "a")
    assert len({tuple(answer.tokens[: answer.prompt_len]) for answer in whole}) > 24
    lines = (tmp_path / "a").read_text().splitlines(keepends=True)
    (tmp_path / "b").write_text("".join(lines[:8]) + lines[8][:20])
    resumed = answers_of(stored, joint_model, None, drafter_config, tmp_path / "b")
    assert [a.tokens.tolist() for a in resumed] == [a.tokens.tolist() for a in whole]
    assert len(read_log(tmp_path / "b")) == 32


def test_a_share_of_the_replies_is_sampled(drafter_config, stored, joint_model, tmp_path):
    answers = drafter_config.answers.model_copy(update={"temperature": 3, "sampled_share": 0.25})
    config, prompts = drafter_config.model_copy(update={"answers": answers}), [[5, 6]] * 8
    written = answers_of(stored, joint_model, prompts, config, tmp_path / "answers")
    same = [answer.tokens.tolist() == written[0].tokens.tolist() for answer in written]
    assert same == [True, True, True, False] * 2


def test_a_drafter_keeps_its_acceptance(drafter_run, drafter_model):
    recent = [row["agreement"][0] for row in read_log(drafter_run / "metrics.jsonl")[-4:]]
    assert drafter_model.params.drafter.acceptance == pytest.approx(sum(recent) / 4, abs=0.1)


@pytest.mark.slow
def test_a_further_stage_costs_only_the_drafters_work(drafter_run, tmp_path, monkeypatch):
    run = shutil.copytree(drafter_run, tmp_path / "run")
    (run / "drafter.safetensors").unlink()
    monkeypatch.setattr(states, "states_of", None)
    monkeypatch.setattr("tidar_jax.training.distillation.generation.generate", None)
    train(read_config(run / "config.yaml"), run)
    trained = (drafter_run / "drafter.safetensors").read_bytes()
    assert (run / "drafter.safetensors").read_bytes() == trained

    more = {"stages.more": {"steps": 10, "blocks": 4, "draft_len": 3, "loss": {"greedy": 1}}}
    more |= {"eval": {"prompts": 2, "max_new_tokens": 8}}
    more["data.valid"] = read_config(run / "config.yaml").data.train[0].source
    train(read_config(run / "config.yaml", more), run)
    last = read_log(run / "metrics.jsonl")[-1]
    assert last["stage"] == "more" and last["eval_tokens_per_step"] > 1.5
    assert tidar_jax.load(run).params.drafter.draft_len == 3
    assert (run / "drafter.safetensors").read_bytes() != trained


def test_long_prompts_are_skipped_and_bad_ones_are_reported(
    drafter_config, stored, joint_model, tmp_path
):
    path = tmp_path / "prompts.jsonl"
    config = drafter_config.model_copy(update={"data": DataSection(train=str(path), seq_len=64)})
    rows = [{"prompt": "One day"}, {"prompt": "long " * 99}, {"prompt": [5, 6]}]
    path.write_text("\n".join(map(json.dumps, rows)))
    assert read_prompt_file(stored, config) == [
        joint_model.tokenizer.encode("One day"),
        [5, 6],
    ]
    path.write_text('{"prompt": "fine"}\n{"prompt": [99999]}')
    with pytest.raises(UsageError, match="line 2: token ids"):
        read_prompt_file(stored, config)


def test_empty_replies_get_a_warning(drafter_config, stored, joint_model, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(
        f"{generate_examples.__module__}.log.warning", lambda *a: said.append(a[1:3])
    )
    for replies in ([[5, 6], [5, 6]], [[0], [5, 6]]):
        rows = [
            {"index": i, "prompt": [7], "reply": r, "backbone": joint_model.fingerprint[:16]}
            for i, r in enumerate(replies)
        ]
        write_log(tmp_path / "answers.jsonl", rows)
        answers_of(stored, joint_model, [[7], [7]], drafter_config, tmp_path / "answers.jsonl")
    assert said == [(1, 2)]


def test_data_from_other_prompts_or_other_weights_is_refused(
    drafter_run, drafter_config, stored, joint_model, tmp_path
):
    answers = shutil.copy(drafter_run / "answers.jsonl", tmp_path / "answers.jsonl")
    with pytest.raises(UsageError, match="prompt 1 differs from the one in"):
        answers_of(stored, joint_model, [[7, 7]], drafter_config, answers)
    with pytest.raises(UsageError, match=r"the weights of .* changed after"):
        answers_of(read_model(REFERENCES / "qwen3"), joint_model, None, drafter_config, answers)


def test_states_that_a_release_stored_are_found():
    folder = ROOT / "tests/formats/278f0c2"
    stored, run = read_model(folder / "export"), folder / "drafter_run"
    config = read_config(run / "config.yaml")
    store = state_store(stored, build_module(config, stored.config), config, run)
    rows = read_log(run / "answers.jsonl")
    assert rows and all(store.has(Example.of(row["prompt"], row["reply"]).tokens) for row in rows)
    windowed = dataclasses.replace(stored.config, layer_specs=(LayerSpec(Attention(window=8)),))
    as_released = "None, layer_specs=(LayerSpec(window=8, rotary=True, rope=None),), family=None)"
    assert states._identity(windowed).endswith(as_released)
    mixture = dataclasses.replace(windowed, layer_specs=(LayerSpec(feed_forward=Experts(4, 2, 8)),))
    assert (
        "LayerSpec(mixer=Attention(window=None, rotary=True, rope=None), feed_forward="
        "Experts(count=4, per_token=2, width=8, normalize=True, shared_width=0))"
    ) in states._identity(mixture)


@pytest.mark.thorough
def test_states_stay_within_the_budget_and_are_reused(tmp_path, monkeypatch):
    params = random_params(Adapters(3, entry_layer=1))
    answers = [Example(np.arange(start, start + 10, dtype=np.int32), 3) for start in range(3)]
    all_kept = state_rows(params, answers, 16, tmp_path / "all", 10**6)
    one_kept = state_rows(params, answers, 16, tmp_path / "one", 3000)
    [only] = (tmp_path / "one").iterdir()
    assert only.stat().st_size <= 3000
    np.testing.assert_equal(one_kept[2], all_kept[2])
    none_kept = state_rows(params, answers, 16, tmp_path / "none", 0)
    np.testing.assert_equal(none_kept[0], all_kept[0])

    computed, states_of = [], states.states_of
    monkeypatch.setattr(
        states, "states_of", lambda m, texts: computed.append(len(texts)) or states_of(m, texts)
    )
    expected = all_kept[2]
    all_kept.store.path_of(answers[2].tokens).write_bytes(b"cut short")
    np.testing.assert_equal(state_rows(params, answers, 16, tmp_path / "all", 10**6)[2], expected)
    answers[0] = Example(answers[0].tokens[::-1].copy(), 3)
    state_rows(params, answers, 16, tmp_path / "all", 10**6)
    state_rows(params, answers, 16, tmp_path / "all", 10**6, weights="others")
    assert computed == [1, 1, 3] and len(list((tmp_path / "all").iterdir())) == 3


def test_the_states_come_from_the_pass_that_generated_the_replies(
    drafter_config, joint_run, tmp_path, monkeypatch
):
    answers = {"count": 2, "max_new_tokens": 40, "quantize": "int8"}
    config = drafter_config.model_copy(update={"answers": AnswersSection(**answers)})
    prefilled, verify = [], Runner.verify

    def counted(runner, step, drafts):
        prefilled.extend(chunk.size for chunk in step.chunks)
        return verify(runner, step, drafts)

    def stored():
        return np.hstack(
            [np.fromfile(path, jnp.bfloat16) for path in sorted(tmp_path.glob("states/*"))]
        ).astype("f4")

    monkeypatch.setattr(Runner, "verify", counted)
    train(config, tmp_path, prepare_only=True)
    rows, taken = read_log(tmp_path / "answers.jsonl"), stored()
    assert 0 < sum(prefilled) <= sum(len(row["prompt"]) for row in rows) and taken.any()

    shutil.rmtree(tmp_path / "states")
    train(config, tmp_path, prepare_only=True)
    np.testing.assert_allclose(taken, stored(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    "devices",
    [pytest.param(1, marks=pytest.mark.thorough), pytest.param(4, marks=pytest.mark.slow)],
)
def test_without_stored_states_the_losses_are_the_same(drafter_config, devices, tmp_path):
    values = drafter_config.model_dump(mode="json")
    values["answers"]["count"], values["log_every"] = 4, 1
    values["stages"]["draft"] |= {"steps": 8, "warmup_steps": 1}
    write_json(tmp_path / "config.yaml", values)
    train(read_config(tmp_path / "config.yaml"), tmp_path / "stored")
    flags = ["--config", str(tmp_path / "config.yaml"), "--run-dir", str(tmp_path / "run")]
    flags += ["--answers.store_states", "false"]
    if devices == 1:
        assert main(["train", *flags]) == 0
    else:
        [(_, log)] = finish(start(4, *flags, "--mesh.fsdp", "2", "--mesh.tensor", "2"))
        assert "The model generates the data, on XLA on 2 of cpu" in log
    assert not (tmp_path / "run" / "states").exists()
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(tmp_path / "stored"), rtol=0.01)


def test_given_examples_come_in_several_forms(drafter_config, stored, tmp_path, caplog):
    stored = dataclasses.replace(stored, tokenizer=for_chat(stored.tokenizer))
    question, encode = [{"role": "user", "content": "Hi"}], stored.tokenizer.encode
    rows = [
        {"messages": [*question, {"role": "assistant", "content": "One day"}]},
        {"Messages": question, "Response": "One day"},
        {
            "messages": [
                *question,
                {"role": "assistant", "content": [{"type": "text", "text": "One day"}]},
            ],
            "text": "the whole chat",
        },
        {"prompt": "Mina", "completion": "One day", "finish_reason": "length"},
        {"prompt": [5, 6], "token_ids": [7] * 99, "text": "its ids go first"},
        {"prompt": "long " * 99, "completion": "One day"},
        {"messages": [*question, {"role": "assistant", "content": None}]},
        {"messages": [*question, {"role": "assistant", "content": "No", "weight": 0}]},
        {"messages": [*question, {"role": "gpt", "content": "So", "function_call": {"name": "f"}}]},
    ]
    write_log(path := tmp_path / "log.jsonl", rows)
    config = drafter_config.model_copy(update={"answers": AnswersSection(given=str(path))})
    chat, reply = encode(stored.tokenizer.render_chat(question)), [*encode("One day"), 0]
    expected = [*[(chat, reply)] * 3, (encode("Mina"), reply[:-1]), ([5, 6], [7] * 78)]
    answers = read_examples(stored, config)
    assert [(a[:n].tolist(), a[n:].tolist()) for a, n in answers] == expected
    assert "Skipped 1 rows" in caplog.text and "Skipped 3 rows" in caplog.text
    write_log(path, [rows[0], {"prompt": "only"}])
    with pytest.raises(UsageError, match="line 2: each row needs"):
        read_examples(stored, config)


def test_a_drafter_of_another_shape_is_refused_as_a_start(drafter_config, drafter_run, tmp_path):
    section = drafter_config.drafter.model_copy(update={"start": str(drafter_run), "head_width": 8})
    with pytest.raises(UsageError, match="has the head_width 64, and this config gives 8"):
        train(drafter_config.model_copy(update={"drafter": section}), tmp_path)


@pytest.mark.slow
def test_a_full_depth_drafter_for_a_folder_with_no_tokenizer(tmp_path):
    overrides = {
        "model.pretrained": str(REFERENCES / "qwen3"),
        "data.seq_len": 32,
        "drafter": {"layers": None, "head_width": 0, "shortlist_size": 0, "copy_match": 0},
        "answers": {"count": 1, "max_new_tokens": 16},
        "stages.draft": {"steps": 60, "learning_rate": 2e-2, "warmup_steps": 0},
    }
    train(read_config("drafter", overrides), tmp_path)
    [answer] = read_log(tmp_path / "answers.jsonl")
    model = tidar_jax.load(REFERENCES / "qwen3", drafter=tmp_path / "drafter.safetensors")
    [completion] = tidar_jax.decode(model, [answer["prompt"]], max_new_tokens=16, draft_len=4)
    assert completion.token_ids == answer["reply"] and completion.steps <= 6
