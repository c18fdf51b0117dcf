import pytest

from tidar_jax.errors import UsageError
from tidar_jax.training.config.loading import dump_config, read_config
from tidar_jax.training.config.shipped import DRAFTER_STAGE
from tidar_jax.training.config.stages import JOINT_LOSS, Loss


@pytest.mark.parametrize(
    "name", ["smoke", "drafter_full", "dspark_full", "tinystories/cpu", "smollm/360m"]
)
def test_a_config_survives_being_resolved_and_saved(name, tmp_path):
    config = read_config(name)
    (tmp_path / "config.yaml").write_text(dump_config(config))
    again = read_config(tmp_path / "config.yaml")
    assert again == config and list(again.stages) == list(config.stages)


def test_a_file_overrides_its_base_and_flags_override_both(tmp_path):
    text = "base: smoke\r\n\r\nstages:\r\n  ar: {learning_rate: 3e-4, steps: 5}\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode("utf-8-sig"))
    stage = read_config(tmp_path / "mine.yaml", {"stages.ar.steps": "7"}).stages["ar"]
    assert (stage.learning_rate, stage.steps, stage.loss.ar) == (3e-4, 7, 1)


def test_yaml_is_1_2(tmp_path):
    (path := tmp_path / "a.yaml").write_text("base: smoke\nseed: 0100\nremat: yes\nwandb: '09'")
    assert read_config(path).seed == 100
    path.write_text(dump_config(config := read_config(path)))
    assert read_config(path) == config and config.remat


def test_a_stage_inherits_what_it_does_not_override():
    changes = {"stages.tidar": {"draft_len": 6, "data": {"train": ["a", "b"], "seq_len": 32}}}
    first, second = read_config("smoke", changes | {"data.max_tokens": 99}).timeline()
    assert (first.begin, first.draft_len, first.data.seq_len, len(first.data.train)) == (
        0,
        4,
        64,
        1,
    )
    assert (second.begin, second.draft_len, second.data.seq_len) == (30, 6, 32)
    assert [part.source for part in second.data.train] == ["a", "b"]
    assert second.data.max_tokens == 99


@pytest.mark.parametrize(("config", "recipe"), [("smoke", "joint"), ("drafter", "drafter")])
def test_a_stage_takes_its_recipes_loss_whole_or_not_at_all(config, recipe):
    added = {"stages.plain.steps": 1, "stages.own": {"steps": 1, "loss": {"diffusion": 2}}}
    stages = read_config(config, added).stages
    assert stages["plain"].loss == Loss(
        **{"joint": JOINT_LOSS, "drafter": DRAFTER_STAGE["loss"]}[recipe]
    )
    assert stages["own"].loss == Loss(diffusion=2)


@pytest.mark.parametrize(
    ("config", "overrides", "cause"),
    [
        ("smoke", {"model.widht": 8}, r"model.widht: unknown key \(did you mean width\?"),
        ("smoke", {"stages.ar.loss.greedey": 1}, "did you mean greedy"),
        ("smoke", {"model.learning_rate": 1}, "unknown key$"),
        ("smoke", {f"key{n}": 1 for n in range(99)}, "key9: unknown key$"),
        ("smoke", {"stages.ar.steps": "many"}, "stages.ar.steps"),
        ("smoke", {"stages.ar.warmup_steps": 31}, "warmup_steps 31"),
        ("smoke", {"stages.ar.loss": {"ar": 0, "greedy": 1}}, "collapsing"),
        ("smoke", {"optimizer": {"name": "sgd", "epsilon": 1}}, "sgd has no epsilon"),
        ("smoke", {"model.heads": 5}, "heads"),
        ("smoke", {"model.pretrained": "any"}, "cannot be set for a pretrained"),
        ("smoke", {"format_version": 2}, "format_version"),
        ("drafter", {"stages.draft.loss.ar": 1}, "frozen"),
        ("smoke", {"data.train": None}, "data.train"),
        (
            "smoke",
            {"data.train": [{"source": "a", "wieght": 2}]},
            r"train.0.wieght: unknown key \(did you mean weight\?",
        ),
        ("smoke", {"checkpoint_dir": "ftp://a"}, "gs://"),
        ("smoke", {"eval.every": 5}, "data.valid"),
        ("smoke", {"drafter.head_width": 8}, "needs drafter.head_width 0"),
        ("drafter", {"stages.draft.reveal": 0.5}, "recipe: joint"),
        ("tinystories/losses", {}, "tidar sweep"),
        ("smok", {}, "shipped ones are .*smoke"),
    ],
)
def test_mistakes_are_reported(config, overrides, cause):
    with pytest.raises(UsageError, match=cause):
        read_config(config, overrides)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("base: bad.yaml", "its own base"),
        ("a: [", "YAML"),
        ("", "keys"),
        ("base: smoke\nseed: 1\nseed: 2", 'line 3: duplicate key "seed"'),
    ],
)
def test_broken_files_are_reported(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        read_config(tmp_path / "bad.yaml")


def test_a_saved_config_is_unambiguous_in_any_version_of_yaml():
    text = dump_config(read_config("smoke", {"wandb": "no", "stages.09.steps": 1}))
    assert text.startswith("format_version: 1\n")
    assert all(line in text for line in ("wandb: 'no'\n", "  '09':\n", "epsilon: 1.0e-08\n"))
