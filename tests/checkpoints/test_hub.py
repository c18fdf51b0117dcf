"""The hub is a folder here, and answers as each test says."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from tests.support import GGUF, REFERENCES
from tidar_jax.checkpoints.huggingface import hub
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.cli.main import main
from tidar_jax.errors import UsageError
from tidar_jax.files import read_json, write_json

FILES = [
    "README.md",
    "mmproj-F16.gguf",
    "eagle3-tiny-Q8_0.gguf",
    "MTP/mtp-tiny-Q2_K.gguf",
    "tiny-BF16.gguf",
    "tiny-UD-Q4_K_M.gguf",
    "tiny.q4_k_m-00001-of-00002.gguf",
    "tiny.q4_k_m.gguf",
    "F32/tiny-F32-00002-of-00002.gguf",
    "F32/tiny-F32-00001-of-00002.gguf",
]


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The cached folder of owner/tiny, while the hub answers nothing but errors."""

    def refuse(*_, **__):
        raise OSError("404 Client Error")

    for call in ("list_repo_files", "snapshot_download", "hf_hub_download", "get_hf_file_metadata"):
        monkeypatch.setattr(huggingface_hub, call, refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path / "models--owner--tiny" / "snapshots" / "abc"


def test_a_cached_model_loads_whatever_the_hub_says_but_not_half_of_one(snapshot):
    shutil.copytree(REFERENCES / "llama", snapshot)
    assert read_model("owner/tiny").config == read_model(snapshot).config
    (snapshot / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UsageError, match=r"cannot be downloaded \(404"):
        read_model("owner/tiny")


def test_a_cached_gguf_file_does_too(snapshot):
    shutil.copytree(GGUF, snapshot)
    assert read_model("owner/tiny:q4_k_m").config.width == 256
    with pytest.raises(UsageError, match="cannot be downloaded"):
        read_model("owner/tiny:Q8_0")


def test_a_quantisation_is_found_by_its_whole_name_with_all_its_parts(snapshot, monkeypatch):
    fetched = []
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: FILES)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, f: fetched.append(f) or f)
    assert hub.download_gguf("owner/tiny", "Q4_K_M").name == "tiny.q4_k_m.gguf"
    assert hub.download_gguf("owner/tiny", "f32").name == "tiny-F32-00001-of-00002.gguf"
    assert sorted(fetched) == sorted(FILES[-3:])
    for missing in ("F16", "Q4_K", ""):
        with pytest.raises(UsageError, match="it has BF16, F32, Q4_K_M"):
            hub.download_gguf("owner/tiny", missing)


@pytest.fixture
def asked(snapshot, tmp_path, monkeypatch):
    """The calls to the hub, from a directory that has the model `mine/tiny`."""
    calls = []

    def note(*arguments, **_):
        calls.append(arguments)
        raise OSError("404 Client Error")

    for call in ("list_repo_files", "snapshot_download", "hf_hub_download", "get_hf_file_metadata"):
        monkeypatch.setattr(huggingface_hub, call, note)
    shutil.copytree(REFERENCES / "qwen2", tmp_path / "work" / "mine" / "tiny")
    monkeypatch.chdir(tmp_path / "work")
    return calls


@pytest.mark.parametrize(
    "path",
    [
        *("mine/tinny", "mine/tinny:Q4_K_M", "./other/tiny", "../tiny", "~/no-such-tiny", "tinny"),
        *("runs/drafter", "a/b/c", "other/tiny/", "other/drafter.safetensors", Path("other/tiny")),
    ],
    ids=repr,
)
def test_a_mistyped_path_is_never_looked_up_on_the_hub(path, asked):
    with pytest.raises(UsageError, match="there is no model or run at"):
        read_model(path)
    with pytest.raises(UsageError, match="there is no drafter at"):
        read_model("mine/tiny", drafter=path)
    config = Path(shutil.copytree(REFERENCES / "lora" / "dora", "lora"), "adapter_config.json")
    if isinstance(path, str):
        write_json(config, read_json(config) | {"base_model_name_or_path": path})
        with pytest.raises(UsageError, match="base_model_name_or_path: there is no model"):
            read_model("lora")
    assert not asked


def test_the_commands_name_a_mistyped_path_and_suggest_its_neighbour(asked, capsys):
    for command in ("serve --model mine/tinny --prompt a", "export mine/tinny out.gguf"):
        assert main(command.split()) == 2
        assert "at mine/tinny (did you mean tiny?)" in capsys.readouterr().err
    assert main(["export", "./other/tiny", "out.gguf"]) == 2
    assert not asked


def test_a_downloaded_model_loads_beside_a_folder_of_its_owners_name(asked, snapshot):
    Path("owner").mkdir()
    with pytest.raises(UsageError, match="first run `hf download owner/tiny`"):
        read_model("owner/tiny")
    shutil.copytree(REFERENCES / "llama", snapshot)
    assert read_model("owner/tiny").config == read_model(snapshot).config
    assert main(["export", "owner/tiny", "out"]) == 0
    assert read_model("out").config == read_model(snapshot).config
