"""A lock that keeps a second job out of a folder, on this machine or in a bucket.

On a disk it is a file lock, which the system drops with the process. A bucket has no such thing, so
there it is also a lease: a small object that holds its owner's id, rewritten every few seconds.
Each write is conditional on the object's generation, so of two jobs that race, one wins. A lease
that stops changing was left by a dead job, and is taken over. No two clocks are ever compared.
"""

import contextlib
import json
import logging
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import filelock
import tensorstore

from tidar_jax import buckets
from tidar_jax.errors import UsageError

log = logging.getLogger(__name__)
SECONDS_BETWEEN_RENEWALS, SECONDS_UNTIL_DEAD = 5.0, 30.0
SECONDS_FOR_A_REQUEST = 20


class Lock:
    def __init__(self, path: Path, *, in_bucket_too: bool = True) -> None:
        """`path` is the lock file. If it is in a bucket's working copy, the bucket gets a lease."""
        self._path, self._file_lock = path, filelock.FileLock(path)
        self._has_lease = in_bucket_too and buckets.is_url(buckets.display_path(path))
        self._store: Any = None
        self._released, self._writing = threading.Event(), threading.Lock()
        self.holder: str | None = None
        """The id on the lease. It stays the same until another machine takes the lease."""

    def acquire(self, *, wait: bool = False) -> None:
        if self._file_lock.is_locked:
            return
        try:
            self._file_lock.acquire(blocking=wait)
        except filelock.Timeout:
            raise self._taken_by("another job") from None
        try:
            if self._has_lease:
                with buckets.storage_errors(self._path.parent):
                    self._take_lease(wait)
        except BaseException:
            self._file_lock.release()
            raise

    def confirm(self) -> None:
        """Raises if another job took over while this one stalled. A bucket that is out of reach
        raises nothing here, since nothing can be written to it either."""
        if self.holder is None:
            return
        try:
            lease, _ = self._read()
        except (ValueError, TimeoutError):
            return
        if lease.get("holder") != self.holder:
            folder = buckets.display_path(self._path.parent)
            raise UsageError(f"this job has lost its lock on {folder}, and so writes no more")

    def release(self, *, keep_name: bool = False) -> None:
        """With `keep_name`, the lease stays in the bucket as a record of its last writer."""
        self._released.set()
        if self.holder:
            self._rewrite(self._lease(released=True) if keep_name else None)
            self.holder = None
        self._file_lock.release(force=True)

    def _take_lease(self, wait: bool) -> None:
        bucket, _, folder = (
            buckets.display_path(self._path.parent).removeprefix("gs://").partition("/")
        )
        spec = {"driver": "gcs", "bucket": bucket, "path": folder and f"{folder}/"}
        context = tensorstore.Context({"gcs_request_retries": {"max_retries": 3}})
        self._store = tensorstore.KvStore.open(spec, context=context).result()
        # We hold the file lock, so whoever last took the lease from this working copy has ended.
        holder_file = self._path.with_suffix(".holder.lock")
        previous_id, new_id = (
            holder_file.read_text() if holder_file.exists() else None,
            uuid.uuid4().hex,
        )
        watched, since = None, 0.0
        while True:
            lease, generation = self._read()
            is_held = (
                lease and not lease["released"] and lease["holder"] not in (previous_id, new_id)
            )
            if generation != watched:
                if is_held and watched is None:
                    log.info("Waiting to see whether the job on %s still runs", lease["host"])
                elif is_held and not wait:
                    raise self._taken_by(f"another job, on {lease['host']},")
                watched, since = generation, time.monotonic()
            if is_held and time.monotonic() - since < SECONDS_UNTIL_DEAD:
                time.sleep(SECONDS_BETWEEN_RENEWALS / 5)
                continue
            holder = previous_id if previous_id and lease.get("holder") == previous_id else new_id
            holder_file.write_text(holder)
            if self._write(self._lease(holder), generation):
                break
        self.holder, self._released = holder, threading.Event()
        threading.Thread(target=self._renew, args=[self._released], daemon=True).start()

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(SECONDS_BETWEEN_RENEWALS):
            self._rewrite(self._lease(), unless=released)

    def _rewrite(self, lease: bytes | None, unless: threading.Event | None = None) -> None:
        """Rewrites the lease if we still hold it. If the bucket is unreachable, it just expires."""
        with self._writing, contextlib.suppress(ValueError, TimeoutError):
            found, generation = self._read()
            if found.get("holder") == self.holder and not (unless and unless.is_set()):
                self._write(lease, generation)

    def _lease(self, holder: str | None = None, *, released: bool = False) -> bytes:
        lease = {"holder": holder or self.holder, "host": socket.gethostname()}
        return json.dumps(lease | {"renewed": time.time(), "released": released}).encode()

    def _read(self) -> tuple[dict[str, Any], bytes]:
        found = self._store.read(self._path.name).result(SECONDS_FOR_A_REQUEST)
        return json.loads(found.value or "{}"), found.stamp.generation

    def _write(self, lease: bytes | None, generation: bytes) -> bool:
        """Writes the lease. Returns False if the object has changed since this generation."""
        written = self._store.write(self._path.name, lease, if_equal=generation)
        return bool(written.result(SECONDS_FOR_A_REQUEST).generation)

    def _taken_by(self, job: str) -> UsageError:
        return UsageError(f"{job} is writing {buckets.display_path(self._path.parent)}")
