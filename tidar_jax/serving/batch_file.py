"""Decodes a file of prompts into a file of results, in order and in bounded memory."""

import itertools
import time
from collections import deque
from typing import NamedTuple

from tidar_jax import device
from tidar_jax.engine.request import Request
from tidar_jax.progress import progress
from tidar_jax.serving.batch_input import BatchInput
from tidar_jax.serving.batch_output import Output
from tidar_jax.serving.batch_replicas import BatchReplicas
from tidar_jax.serving.batch_rows import Row, RowParser

WINDOW = 4 * device.ACCELERATOR.max_rows
"""The maximum number of rows that have been read but not yet written, for each replica."""


class Summary(NamedTuple):
    rows: int
    errors: int
    resumed: int
    """Rows that an earlier run had already written. The figures below exclude them."""
    tokens: int
    tokens_per_step: float
    seconds: float


def decode_file(
    replicas: BatchReplicas, parser: RowParser, source: BatchInput, output: Output, total: int
) -> Summary:
    """Decodes the input rows that `output` does not have yet."""
    window = WINDOW * len(replicas.engines)
    resumed, owners = output.rows, dict[Request, tuple[Row, int]]()
    unread, unwritten = itertools.islice(enumerate(source.rows()), resumed, None), deque[Row]()
    tokens, stepped_tokens, steps, start = 0, 0, 0, time.perf_counter()

    with progress(None, "Decoding", total, initial=resumed, unit="row") as bar:
        while True:
            while max(len(unwritten), len(owners)) < window and (found := next(unread, None)):
                unwritten.append(row := parser.parse(*found))
                owners |= {request: (row, at) for at, request in enumerate(_submit(replicas, row))}
            if not unwritten:
                break
            for request, chunk in replicas.step():
                if request not in owners:  # another choice of its row has just failed
                    continue
                row, index = owners[request]
                if (completion := chunk.completion) and completion.error:
                    row.fail(completion.error)
                    for choice in [other for other in owners if owners[other][0] is row]:
                        replicas.abort(choice)
                        del owners[choice]
                    continue
                row.add(index, chunk)
                if completion:
                    del owners[request]
                    tokens, steps = tokens + len(completion.token_ids), steps + completion.steps
                    stepped_tokens += len(completion.token_ids[1:])
            while unwritten and unwritten[0].reply:
                row = unwritten.popleft()
                output.append(row.input, row.reply)
                bar.update()

    seconds = time.perf_counter() - start
    per_step = stepped_tokens / steps if steps else 1.0
    return Summary(output.rows, output.errors, resumed, tokens, per_step, seconds)


def _submit(replicas: BatchReplicas, row: Row) -> list[Request]:
    submitted = []
    try:
        for request in row.requests:
            submitted.append(replicas.submit(request))
    except Exception as error:  # such as a prompt that the pool could never hold
        row.fail(error)
        while submitted:
            replicas.abort(submitted.pop())
    return submitted
