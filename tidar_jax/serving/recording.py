"""Appends finished replies to the file of `--record`, on a thread, so that no request waits."""

import contextlib
import datetime
import fcntl
import json
import logging
import os
import queue
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tidar_jax.data import recorded
from tidar_jax.errors import UsageError, first_line
from tidar_jax.serving.apis.answer import Answer
from tidar_jax.serving.apis.fields import Json
from tidar_jax.serving.metrics import Metrics

log = logging.getLogger(__name__)
MAX_UNWRITTEN = 1024
"""While the disk stalls, this many replies wait in memory. Later ones are not recorded."""
CLOSING_SECONDS = 10


def check_writable(path: Path) -> None:
    """Creates the file if it is missing."""
    try:
        with _opened(path):
            pass
    except OSError as error:
        raise UsageError(f"cannot record to {path}: {error.strerror}") from None


class Recorder:
    def __init__(self, path: Path, metrics: Metrics) -> None:
        self._path, self._metrics = path, metrics
        self._unwritten: queue.SimpleQueue[tuple[Answer, int] | None] = queue.SimpleQueue()
        self._is_failing = False
        self._thread = threading.Thread(target=self._write_all, name="tidar-record", daemon=True)
        self._thread.start()

    def add(self, answer: Answer, index: int) -> None:
        """Records one choice of the answer, which must have ended without an error."""
        if not answer.completions[index].token_ids:  # the request only scored its prompt
            return
        if self._unwritten.qsize() < MAX_UNWRITTEN:
            self._unwritten.put((answer, index))
        else:
            self._lose("writing is too slow")

    def close(self) -> None:
        self._unwritten.put(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            log.error("The last replies were not recorded to %s: writing is too slow", self._path)

    def _write_all(self) -> None:
        while reply := self._unwritten.get():
            try:
                append(self._path, _row(*reply))
            except Exception as error:  # whatever the cause, the next reply is tried again
                self._lose(first_line(error))
                continue
            self._metrics.recorded.labels("written").inc()
            if self._is_failing:
                self._is_failing = False
                log.warning("Recording to %s works again", self._path)

    def _lose(self, cause: str) -> None:
        if not self._is_failing:
            self._is_failing = True
            log.error("Replies are served, but not recorded to %s: %s", self._path, cause)
        self._metrics.recorded.labels("lost").inc()


def append(path: Path, row: Json) -> None:
    """Opens the file anew for each row, so that it can be moved or deleted at any time."""
    # For half of a surrogate pair, Python's escape is also JSON's.
    line = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
    with _opened(path) as file:
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        try:
            while line:
                line = line[file.write(line) :]
        except OSError:
            file.truncate(size)
            raise


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Makes the file private, and locks it against other servers that record to it."""
    with open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        mode = os.fstat(file.fileno()).st_mode
        if not stat.S_ISREG(mode):
            raise UsageError(f"cannot record to {path}: it is not a regular file")
        fcntl.flock(file, fcntl.LOCK_EX)
        head = os.pread(file.fileno(), 2 * len(recorded.ROW_START), 0)
        if not (recorded.is_recording(head) or recorded.ROW_START.startswith(head)):
            raise UsageError(f"cannot record to {path}: it holds something else; name a new file")
        if mode & 0o077:
            os.fchmod(file.fileno(), 0o600)
        yield file


def _row(answer: Answer, index: int) -> Json:
    """Only these fields are kept, so nothing that identifies the caller is."""
    call, done, tokenizer = answer.call, answer.completions[index], answer.tokenizer
    prompt_ids, prompt = (
        answer.requests[index].prompt.tolist(),
        call.prompts[index // call.n],
    )
    if isinstance(prompt, list) and not isinstance(prompt[0], dict):
        prompt = tokenizer.decode(prompt_ids, special_tokens=True)
    row = {
        recorded.VERSION_KEY: recorded.FORMAT_VERSION,
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "model": answer.context.name,
        "prompt" if isinstance(prompt, str) else "messages": prompt,
        "tools": call.options.tools if call.options.callable_tools else None,
        "reasoning": done.reasoning or None,
        "text": done.text,
        "tool_calls": done.tool_calls,
        "finish_reason": done.finish_reason,
        "tokens_digest": recorded.tokens_digest(tokenizer, prompt_ids + done.token_ids),
        "prompt_token_ids": prompt_ids,
        "token_ids": done.token_ids,
    }
    return {key: value for key, value in row.items() if value is not None}
