"""Tokenizes and packs a source once, into a cached TFDS data set of ArrayRecord files."""

import contextlib
import hashlib
import itertools
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow_datasets as tfds

from tidar_jax import files
from tidar_jax.data import cache
from tidar_jax.data.cache import FORMAT_VERSION
from tidar_jax.data.encoding import Encoded, encode, tokenizer_facts
from tidar_jax.data.packing import COLUMNS, Row, fitted, pack
from tidar_jax.data.read_stats import ReadStats, describe_left_out
from tidar_jax.data.sources import Source, not_held_out, read_documents
from tidar_jax.errors import UsageError, first_line
from tidar_jax.progress import progress
from tidar_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
MANIFEST = "tidar.json"
TOKENS_PER_SHARD = 1 << 27
ROWS_PER_WRITE = 512  # the writer rewrites its metadata at each call


class Prepared(NamedTuple):
    rows: Any
    """Packed rows, by index."""
    digest: str
    """A hash of all the rows."""
    has_chats: bool
    counts: dict[str, Any]
    """For `log_counts`."""


class RowLimits(NamedTuple):
    """Which of a source's tokens become rows, and how long the rows are."""

    seq_len: int
    max_tokens: int | None = None
    held_out: int = 0


class StoredRows:
    """The packed rows on disk. ArrayRecord verifies records on reading, so damage can show late."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._rows = tfds.builder_from_directory(folder).as_data_source("train")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        if index >= len(self):
            raise IndexError(index)
        try:
            return self._rows[index]
        except RuntimeError as error:
            (self._folder / MANIFEST).unlink(missing_ok=True)
            raise UsageError(
                f"cannot read the prepared data in {self._folder} ({first_line(error)}); "
                "the same command prepares it again, and resumes"
            ) from None


def prepare(source: Source, tokenizer: Tokenizer, end: list[int], limits: RowLimits) -> Prepared:
    facts = ["rows", tokenizer_facts(tokenizer), end, limits]
    with cache.entry([source], facts) as folder:
        if folder.exists() and not _is_intact(folder):
            log.warning("The prepared copy of %s is damaged, and is made again", source.source)
            shutil.rmtree(folder)
        if not folder.exists():
            stats = ReadStats()
            with files.new_folder(folder) as partial:
                _write(
                    partial, source, encoded(source, tokenizer, end, limits, stats), limits, stats
                )
        return read(folder)


def encoded(
    source: Source, tokenizer: Tokenizer, end: list[int], limits: RowLimits, stats: ReadStats
) -> Iterator[Encoded]:
    """The source's tokenized training documents, without the held-out ones."""
    documents = not_held_out(read_documents(source, stats=stats), limits.held_out, stats)
    return fitted(encode(documents, tokenizer, end, stats), limits.seq_len, stats)


def read(folder: Path) -> Prepared:
    manifest = files.read_json(folder / MANIFEST)
    files.check_version(manifest["format_version"], FORMAT_VERSION, folder)
    return Prepared(StoredRows(folder), manifest["digest"], manifest["has_chats"], manifest)


def last_prepared(digest: str) -> float | None:
    """The time at which the rows with this digest were last prepared, if they are still cached."""
    manifests = files.prepared_data_folder().glob(f"*/{MANIFEST}")
    matching = (path for path in manifests if cache.read_if_intact(path).get("digest") == digest)
    return max((path.stat().st_mtime for path in matching), default=None)


def log_counts(manifest: dict[str, Any]) -> None:
    """Logs what a source's rows contain, and what was left out."""
    counts = "{source}: {documents:,} documents in {rows:,} rows; {scored_tokens:,} of {tokens:,} "
    log.info(
        "%stokens are scored; %s",
        counts.format(**manifest),
        describe_left_out(manifest["left_out"]),
    )
    if manifest["cut_short"]:
        notice = "%d chats or completions are truncated at data.seq_len"
        log.warning(notice, manifest["cut_short"])
    if tables := manifest.get("skipped_tables"):
        log.warning(
            "None of those rows is from %s: no known column was found there", ", ".join(tables)
        )
    if manifest.get("capped"):
        log.info("Reading stopped at its share of data.max_tokens")


def _write(
    folder: Path, source: Source, documents: Iterator[Encoded], limits: RowLimits, stats: ReadStats
) -> None:
    manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, "source": source.source}
    manifest |= {"documents": 0, "tokens": 0, "scored_tokens": 0, "rows": 0, "has_chats": False}
    bar = progress(
        None, f"Packing {source.source}", limits.max_tokens, unit="token", unit_scale=True
    )

    def capped() -> Iterator[Encoded]:
        for document in documents:
            yield document
            bar.update(len(document.tokens))
            manifest["documents"] += 1
            manifest["tokens"] += len(document.tokens)
            manifest["has_chats"] |= document.is_chat
            if limits.max_tokens and manifest["tokens"] >= limits.max_tokens:
                manifest["capped"] = True
                return

    digest = hashlib.sha256()
    with bar, _writer(folder, limits.seq_len) as writer:
        packed = pack(capped(), limits.seq_len)
        while rows := list(itertools.islice(packed, ROWS_PER_WRITE)):
            writer.add_examples({"train": rows})
            digest.update(b"".join(column.tobytes() for row in rows for column in row.values()))
            manifest["rows"] += len(rows)
            manifest["scored_tokens"] += sum(map(_scored_tokens, rows))
    if not manifest["rows"]:
        raise UsageError(
            f"{source.source} has nothing to learn from: {describe_left_out(stats.left_out)}"
        )
    manifest |= {"left_out": stats.left_out, "cut_short": stats.cut_short}
    manifest |= {"skipped_tables": stats.skipped_tables, "sizes": _sizes(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"digest": digest.hexdigest()}))


def _is_intact(folder: Path) -> bool:
    sizes = cache.read_if_intact(folder / MANIFEST).get("sizes")
    if not (sizes and sizes.items() <= _sizes(folder).items()):
        return False
    try:
        StoredRows(folder)[0]
    except Exception:  # TFDS, protobuf and ArrayRecord raise different types
        return False
    return True


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != MANIFEST}


def _scored_tokens(row: Row) -> int:
    """Counts a row's scored tokens, except each document's first, which nothing predicts."""
    return int((row["scored"][1:] & (row["document"][1:] == row["document"][:-1])).sum())


@contextlib.contextmanager
def _writer(folder: Path, seq_len: int) -> Iterator[Any]:
    """Writes rows in order. A TFDS builder would buffer 1 GB to shuffle, which Grain does."""
    features = {
        name: tfds.features.Tensor(shape=(seq_len,), dtype=dtype, encoding="bytes")
        for name, dtype in COLUMNS.items()
    }
    version = tfds.core.Version(f"{FORMAT_VERSION}.0.0")
    identity = tfds.core.DatasetIdentity("tidar_rows", version, str(folder), __name__)
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(
        info, TOKENS_PER_SHARD // seq_len, file_format="array_record"
    )
    writer.initialize_splits(["train"])
    try:
        yield writer
    finally:
        writer.close_all()
