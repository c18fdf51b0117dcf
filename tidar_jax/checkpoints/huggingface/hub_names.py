"""Tells a name on the Hugging Face hub from a mistyped local path.

A path must never be looked up there: that would show it to the hub, and could load a stranger's
repository of the same name.
"""

import re
from pathlib import Path

import huggingface_hub.constants

from tidar_jax.errors import UsageError, suggestion

NAME = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?P<quantization>:[\w.-]*)?", re.ASCII)
FILE_SUFFIXES = (".gguf", ".safetensors", ".json", ".yaml")
COMMON_LOCAL_FOLDERS = ("runs", "models", "checkpoints")
"""A name that begins with one of these is a path, even in a directory without that folder."""


def cache_folder(repository: str, repo_type: str = "model") -> Path:
    name = "--".join([f"{repo_type}s", *repository.split("/")])
    return Path(huggingface_hub.constants.HF_HUB_CACHE, name)


def require_hub_name(source: str | Path, what: str = "model", repo_type: str = "model") -> None:
    """For a `source` that is not on disk: raises if it was meant as a path.

    A hub name is a string of the form `owner/repo`. If `owner` is a local folder, it is a name
    only once that repository has been downloaded.
    """
    path, name = Path(source).expanduser(), NAME.fullmatch(str(source))
    missing = f"there is no {what} at {source}{_similar_path(path)}"
    if not name or isinstance(source, Path) or path.suffix.lower() in FILE_SUFFIXES:
        raise UsageError(f"{missing}; a Hugging Face name has the form owner/repo")
    repository, owner = name["repository"], path.parts[0]
    is_folder = owner in COMMON_LOCAL_FOLDERS or Path(owner).is_dir()
    if is_folder and not any(cache_folder(repository, repo_type).glob("snapshots/*")):
        option = "" if repo_type == "model" else f" --repo-type {repo_type}"
        raise UsageError(
            f"{missing}; if you mean the Hugging Face repository, first run "
            f"`hf download {repository}{option}`"
        )


def _similar_path(path: Path) -> str:
    neighbours = [entry.name for entry in path.parent.glob("*")]
    return suggestion(path.name, neighbours)
