"""A source of data, as a config names it, and the documents or prompts in it."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat

from tidar_jax.checkpoints.huggingface.hub_names import require_hub_name
from tidar_jax.data import readers, revisions
from tidar_jax.data.documents import DOCUMENT_KEYS, PROMPT_KEYS, Document, as_prompt, document_of
from tidar_jax.data.read_stats import ReadStats
from tidar_jax.errors import Section, UsageError
from tidar_jax.tables import HeaderError

log = logging.getLogger(__name__)
SERVICES = {"hf": readers.hub_rows, "tfds": readers.tfds_rows}
HELD_OUT_EVERY = 10


class Source(Section):
    """`data.train` and `data.valid` take a name, these keys, or a list of either."""

    source: str = Field(min_length=1)
    """A file, folder or pattern; `hf:NAME`; or `tfds:NAME`."""
    subset: str | None = None
    """The subset of a hub or TFDS data set."""
    split: str = "train"
    """The split of a hub or TFDS data set."""
    column: str | None = None
    """The key that holds the text or the messages, if it is not one of the usual keys."""
    weight: PositiveFloat = 1
    """Its share of a mixture's rows."""

    @property
    def is_local(self) -> bool:
        return self.source.partition(":")[0] not in SERVICES

    @property
    def remote_name(self) -> str | None:
        """The name of a hub or TFDS data set, or None for files and folders, which have no
        revisions.

        A mistyped path is rejected here, before the hub is asked about it.
        """
        service, _, name = self.source.partition(":")
        if self.is_local or Path(name).is_dir():
            return None
        if service == "hf" and "/" in name and not name.startswith(("hf://", "buckets/")):
            require_hub_name(name, "data set", "dataset")
        return f"{self.source}/{self.subset}" if service == "tfds" and self.subset else self.source


def _as_mixture(value: Any) -> Any:
    parts = value if isinstance(value, list | tuple) else [value]
    return [{"source": part} if isinstance(part, str) else part for part in parts]


Mixture = Annotated[tuple[Source, ...], BeforeValidator(_as_mixture), Field(min_length=1)]
"""A config gives a name, a source's keys, or a list of either."""


def shares(mixture: Sequence[Source], total: int) -> list[int]:
    """Splits `total` in proportion to the weights, rounding up."""
    return [math.ceil(total * part.weight / sum(s.weight for s in mixture)) for part in mixture]


def read_documents(
    source: Source, keys: Sequence[str] = DOCUMENT_KEYS, stats: ReadStats | None = None
) -> Iterator[Document]:
    """Yields a document for each non-blank row, read by the first of `keys` that has a value."""
    return _read(source, keys, stats or ReadStats(), by_line=False)


def read_prompts(source: Source, stats: ReadStats | None = None) -> Iterator[Document]:
    """Yields prompts: one per line of a text file. A conversation loses its last reply."""
    return map(as_prompt, _read(source, PROMPT_KEYS, stats or ReadStats(), by_line=True))


def read_rows(source: Source) -> readers.Rows:
    """Yields each raw row with its location."""
    return _rows(source, PROMPT_KEYS, ReadStats(), by_line=False)


def held_out(documents: Iterator[Document], count: int) -> Iterator[Document]:
    """Takes every tenth document, up to `count`, so that a small source keeps most for training."""
    return itertools.islice(documents, HELD_OUT_EVERY - 1, HELD_OUT_EVERY * count, HELD_OUT_EVERY)


def not_held_out(
    documents: Iterator[Document], count: int, stats: ReadStats | None = None
) -> Iterator[Document]:
    for number, document in enumerate(documents, 1):
        if number % HELD_OUT_EVERY or number > HELD_OUT_EVERY * count:
            yield document
        elif stats:
            stats.left_out["held out"] += 1


def _read(
    source: Source, keys: Sequence[str], stats: ReadStats, by_line: bool
) -> Iterator[Document]:
    keys, empty = [source.column] if source.column else keys, True
    for where, row in _rows(source, keys, stats, by_line):
        if document := document_of(row, where, keys):
            empty = False
            yield document
        else:
            stats.left_out["blank"] += 1
    if empty:
        raise UsageError(f"{source.source} is empty")


def _rows(source: Source, keys: Sequence[str], stats: ReadStats, by_line: bool) -> readers.Rows:
    if source.is_local:
        for path in readers.local_files(source.source):
            try:
                yield from readers.file_rows(path, keys, by_line=by_line)
            except HeaderError as error:  # a folder may hold other tables beside its data
                if not Path(source.source).expanduser().is_dir():
                    raise
                log.warning("Skipped a table: %s", error)
                stats.skipped_tables.append(path.name)
    else:
        service, _, name = source.source.partition(":")
        revision = revisions.in_use().get(source.remote_name or "")
        rows = SERVICES[service](name, source.subset, source.split, revision)
        yield from rows if service != "hf" else readers.from_arrow(rows)
