"""Downloads from Hugging Face, and falls back to the local cache if the hub request fails."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub

from tidar_jax import files
from tidar_jax.checkpoints.drafters import dflash, drafter_file
from tidar_jax.checkpoints.huggingface import hf_config, hf_model, lora
from tidar_jax.checkpoints.huggingface.hub_names import cache_folder, require_hub_name
from tidar_jax.errors import UsageError, first_line

log = logging.getLogger(__name__)
NO_ACCESS_STATUSES = (401, 403, 404)


class DownloadSpec(NamedTuple):
    """The files to download from one kind of repository."""

    patterns: tuple[str, ...]
    settings: str | None = None
    check: Callable[[Path], Any] = bool
    """Reads the `settings` file, to refuse what we cannot run before its weights are downloaded."""
    weights: Callable[[Path], list[Path]] = lambda folder: []


CONFIG = "config.json"
LORA_DOWNLOAD = DownloadSpec(
    (*hf_model.TOKENIZER_FILES, *lora.FILES),
    lora.CONFIG,
    lora.read_config,
    lambda folder: [folder / lora.WEIGHTS],
)
DRAFTER_DOWNLOAD = DownloadSpec((drafter_file.FILE_NAME,))
MODEL_DOWNLOAD = DownloadSpec(hf_model.MODEL_FILES, CONFIG, hf_config.read_config, hf_model.shards)
MODEL = {
    "model.safetensors": MODEL_DOWNLOAD,
    "model.safetensors.index.json": MODEL_DOWNLOAD,
    lora.CONFIG: LORA_DOWNLOAD,  # some trainers put the base's config beside it
    CONFIG: MODEL_DOWNLOAD,
    drafter_file.FILE_NAME: DRAFTER_DOWNLOAD,
}
"""The kinds of repository that hold a model, keyed by the file that identifies each."""
DRAFTER = {
    drafter_file.FILE_NAME: DRAFTER_DOWNLOAD,
    drafter_file.IN_EXPORT: DownloadSpec((drafter_file.IN_EXPORT,)),
    CONFIG: DownloadSpec(
        (CONFIG, *hf_model.WEIGHT_FILES), CONFIG, dflash.read_config, hf_model.shards
    ),
}
ARCHITECTURE = {
    marker: DownloadSpec(hf_model.CONFIG_FILES) if spec is MODEL_DOWNLOAD else spec
    for marker, spec in MODEL.items()
}
TOKENIZER = {CONFIG: DownloadSpec(hf_model.TOKENIZER_FILES)}


def download(
    name: str, kinds: Mapping[str, DownloadSpec] = MODEL, revision: str | None = None
) -> Path:
    """Downloads a repository, and returns its folder in the hub's cache."""
    require_hub_name(name)

    def online() -> Path:
        patterns, settings, check, _ = kinds[_first_present(name, list(kinds), revision)]
        if settings:
            check(Path(hub.hf_hub_download(name, settings, revision=revision)).parent)
        return Path(hub.snapshot_download(name, allow_patterns=list(patterns), revision=revision))

    return _online_or_cached(name, online, functools.partial(_folder_if_complete, kinds), revision)


def cached_model(name: str, revision: str | None) -> Path | None:
    """Returns the model's folder if it is fully cached. It makes no network request."""
    return _cached(name, functools.partial(_folder_if_complete, {CONFIG: MODEL_DOWNLOAD}), revision)


def _folder_if_complete(kinds: Mapping[str, DownloadSpec], folder: Path) -> Path | None:
    for marker in (marker for marker in kinds if (folder / marker).exists()):
        return folder if all(path.exists() for path in kinds[marker].weights(folder)) else None
    return None


def _first_present(name: str, markers: list[str], revision: str | None) -> str:
    """Returns the first of `markers` that the repository has. It requests only metadata, since a
    download would retry for half a minute and then report any failure as a network error."""
    for marker in markers:
        if isinstance(hub.try_to_load_from_cache(name, marker, revision=revision), str):
            return marker
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, marker, revision=revision))
            return marker
        except hub.errors.HfHubHTTPError as error:
            if error.response.status_code not in NO_ACCESS_STATUSES or marker == markers[-1]:
                raise
    raise ValueError("no kind of repository is wanted")


def download_gguf(name: str, quantization: str) -> Path:
    """Downloads `owner/repo:Q4_K_M`. Returns the file or, if it is split, its first part."""

    def online() -> Path:
        parts = _gguf_parts(name, hub.list_repo_files(name), quantization)
        log.info("Loading %s of %s", parts[0], name)
        return next(iter([Path(hub.hf_hub_download(name, part)) for part in parts]))

    def cached(folder: Path) -> Path:
        paths = [str(path.relative_to(folder)) for path in folder.rglob("*")]
        return folder / _gguf_parts(name, paths, quantization)[0]

    return _online_or_cached(name, online, cached)


NOT_A_MODEL = re.compile(r"(?i:mmproj)|(^|/)(mtp|dflash|dspark|eagle3)-[^/]*$")
"""The GGUF files that lie beside a model's: a vision projector, and drafters for llama.cpp."""


def _gguf_parts(name: str, paths: Iterable[str], quantization: str) -> list[str]:
    """Returns the parts of the file for this quantisation. If several names match, such as Q4_K_M
    and UD-Q4_K_M, the shortest wins. A single file is preferred to a split one."""
    models: dict[str, list[str]] = {}
    for path in sorted(paths, key=lambda path: (len(path), path)):
        named = re.fullmatch(r"(.*?)(-\d{5}-of-\d{5})?\.gguf", path, re.IGNORECASE)
        if named and not NOT_A_MODEL.search(path):
            parts = models.setdefault(named[1], [])
            if not parts or len(parts[0]) == len(path):
                parts.append(path)
    ending = re.compile(rf"(^|[-._/]){re.escape(quantization)}$", re.IGNORECASE)
    if matching := list(filter(ending.search, models)):
        return models[min(matching, key=len)]
    available = (
        ", ".join(sorted({re.split("[-./]", stem)[-1].upper() for stem in models})) or "none"
    )
    raise UsageError(f"{name} has no GGUF file for {quantization!r}; it has {available}")


def _online_or_cached(
    name: str,
    online: Callable[[], Path],
    cached: Callable[[Path], Path | None],
    revision: str | None = None,
) -> Path:
    try:
        return online()
    except UsageError:
        raise
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        if found := _cached(name, cached, revision):
            return found
        if cause := files.disk_full_cause(error):
            raise UsageError(f"cannot write {name} to Hugging Face's cache: {cause}") from None
        raise UsageError(f"{name!r} is not a folder, and {_failure_reason(error)}") from None


def _cached(name: str, find: Callable[[Path], Path | None], revision: str | None) -> Path | None:
    for folder in _snapshots(name, revision):
        with contextlib.suppress(UsageError):
            if found := find(folder):
                return found
    return None


def _snapshots(name: str, revision: str | None) -> Iterator[Path]:
    """Yields the cached snapshot of `revision` or, if it is None, all snapshots, newest first."""
    folder = cache_folder(name)
    if revision and (branch := folder / "refs" / revision).is_file():
        revision = branch.read_text()
    found = (path for path in folder.glob("snapshots/*") if revision in (None, path.name))
    yield from sorted(found, key=lambda path: -path.stat().st_mtime)


def _failure_reason(error: Exception) -> str:
    if isinstance(error, hub.errors.HFValidationError):
        return "not a Hugging Face name"
    if (
        isinstance(error, hub.errors.HfHubHTTPError)
        and error.response.status_code in NO_ACCESS_STATUSES
    ):
        return (
            f"Hugging Face has no such model, or denies access "
            f"(HTTP {error.response.status_code}); "
            "check the name, end that of a GGUF repository as in :Q4_K_M or, for a private or "
            "gated model, run `hf auth login`"
        )
    return f"cannot be downloaded ({first_line(error)}); check the network"
