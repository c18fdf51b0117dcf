"""Lists every item that tidar-jax keeps, and removes one by its name."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tidar_jax import files
from tidar_jax.disk.downloads import OTHER_WEIGHTS, downloads
from tidar_jax.disk.items import Item, children, files_under, holding
from tidar_jax.disk.teaching import taught_items, teaching_locks
from tidar_jax.engine.prompt_cache import folder as prompt_folder
from tidar_jax.errors import UsageError, suggestion

COMPILED = re.compile(
    r".+-[0-9a-f]{64}-(cache|atime)|xla_gpu_(per_fusion_autotune_cache_dir|kernel_cache_file)"
)
PREPARED = re.compile(r"[0-9a-f]{24}(\.(revisions|tidar-partial))?")


def listed() -> list[Item]:
    """No two share a file. A repository of GGUF files is listed by its models."""
    items: list[Item] = []
    for whole, gguf_models in downloads():
        has_more = any(path.suffix in OTHER_WEIGHTS for path in whole.paths)
        items += gguf_models if gguf_models and not has_more else [whole]
    return [item for item in (*items, *taught_items(), *_caches()) if item.paths]


def remove(name: str) -> tuple[Item, int]:
    """Returns the item that was deleted, and the bytes that it had."""
    items: dict[str, Item] = {
        one.name: one for whole, parts in downloads() for one in (whole, *parts)
    }
    items |= {item.name: item for item in listed()}
    same_letters = [item for known, item in items.items() if known.lower() == name.lower()]
    if not (item := items.get(name) or (same_letters[0] if len(same_letters) == 1 else None)):
        if os.path.lexists(os.path.expanduser(name)):  # noqa: PTH111  (Path raises for ~nobody)
            raise UsageError(f"{name} is a path; only what `tidar models` lists can be removed")
        raise UsageError(f"`tidar models` lists nothing named {name}{suggestion(name, items)}")
    with (
        holding(item.locks, f"{item.name} is in use by a job that is still running"),
        holding(
            teaching_locks() if item.waits_for_teaching else (),
            f"`tidar teach` is running, and may be reading {item.name}; try again when it ends",
        ),
    ):
        size = item.size
        item.delete()
    return item, size


def _caches() -> Iterator[Item]:
    ours, chosen = files.cache_folder() / "xla", os.environ.get("JAX_COMPILATION_CACHE_DIR")
    folders = {ours: "compilation-cache"}
    if chosen:
        name = "compilation-cache" + f":{chosen}" * bool(_matching(ours, COMPILED))
        folders.setdefault(Path(chosen), name)
    for folder, name in folders.items():
        yield _Contents(name, "compiled programs", folder, _matching(folder, COMPILED))

    folder = files.prepared_data_folder()
    paths, locks = _matching(folder, PREPARED), _matching(folder, re.compile(r"\w{24}\.lock"))
    yield _Contents("prepared-data", "tokenized training data", folder, paths, locks, True)

    for folder in children(buckets := files.cache_folder() / "buckets"):
        locks = [path for path, _ in files_under([folder]) if path.suffix == ".lock"]
        paths, locks = children(folder), [*locks, buckets / "reading.lock"]
        if folder.name != "locks":
            name = f"bucket-copies:{folder.name}"
            yield Item(name, "copies of gs:// folders", folder, paths, locks, True)

    for folder in prompt_folder.registered():
        paths = [path for path, _ in prompt_folder.units_in(folder)]
        paths += [path for path in children(folder) if path.name in prompt_folder.BOOKKEEPING]
        yield Item(f"prompt-cache:{folder.parent}", "stored prefixes", folder, paths)


class _Contents(Item):
    """Its folder stays, since the user may have chosen it and a running job may write to it."""

    def delete(self) -> None:
        for path in self.paths:
            Item(self.name, self.description, path, [path]).delete()


def _matching(folder: Path, pattern: re.Pattern) -> list[Path]:
    return [path for path in children(folder) if pattern.fullmatch(path.name)]
