"""The language models and drafters in Hugging Face's cache, which other programs use too.

models--OWNER--REPO/blobs/HASH              a file's contents
                    snapshots/COMMIT/NAME   a link to a blob, or the file itself on some disks
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub.constants

from tidar_jax import files
from tidar_jax.disk.items import Item, children, files_under
from tidar_jax.errors import UsageError

BOOKKEEPING = ("blobs", "refs", "trees", ".no_exist")
GGUF = re.compile(r"(.*?)(-\d{5}-of-\d{5})?\.gguf", re.IGNORECASE)
OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack")
OTHER_MODEL_FILES = ("drafter.safetensors", "adapter_config.json")


class Download(Item):
    """A blob may be a link into a store that several repositories share. The hub's library knows
    when such a file has lost its last user."""

    @property
    def size(self) -> int:
        return super().size + sum(blob.stat().st_size for blob in self._shared_blobs())

    def delete(self) -> None:
        if shared := self._shared_blobs():
            nothing = huggingface_hub.scan_cache_dir(self.folder.parent).delete_revisions()
            dataclasses.replace(nothing, blobs=frozenset(shared)).execute()
        super().delete()

    def _shared_blobs(self) -> list[Path]:
        store = (self.folder.parent / "blobs").resolve()
        blobs = (p for p, _ in files_under(self.paths) if p.parent == self.folder / "blobs")
        return [p for p in blobs if p.is_symlink() and p.exists() and store in p.resolve().parents]


def downloads() -> Iterator[tuple[Download, list[Download]]]:
    """Yields each repository, with an item for each of its GGUF models."""
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE).resolve()
    for folder in (path for path in children(cache) if path.name.startswith("models--")):
        if folder.is_symlink() or not any(map(_is_part_of_a_model, entries := _entries(folder))):
            continue
        name = folder.name.removeprefix("models--").replace("--", "/")
        paths = [*entries, *(folder / part for part in BOOKKEEPING)]
        locks = children(cache / ".locks" / folder.name)
        whole = Download(name, "model", folder, paths, locks, waits_for_teaching=True)
        yield whole, list(_gguf_models(whole, entries))


def _entries(folder: Path) -> list[Path]:
    """The files that were downloaded. Any other file in a snapshot is the user's own: one that lies
    beside links to blobs, or one that an earlier removal has left."""
    paths = [path for path, _ in files_under(children(folder / "snapshots"))]
    if links := [path for path in paths if _blob_of(path)]:
        return links
    has_config = any(path.name == "config.json" for path in paths)
    return paths if has_config or any((folder / part).exists() for part in BOOKKEEPING) else []


def _blob_of(entry: Path) -> Path | None:
    if not entry.is_symlink():
        return None
    target = Path(os.path.normpath(entry.parent / entry.readlink()))
    return target if target.parent.name == "blobs" and target.parents[1] in entry.parents else None


def _is_part_of_a_model(entry: Path) -> bool:
    """The list of families would need JAX. All of them have RMS norms, and few other models do."""
    if entry.name != "config.json":
        return entry.name in OTHER_MODEL_FILES or bool(GGUF.fullmatch(entry.name))
    with contextlib.suppress(OSError, UsageError):
        return bool(re.search(r'CausalLM"|"(rms_)?norm_eps"', files.read_text(entry)))
    return False


def _gguf_models(whole: Download, entries: list[Path]) -> Iterator[Download]:
    """Each is named as `load` takes it: by its quantisation if that is unique, else in full."""
    by_stem: dict[str, list[Path]] = {}
    for entry in entries:
        if found := GGUF.fullmatch(entry.name):
            by_stem.setdefault(found[1], []).append(entry)
    endings = [re.split("[-.]", stem)[-1].upper() for stem in by_stem]
    for ending, (stem, parts) in zip(endings, by_stem.items(), strict=True):
        name = f"{whole.name}:{ending if endings.count(ending) == 1 else stem}"
        others = [entry for entry in entries if entry not in parts]
        if len(by_stem) == 1 and not any(entry.suffix in OTHER_WEIGHTS for entry in others):
            yield dataclasses.replace(whole, name=name)
        else:
            unshared = set(map(_blob_of, parts)) - set(map(_blob_of, others))
            blobs = [blob for blob in children(whole.folder / "blobs") if blob in unshared]
            yield dataclasses.replace(whole, name=name, paths=[*parts, *blobs])
