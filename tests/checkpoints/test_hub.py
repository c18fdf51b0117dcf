"""The hub is a folder here, and answers as each test says."""

import shutil

import huggingface_hub
import pytest

from tests.support import GGUF, REFERENCES
from tidar_jax.checkpoints import hub
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.errors import UsageError

FILES = [
    "README.md",
    "mmproj-F16.gguf",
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
    assert sorted(fetched) == sorted(FILES[5:])
    for missing in ("F16", "Q4_K", ""):
        with pytest.raises(UsageError, match="it has BF16, F32, Q4_K_M"):
            hub.download_gguf("owner/tiny", missing)
