"""Streams rows from where data is kept: local files, the Hugging Face hub, or TFDS."""

import glob
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.errors import UsageError, first_line
from tidar_jax.files import JSONL
from tidar_jax.text.tokenizer import END_OF_TEXT

Rows = Iterator[tuple[str, dict[str, Any]]]
"""Each row comes after the words for where it is, which an error message can quote."""

BUILTIN = {
    "builtin:stories": Path(__file__).with_name("stories.txt"),
    "builtin:prompts": Path(__file__).with_name("prompts.jsonl"),
}
PARQUET, TEXT = (".parquet",), (".txt",)
TABLES = (".csv", ".tsv")
LONGEST_TEXT = 1 << 20
"""A text file is cut into documents of about this many characters, if nothing else cuts it."""


def local_files(name: str) -> list[Path]:
    """A file, the data files under a folder, or the matches of a pattern."""
    path = BUILTIN.get(name) or Path(name).expanduser()
    if path.is_dir():
        visible = glob.glob("**", root_dir=path, recursive=True)  # noqa: PTH207
        found = [path / file for file in visible if _suffix(Path(file)) in JSONL + PARQUET + TEXT]
    else:
        matches = [path] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
        found = list(map(Path, matches))
    if not (found := sorted(file for file in found if file.is_file())):
        hint = "" if path.suffix or path.exists() else f"; for a hub data set, write hf:{name}"
        raise UsageError(f"there is no data file at {name}{hint}")
    return found


def file_rows(path: Path, *, by_line: bool) -> Rows:
    """A text file's rows are its lines if `by_line`, and else its documents."""
    suffix = _suffix(path)
    if suffix in TABLES:
        raise UsageError(f"{path} is a table; save it as JSONL or Parquet")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        if suffix in PARQUET:
            with opener(path, "rb") as file:
                yield from _parquet_rows(file, path)
            return
        with opener(path, "rt", encoding="utf-8-sig") as file:
            if suffix in JSONL:
                yield from ((at, files.parse_row(line, at)) for at, line in _lines(file, path))
            else:
                texts = _lines(file, path) if by_line else _documents(file, path)
                yield from ((where, {"text": text}) for where, text in texts)
    except UnicodeDecodeError as error:
        raise files.not_utf8(path, error) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is damaged or cut short: {error}") from None


def hub_rows(name: str, subset: str | None, split: str) -> Rows:
    """Downloads only as much as is read. `name` may also be a folder in the hub's layout."""
    import datasets  # takes a second, and most runs do without

    try:
        rows = datasets.load_dataset(name, subset, split=split, streaming=True)
        yield from ((f"hf:{name} row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:  # the errors of the hub, HTTP and Arrow share no base class
        raise UsageError(f"cannot read hf:{name}: {first_line(error)}") from None


def tfds_rows(name: str, subset: str | None, split: str) -> Rows:
    """`name` is in TFDS's catalogue or data folder, or is the folder of a prepared version."""
    import tensorflow_datasets as tfds

    try:
        if (Path(name) / "dataset_info.json").exists():
            rows = tfds.builder_from_directory(name).as_data_source(split)
        else:
            rows = tfds.data_source(f"{name}/{subset}" if subset else name, split=split)
        yield from ((f"tfds:{name} row {number}", row) for number, row in enumerate(rows, 1))
    except Exception as error:  # a builder's own code may raise anything
        raise UsageError(f"cannot read tfds:{name}: {first_line(error)}") from None


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(file: io.TextIOBase, path: Path) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(file, 1):
        if line.strip():
            yield f"{path} line {number}", line.removesuffix("\n")


def _documents(file: io.TextIOBase, path: Path) -> Iterator[tuple[str, str]]:
    rest = ""
    while chunk := file.read(LONGEST_TEXT // 8):
        *whole, rest = (rest + chunk).split(END_OF_TEXT)
        if len(rest) > LONGEST_TEXT:
            limit = len(rest) - len(END_OF_TEXT)  # a separator may have begun after this
            cut = rest.rfind("\n", 0, limit) + 1 or limit
            whole, rest = [*whole, rest[:cut]], rest[cut:]
        yield from ((str(path), text.strip()) for text in whole)
    yield str(path), rest.strip()


def _parquet_rows(file: Any, path: Path) -> Rows:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
        yield from ((f"{path} row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file: {first_line(error)}") from None
