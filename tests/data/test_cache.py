"""Prepared data is rebuilt when its source changes on the hub, or when a file is damaged."""

import datetime
import os
import shutil
import time
from types import SimpleNamespace

import datasets
import huggingface_hub
import numpy as np
import pytest
import tensorflow_datasets as tfds

from tidar_jax import files
from tidar_jax.cli.main import main
from tidar_jax.data import cache
from tidar_jax.data.prepared import RowLimits, prepare
from tidar_jax.data.sources import Source, read_documents
from tidar_jax.errors import UsageError
from tidar_jax.text.tokenizer import train_tokenizer
from tidar_jax.training import loop

BYTES, TALES = train_tokenizer([], 257), Source(source="hf:someone/tales")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDAR_DATA_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Hub:
    """Stands in for the calls that reach the hub. It has one data set, newest commit first."""

    def __init__(self):
        self.commits, self.is_down, self.downloads = [], False, 0

    def commit(self, text):
        made = datetime.datetime.fromtimestamp(time.time(), datetime.UTC)
        sha = f"{len(self.commits):040x}"
        self.commits.insert(0, SimpleNamespace(sha=sha, commit_id=sha, created_at=made, text=text))

    def list_repo_commits(self, name, repo_type="dataset"):
        assert (name, repo_type) == ("someone/tales", "dataset")
        if self.is_down:
            raise ConnectionError("no route")
        return self.commits

    def dataset_info(self, name, timeout):
        return self.list_repo_commits(name)[0]

    def load_dataset(self, name, subset, *, split, streaming, revision=None):
        commit = next(c for c in self.list_repo_commits(name) if revision in (None, c.sha))
        self.downloads += 1
        return [{"text": commit.text}] * 4


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets, "load_dataset", hub.load_dataset)
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda *_: hub)
    return hub


def prepared_text(source):
    rows = prepare(source, BYTES, [0], RowLimits(8)).rows
    return BYTES.decode(np.concatenate([row["tokens"] for row in rows]).tolist())


def remembered_text(source):
    return cache.memoized(
        [source], "all", lambda: "".join(d.content for d in read_documents(source))
    )


@pytest.mark.parametrize("text_of", [prepared_text, remembered_text])
def test_a_changed_hub_data_set_is_read_again_and_its_cached_copy_is_used_offline(
    hub, text_of, monkeypatch, caplog
):
    hub.commit("a cat")
    assert text_of(TALES) == text_of(TALES) == "a cat" * 4 and hub.downloads == 1
    hub.commit("a dog")
    assert text_of(TALES) == "a dog" * 4 and not caplog.text

    hub.commit("an owl")
    hub.is_down = True
    assert text_of(TALES) == "a dog" * 4 and "Using the cached copy" in caplog.text
    with pytest.raises(UsageError, match="cannot read hf:someone/tales: no route"):
        text_of(Source(source=TALES.source, split="test"))
    hub.is_down = False
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert text_of(TALES) == "a dog" * 4 and hub.downloads == 2


def test_a_mistyped_folder_is_not_looked_up_on_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data" / "stories").mkdir(parents=True)
    monkeypatch.setattr(hub, "list_repo_commits", pytest.fail)
    with pytest.raises(UsageError, match=r"no data set at data/stroies.*stories"):
        prepared_text(Source(source="hf:data/stroies"))


@pytest.mark.thorough
def test_a_run_and_a_sweep_keep_the_revision_that_they_began_on(
    hub, tmp_path, folder, monkeypatch, capsys
):
    def one_step(trainer, phase):
        trainer.progress.step = phase.end
        trainer.progress.data |= {p.name: p.digest for p in trainer.recipe.data[phase.name]}
        trainer._save(trainer.recipe.module)

    def data_of(run):
        return files.read_json(tmp_path / run / "origin.json")["data"]

    monkeypatch.setattr(loop.Trainer, "run_stage", one_step)
    config, flags = (
        tmp_path / "sweep.yaml",
        ["--data.train", TALES.source, "--stages.ar.steps", "0"],
    )
    config.write_text("base: smoke\nsweep: {grid: {seed: [0, 1]}}")
    sweep = ["sweep", "--config", str(config), "--run-dir", str(tmp_path / "sweep"), *flags]
    train = ["train", "--config", "smoke", *flags, "--run-dir"]
    hub.commit("a cat")
    assert main([*sweep, "--only", "seed=0"]) == 0
    cats, run = data_of("sweep/seed=0"), tmp_path / "sweep/seed=0"

    hub.commit("a cat and a dog")
    shutil.rmtree(folder)
    assert main([*sweep, "--only", "seed=1"]) == 0 and data_of("sweep/seed=1") == cats
    assert main([*train, str(tmp_path / "new"), "--prepare-only"]) == 0 and data_of("new") != cats
    hub.is_down = True
    assert main([*train, str(run)]) == 0 and data_of(run) == cats

    # An earlier release recorded no revision, so its run finds the commit by its time.
    (run / "origin.json").unlink()
    description = files.read_json(path := run / "checkpoints/30/description/metadata")
    description["training"]["progress"] |= {"reading": 3, "revisions": {}}
    written = path.stat().st_mtime
    files.write_json(path, description)
    os.utime(path, (written, written))
    shutil.rmtree(folder)
    hub.is_down = False
    assert main([*train, str(run)]) == 0 and data_of(run) == cats
    assert "differently" not in capsys.readouterr().err


def test_a_new_version_of_a_tfds_data_set_is_read(tmp_path, monkeypatch):
    class TidarVersions(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": np.str_})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"text": f"version {self.version}"}

    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    source = Source(source="tfds:tidar_versions")
    assert prepared_text(source) == "version 1.0.0"
    TidarVersions.VERSION = tfds.core.Version("2.0.0")
    assert prepared_text(source) == "version 2.0.0"


@pytest.fixture
def story(tmp_path):
    (tmp_path / "story.txt").write_text("Once upon a time there was a cat.")
    return Source(source=str(tmp_path / "story.txt"))


@pytest.mark.parametrize("share_left", [0, 0.5, None], ids=["empty", "half", "missing"])
def test_any_truncated_file_is_rebuilt(story, folder, share_left):
    text = prepared_text(story)
    assert remembered_text(story) == text
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert len(paths) == 5
    for path in paths:
        size = path.stat().st_size
        path.unlink() if share_left is None else os.truncate(path, int(size * share_left))
        assert prepared_text(story) == remembered_text(story) == text
        assert path.stat().st_size == size


def test_a_record_that_fails_its_checksum_is_reported_and_then_rebuilt(story, folder, monkeypatch):
    monkeypatch.setattr("tidar_jax.data.prepared.TOKENS_PER_SHARD", 16)
    text = prepared_text(story)
    last = max(folder.glob("*/*.array_record-*"))
    last.write_bytes(bytes(last.stat().st_size))
    with pytest.raises(UsageError, match="the same command prepares it again"):
        prepared_text(story)
    assert prepared_text(story) == text


def test_rows_from_an_earlier_reader_version_are_not_reused(story, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "READING", 3)
        prepared_text(story)
    prepared_text(story)
    assert len(list(folder.glob("*/tidar.json"))) == 2
