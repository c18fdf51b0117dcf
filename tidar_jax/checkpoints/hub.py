"""Downloads from Hugging Face. What is in its cache loads whatever the hub says."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import huggingface_hub as hub

from tidar_jax import files
from tidar_jax.checkpoints import huggingface
from tidar_jax.checkpoints.hf_config import read_config
from tidar_jax.errors import UsageError, first_line

log = logging.getLogger(__name__)
NOT_FOR_US = (401, 403, 404)


def download(name: str, wanted: tuple[str, ...] = huggingface.MODEL_FILES) -> Path:
    """The model's folder in the hub's cache. What we cannot run is refused before its weights."""
    with_weights = wanted == huggingface.MODEL_FILES

    def online() -> Path:
        if not hub.try_to_load_from_cache(name, "config.json"):
            # A download would retry for half a minute, and then blame the network for anything.
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"))
        if with_weights:
            read_config(Path(hub.hf_hub_download(name, "config.json")).parent)
        return Path(hub.snapshot_download(name, allow_patterns=list(wanted)))

    def cached(folder: Path) -> Path | None:
        needed = [folder / "config.json", *(huggingface.shards(folder) if with_weights else ())]
        return folder if all(path.exists() for path in needed) else None

    return _online_or_cached(name, online, cached)


def download_gguf(name: str, quantization: str) -> Path:
    """The file of `owner/repo:Q4_K_M` or, if it is split, the first of its parts."""

    def online() -> Path:
        parts = _gguf_parts(name, hub.list_repo_files(name), quantization)
        log.info("Loading %s of %s", parts[0], name)
        return next(iter([Path(hub.hf_hub_download(name, part)) for part in parts]))

    def cached(folder: Path) -> Path:
        paths = [str(path.relative_to(folder)) for path in folder.rglob("*")]
        return folder / _gguf_parts(name, paths, quantization)[0]

    return _online_or_cached(name, online, cached)


def _gguf_parts(name: str, paths: Iterable[str], quantization: str) -> list[str]:
    """Of several files that end in this name, such as Q4_K_M and UD-Q4_K_M, the plainest. A whole
    file goes before a split one."""
    models: dict[str, list[str]] = {}
    for path in sorted(paths, key=lambda path: (len(path), path)):
        named = re.fullmatch(r"(.*?)(-\d{5}-of-\d{5})?\.gguf", path, re.IGNORECASE)
        if named and "mmproj" not in path.lower():  # that is a vision model's projector
            parts = models.setdefault(named[1], [])
            if not parts or len(parts[0]) == len(path):
                parts.append(path)
    ending = re.compile(rf"(^|[-._/]){re.escape(quantization)}$", re.IGNORECASE)
    if matching := list(filter(ending.search, models)):
        return models[min(matching, key=len)]
    has = ", ".join(sorted({re.split("[-./]", stem)[-1].upper() for stem in models})) or "none"
    raise UsageError(f"{name} has no GGUF file for {quantization!r}; it has {has}")


def _online_or_cached(
    name: str, online: Callable[[], Path], cached: Callable[[Path], Path | None]
) -> Path:
    try:
        return online()
    except UsageError:
        raise
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        for folder in _snapshots(name):
            with contextlib.suppress(UsageError):
                if found := cached(folder):
                    return found
        if cause := files.want_of_room(error):
            raise UsageError(f"cannot write {name} to Hugging Face's cache: {cause}") from None
        raise UsageError(f"{name!r} is not a folder, and {_why_not(error)}") from None


def _snapshots(name: str) -> Iterator[Path]:
    """The newest first."""
    folder = Path(hub.constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
    yield from sorted(folder.glob("*"), key=lambda path: -path.stat().st_mtime)


def _why_not(error: Exception) -> str:
    if isinstance(error, hub.errors.HFValidationError):
        return "not a Hugging Face name"
    if isinstance(error, hub.errors.HfHubHTTPError) and error.response.status_code in NOT_FOR_US:
        return (
            f"Hugging Face has no such model for us (HTTP {error.response.status_code}); "
            "check the name, end that of a GGUF repository as in :Q4_K_M or, for a private or "
            "gated model, run `hf auth login`"
        )
    return f"cannot be downloaded ({first_line(error)}); check the network"
