"""Streams rows from where data is kept: local files, the Hugging Face hub, or TFDS."""

import bz2
import glob
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tidar_jax import files, tables
from tidar_jax.data import recorded
from tidar_jax.errors import UsageError, first_line
from tidar_jax.files import BOM, JSONL
from tidar_jax.text.tokenizer import END_OF_TEXT

log = logging.getLogger(__name__)
Rows = Iterator[tuple[str, dict[str, Any]]]
"""Each row is paired with a description of its location, for error messages."""

BUILTIN = {
    "builtin:stories": Path(__file__).with_name("stories.txt"),
    "builtin:prompts": Path(__file__).with_name("prompts.jsonl"),
    "builtin:edits": Path(__file__).with_name("edits.jsonl"),
}
PARQUET, TEXT = (".parquet",), (".txt",)
COMPRESSED = (".gz", ".bz2", ".zst", ".zstd")
MAX_TEXT_LEN = 1 << 20
"""A text file without separators is split into documents of about this many characters."""
MAX_FILES_LISTED = 5


def local_files(name: str) -> list[Path]:
    """A file, the data files under a folder, or the matches of a pattern."""
    path = BUILTIN.get(name) or Path(name).expanduser()
    if path.is_dir():
        found = [file for file in _under(path) if is_data(file)]
    else:
        matches = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        found = [file for file in map(Path, matches) if file.is_file()]
    if not found:
        hint = "" if path.suffix or path.exists() else f"; for a hub data set, write hf:{name}"
        raise UsageError(f"there is no data file at {name}{hint}")
    return sorted(found)


def warn_of_skipped_files(name: str) -> None:
    folder = Path(name).expanduser()
    if skipped := sorted(file for file in _under(folder) if not is_data(file)):
        names = [str(file.relative_to(folder)) for file in skipped[:MAX_FILES_LISTED]]
        shown = ", ".join(names + ["..."] * (len(skipped) > MAX_FILES_LISTED))
        log.warning("Skipped %d files of an unknown kind in %s: %s", len(skipped), name, shown)


def file_rows(path: Path, columns: Sequence[str], *, by_line: bool) -> Rows:
    """Yields a file's rows. A table's header must have one of the `columns`.

    The rows of a text file are its lines if `by_line`, and otherwise its documents.
    """
    suffix = _suffix(path)
    try:
        if suffix in PARQUET:
            yield from from_arrow(_parquet_rows(path))
            return
        with _opened(path) as file:
            head = file.read(tables.FIRST_BYTES)
        if recorded.is_recording(head):
            with _opened(path) as file:
                yield from recorded.read_rows(io.BufferedReader(file), str(path))
            return
        is_json = bool(re.match(rb'\s*(\[\s*)?\{\s*"[^"]+"\s*:', head.removeprefix(BOM.encode())))
        if is_json and not is_data(path):
            suffix = JSONL[0]
        if suffix in JSONL and (begins_at := tables.array_start(head)) is not None:
            yield from _array_rows(path, begins_at)
            return
        with io.TextIOWrapper(_opened(path), encoding="utf-8-sig") as text:
            if suffix in tables.DELIMITERS:
                yield from _table_rows(text, path, suffix, columns)
            elif suffix in JSONL:
                for where, line in _lines(text, path):
                    if (line := _plain(line, where)).strip():
                        yield where, files.parse_row(line, where)
            else:
                if is_json:
                    log.warning("%s is read as text, but looks like JSONL; rename it if so", path)
                for where, content in _lines(text, path) if by_line else _documents(text, path):
                    yield where, {"text": _plain(content, where)}
    except UnicodeDecodeError as error:
        raise files.not_utf8(path, error) from None
    except (OSError, EOFError, zlib.error) as error:
        if getattr(error, "errno", None):  # an OS error, and not a decompressor's
            raise
        raise UsageError(f"{path} is damaged or cut short: {first_line(error)}") from None


def hub_rows(name: str, subset: str | None, split: str, revision: str | None) -> Rows:
    """Downloads only as much as is read. `name` may also be a folder in the hub's layout."""
    import datasets  # slow to import, and most runs do not need it

    try:
        rows = datasets.load_dataset(name, subset, split=split, revision=revision, streaming=True)
        yield from ((f"hf:{name} row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:  # the errors of the hub, HTTP and Arrow share no base class
        raise UsageError(f"cannot read hf:{name}: {first_line(error)}") from None


def tfds_rows(name: str, subset: str | None, split: str, revision: str | None) -> Rows:
    """`name` is in TFDS's catalogue or data folder, or is the folder of a prepared version."""
    import tensorflow_datasets as tfds

    try:
        if (Path(name) / "dataset_info.json").exists():
            rows = tfds.builder_from_directory(name).as_data_source(split)
        else:
            full_name = f"{name}/{subset}" if subset else name
            version = f":{revision}" if revision and ":" not in full_name else ""
            rows = tfds.data_source(full_name + version, split=split)
        yield from ((f"tfds:{name} row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:  # a builder's own code may raise anything
        advice = ""
        if isinstance(error, ImportError) and re.search(r"\btensorflow\b", str(error), re.I):
            advice = '; its builder needs TensorFlow: pip install "tidar-jax[tfds]"'
        raise UsageError(f"cannot read tfds:{name}: {first_line(error)}{advice}") from None


def from_arrow(rows: Rows) -> Rows:
    """Removes the null values that Arrow adds to give all objects in a column the same keys."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(part) for key, part in value.items() if part is not None}
        return list(map(without_nulls, value)) if isinstance(value, list) else value

    return (
        (where, {key: without_nulls(value) for key, value in row.items()}) for where, row in rows
    )


def _under(folder: Path) -> list[Path]:
    visible = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    return [folder / name for name in visible if (folder / name).is_file()]


def is_data(path: Path) -> bool:
    """Whether the suffix is a known format. Any other file is text, unless it starts like JSON."""
    return _suffix(path) in (*JSONL, *PARQUET, *TEXT, *tables.DELIMITERS)


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _opened(path: Path) -> Any:
    if (suffix := path.suffix.lower()) in (".zst", ".zstd"):
        import pyarrow

        return pyarrow.input_stream(path, compression="zstd")
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
    return openers.get(suffix, open)(path, "rb")


def _plain(text: str, where: str) -> str:
    """Rejects NUL bytes, and removes the byte order marks of concatenated files."""
    if "\0" in text:
        raise UsageError(f"{where} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    return text.removeprefix(BOM).replace(f"\n{BOM}", "\n")


def _lines(file: io.TextIOBase, path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(file, 1):
        if line.strip():
            yield f"{path} line {number}", line.removesuffix("\n")


def _documents(file: io.TextIOBase, path: Path) -> Iterator[tuple[str, str]]:
    def pieces() -> Iterator[str]:
        rest = ""
        while chunk := file.read(MAX_TEXT_LEN // 8):
            *whole, rest = (rest + chunk).split(END_OF_TEXT)
            if len(rest) > MAX_TEXT_LEN:
                limit = len(rest) - len(END_OF_TEXT)  # a separator may have begun after this
                cut = rest.rfind("\n", 0, limit) + 1 or limit
                whole, rest = [*whole, rest[:cut]], rest[cut:]
            yield from whole
        yield rest

    return ((str(path), text.strip()) for text in pieces() if text.strip())


def _array_rows(path: Path, begins_at: int) -> Rows:
    with _opened(path) as file:
        file.read(begins_at)
        for number, row in tables.read_array(file, path, "text"):
            if isinstance(row, UsageError):
                raise UsageError(f"{path} {row}")
            yield f"{path} row {number}", row


def _table_rows(file: io.TextIOBase, path: Path, suffix: str, columns: Sequence[str]) -> Rows:
    for number, row in tables.read(file, path, tables.DELIMITERS[suffix], columns):
        if isinstance(row, UsageError):
            raise UsageError(f"{path} {row}")
        yield f"{path} line {number}", row


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        with _opened(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            yield from ((f"{path} row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
