"""Decodes a file of prompts into a file of results, in order and in bounded memory."""

import itertools
import time
from pathlib import Path
from typing import Any, NamedTuple

from tidar_jax.engine.engine import Engine
from tidar_jax.engine.job import Job
from tidar_jax.engine.shapes import MAX_ROWS_ACCELERATOR
from tidar_jax.errors import UsageError
from tidar_jax.progress import progress
from tidar_jax.serving.batch_output import Output
from tidar_jax.serving.batch_rows import RowParser, read_lines, result_row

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


def decode_file(engine: Engine, source: Path, output: Output, options: dict[str, Any]) -> Summary:
    """Goes on after the rows that `output` has."""
    parser, indices = RowParser(engine.model, source, options), dict[Job, int]()
    engine.watched = False
    output.resume(itertools.starmap(parser.id_of, read_lines(source)))
    resumed = output.rows
    lines = itertools.islice(enumerate(read_lines(source)), resumed, None)
    total = sum(1 for _ in read_lines(source))
    unwritten: dict[int, dict[str, Any]] = {}
    tokens, stepped_tokens, steps, start = 0, 0, 0, time.perf_counter()

    with progress(None, "Decoding", total, initial=resumed, unit="row") as bar:
        while True:
            for index, (number, line) in itertools.islice(lines, WINDOW - len(unwritten)):
                unwritten[index], request = parser.parse(index, number, line)
                try:
                    indices |= {engine.submit(request): index} if request else {}
                except UsageError as error:  # too long for the pool
                    unwritten[index]["error"] = str(error)
            if not unwritten:
                break
            for job, chunk in engine.step():
                if not (completion := chunk.completion):
                    continue
                unwritten[indices.pop(job)] |= result_row(completion)
                tokens, steps = tokens + len(completion.token_ids), steps + completion.steps
                stepped_tokens += len(completion.token_ids[1:])
            while unwritten.get(output.rows, {}).keys() & {"steps", "error"}:
                output.append(unwritten.pop(output.rows))
                bar.update()

    seconds = time.perf_counter() - start
    per_step = stepped_tokens / steps if steps else 1.0
    return Summary(output.rows, output.errors, resumed, tokens, per_step, seconds)
