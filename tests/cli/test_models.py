"""`tidar models` finds what we keep, and removes only what it is asked to."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import filelock
import huggingface_hub.constants
import pytest

from tests.support import REFERENCES, ROOT
from tidar_jax import buckets, files
from tidar_jax.checkpoints.drafters import drafter_file, taught
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.data import cache
from tidar_jax.data.sources import Source
from tidar_jax.disk import downloads, inventory, teaching
from tidar_jax.engine.prompt_cache.cache import PromptCacheOptions
from tidar_jax.engine.prompt_cache.folder import file_name
from tidar_jax.training.config.shipped import KIND_CONFIGS
from tidar_jax.training.teach import folder, held_out_record

STORED = ROOT / "tests/formats/278f0c2"
LLAMA = {"config.json": '{"architectures": ["LlamaForCausalLM"]}', "model.safetensors": "w" * 5000}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("TIDAR_DATA_CACHE")
    if not files.cache_folder().is_relative_to(tmp_path):
        pytest.skip("this system's folders for a user cannot be redirected")
    return tmp_path


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def download(home, name, contents):
    """Lays a repository out as the hub's library does, and returns its snapshot."""
    repository = home / "hub" / f"models--{name.replace('/', '--')}"
    snapshot = repository / "snapshots" / put(repository / "refs/main", "a" * 40).read_text()
    for entry, text in contents.items():
        blob = put(repository / "blobs" / hashlib.sha256(text.encode()).hexdigest(), text)
        (link := snapshot / entry).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot


@pytest.fixture
def taught_folder():
    (path := taught.folder_for(model := read_model(STORED / "export"))).mkdir(parents=True)
    taught.store(model, drafter_file.read(STORED / "drafter_run"))
    shutil.copytree(STORED / "drafter_run", path / folder.RUN)
    return path


def names():
    return {item.name for item in inventory.listed()}


def remove(name):
    return main(["models", "remove", str(name)])


def test_it_lists_every_kind_with_its_size_and_removes_each_alone(home, taught_folder, capsys):
    download(home, "owner/llama", LLAMA)
    download(home, "owner/bert", {"config.json": '{"layer_norm_eps": 1e-12}'})
    put(files.cache_folder() / f"xla/jit_verify-{64 * 'a'}-cache", "c" * 2000)
    cache.memoized([Source(source="builtin:stories")], "a fact", lambda: 1)
    put(buckets.working_copy("gs://bucket/model") / "config.json")
    prompts = PromptCacheOptions(prompt_cache=str(home / "prompts")).open_folder()
    prompts.write(file_name(bytes(32)), [bytes(3000)], 1)
    places = [taught_folder, prompts.path, home / "prompts", files.prepared_data_folder()]
    own = [put(place / "notes.txt") for place in [*places, files.cache_folder() / "xla/my-cache"]]

    assert main(["models"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()[1:-1]}
    drafter, run = f"drafter:{taught_folder.name}", f"teaching-run:{taught_folder.name}"
    caches = ["compilation-cache", "prepared-data", "bucket-copies:reading"]
    assert list(rows) == ["owner/llama", drafter, run, *caches, f"prompt-cache:{home}/prompts"]
    assert "5.2 kB" in rows["owner/llama"] and "2.0 kB" in rows["compilation-cache"]
    assert "for export" in rows[drafter]

    left = set(rows)
    for name in rows:
        assert remove(name) == 0 and names() == (left := left - {name})
        assert (taught_folder / drafter_file.FILE_NAME).exists() == (drafter in left)
    assert all(path.exists() for path in own)
    assert [path.name for path in (home / "hub").iterdir()] == ["models--owner--bert"]


def test_a_users_files_survive_in_a_snapshot_behind_a_link_and_by_name(home, capsys):
    snapshot = download(home, "owner/llama", LLAMA)
    converted, elsewhere = put(snapshot / "converted-F16.gguf"), put(home / "mine/config.json")
    (snapshot.parents[1] / "blobs/linked").symlink_to(elsewhere.parent)
    moved = download(home / "other disk", "owner/moved", LLAMA)
    (home / "hub/models--owner--moved").symlink_to(moved.parents[1])

    assert remove("owner/llama") == 0 and not names()
    for name in ("owner/llama", "owner/moved", "owner/llama/..", "", elsewhere.parent, converted):
        assert remove(name) == 2
    assert "is a path" in capsys.readouterr().err
    assert converted.exists() and elsewhere.exists() and (moved / "model.safetensors").exists()


def test_one_gguf_model_of_a_repository_can_go(home):
    parts = {f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf": f"part {n}" for n in (1, 2)}
    snapshot = download(home, "owner/m", parts | {"m-Q4_K_M.gguf": "a", "m-UD-Q4_K_M.gguf": "b"})
    assert names() == {"owner/m:Q8_0", "owner/m:m-Q4_K_M", "owner/m:m-UD-Q4_K_M"}
    assert remove("owner/m:q8_0") == remove("owner/m:m-Q4_K_M") == 0
    assert [blob.read_text() for blob in (snapshot.parents[1] / "blobs").iterdir()] == ["b"]
    assert remove("owner/m:Q4_K_M") == 0 and not list((home / "hub").iterdir())


def test_other_weights_outlive_the_gguf_file_beside_them(home):
    snapshot = download(home, "owner/m", {"m-Q8_0.gguf": "a", "pytorch_model.bin": "b"})
    assert names() == {"owner/m"} and remove("owner/m:Q8_0") == 0
    assert [path.read_text() for path in snapshot.iterdir()] == ["b"]


def test_a_blob_in_the_hubs_shared_store_goes_with_its_last_repository(home):
    shared_blobs = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    for name in ("owner/first", "owner/second"):
        blob = (download(home, name, LLAMA) / "model.safetensors").resolve()
        where = {"blob_path": str(blob), "xet_hash": "b" * 64, "cache_dir": home / "hub"}
        assert shared_blobs.publish_blob_to_shared_store(**where, expected_size=5000)
    [stored] = [path for path in (home / "hub/blobs").glob("*/*") if path.stat().st_size == 5000]
    assert all(item.size > 5000 for item in inventory.listed())
    assert remove("owner/first") == 0 and stored.exists()
    assert remove("owner/second") == 0 and not stored.exists()


def test_a_teaching_run_in_progress_is_respected(home, taught_folder, capsys):
    download(home, "owner/llama", LLAMA)
    before = names()
    with filelock.FileLock(taught_folder / "lesson.lock"):
        assert {remove(name) for name in before} == {2} and names() == before
    assert capsys.readouterr().err.count("running") == len(before) == 3


def test_an_interrupted_runs_drafter_outlives_the_run(taught_folder):
    (taught_folder / folder.UNDECIDED).touch()
    assert remove(f"teaching-run:{taught_folder.name}") == 0
    assert folder.drafter_in_training(taught_folder)
    assert remove(f"drafter:{taught_folder.name}") == 0 and not taught_folder.exists()


def test_it_knows_the_files_that_teaching_writes_and_every_family():
    set_aside = {taught.set_aside_path(ROOT, kind).name for kind in KIND_CONFIGS}
    assert set(teaching.DRAFTERS) >= {drafter_file.FILE_NAME, taught.START, *set_aside}
    assert set(teaching.RECORDS) == {taught.RECORD, held_out_record.FILE_NAME, folder.UNDECIDED}
    configs = [
        p for p in REFERENCES.rglob("config.json") if "model_type" in json.loads(p.read_text())
    ]
    assert len(configs) > 10 and all(map(downloads._is_part_of_a_model, configs))


def test_it_imports_no_jax(home):
    code = "import sys; from tidar_jax.cli.main import main; main(['models']); "
    code += "assert 'jax' not in sys.modules"
    environment = os.environ | {"HF_HUB_CACHE": str(home / "hub")}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
