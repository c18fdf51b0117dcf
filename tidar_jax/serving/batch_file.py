"""Decodes a file of prompts into a file of results, in order and in bounded memory."""

import itertools
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from tidar_jax.engine.engine import Engine
from tidar_jax.engine.job import Job
from tidar_jax.engine.shapes import MAX_ROWS_ACCELERATOR
from tidar_jax.errors import UsageError
from tidar_jax.progress import progress
from tidar_jax.serving.batch_input import read_rows
from tidar_jax.serving.batch_output import Output
from tidar_jax.serving.batch_rows import Row, RowParser

WINDOW = 4 * MAX_ROWS_ACCELERATOR
"""The most rows that are read and not yet written."""


class Summary(NamedTuple):
    rows: int
    errors: int
    resumed: int
    """Rows that were there before. The figures below leave them out."""
    tokens: int
    tokens_per_step: float
    seconds: float


def decode_file(
    engine: Engine, parser: RowParser, source: Path, output: Output, total: int
) -> Summary:
    """Goes on after the rows that `output` has."""
    engine.watched = False
    output.resume(itertools.starmap(parser.id_of, read_rows(source)))
    resumed, owners = output.rows, dict[Job, tuple[Row, int]]()
    unread, unwritten = itertools.islice(enumerate(read_rows(source)), resumed, None), deque[Row]()
    tokens, stepped_tokens, steps, start = 0, 0, 0, time.perf_counter()

    with progress(None, "Decoding", total, initial=resumed, unit="row") as bar:
        while True:
            while max(len(unwritten), len(owners)) < WINDOW and (found := next(unread, None)):
                unwritten.append(row := parser.parse(found[0], *found[1]))
                owners |= {job: (row, at) for at, job in enumerate(_submit(engine, row))}
            if not unwritten:
                break
            for job, chunk in engine.step():
                row, index = owners[job]
                row.add(index, chunk)
                if completion := chunk.completion:
                    del owners[job]
                    row.unfinished -= 1
                    tokens, steps = tokens + len(completion.token_ids), steps + completion.steps
                    stepped_tokens += len(completion.token_ids[1:])
            while unwritten and not unwritten[0].unfinished:
                output.append(unwritten.popleft().output)
                bar.update()

    seconds = time.perf_counter() - start
    per_step = stepped_tokens / steps if steps else 1.0
    return Summary(output.rows, output.errors, resumed, tokens, per_step, seconds)


def _submit(engine: Engine, row: Row) -> list[Job]:
    try:
        for request in row.requests:
            engine.limit_of(request)  # refuses what the pool could never hold
    except UsageError as error:
        row.fail(error)
    row.unfinished = len(row.requests)
    return [engine.submit(request) for request in row.requests]
