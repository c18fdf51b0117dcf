"""Migrates a run that an earlier release started to the current data readers.

The rows may differ from those that the run trained on for two reasons: the readers were corrected,
or the user's data has changed. The first gives a warning and the second an error. The old readers
no longer exist, so the files' modification times tell the two cases apart.
"""

import itertools
import logging
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from tidar_jax import buckets, files
from tidar_jax.checkpoints.runs import run as checkpoints
from tidar_jax.data import cache, prepared, readers, revisions, sources
from tidar_jax.data.cache import READING
from tidar_jax.data.documents import Document, is_chat
from tidar_jax.data.sources import Source
from tidar_jax.errors import UsageError
from tidar_jax.training.config.schema import TrainConfig
from tidar_jax.training.run_folder import origin
from tidar_jax.training.run_folder.folder import ANSWERS, OUTDATED_ANSWERS, RunFolder
from tidar_jax.training.run_folder.resuming import FIRST_READING, Progress, data_changed

log = logging.getLogger(__name__)
LAST_CHANGE_TO_TEXT = 3
"""Since this version of the readers, only chats and files of no known suffix read differently."""
SECONDS_TO_COPY = 10
"""When a run and its data are copied together, their new modification times differ by less."""
Rows = list[dict[str, Any]]
Reader = Callable[[Source], Iterator[Document]]


def training_sources(config: TrainConfig) -> list[Source]:
    mixtures = (config.answers.given, *(phase.data.train for phase in config.timeline()))
    return list(dict.fromkeys(source for mixture in mixtures for source in mixture or ()))


def revisions_of(run: RunFolder) -> revisions.Revisions:
    """The revisions of the data sets that the run has used. Earlier releases recorded none, so for
    their runs these are the commits that were the newest when the data was read."""
    if progress := run.saved_progress():
        known, reading = progress.revisions, progress.reading
    elif (run.answers_home / ANSWERS).exists():
        provenance = origin.read(run.answers_home)
        known, reading = provenance.get("revisions", {}), provenance.get("reading", FIRST_READING)
    else:
        return {}
    if reading >= READING:
        return known
    known = origin.read((run.trunk or run).path).get("revisions", {})
    for source in training_sources(run.config):
        is_unknown = (name := source.remote_name or "").startswith("hf:") and name not in known
        if is_unknown and (commit := revisions.hub_revision_at(name, _last_read(run, source))):
            known[name] = commit
    return known


def check_rows(
    run: RunFolder, progress: Progress, name: str, digest: str, mixture: Sequence[Source]
) -> None:
    """Warns or raises for a source whose digest differs from an earlier release's checkpoint."""
    provenance = origin.read((run.trunk or run).path)
    problem = data_changed(progress.step, name, progress.data[name], digest)
    if provenance.get("reading") == READING and name in provenance.get("data", {}):
        if provenance["data"][name] != digest:  # the current readers have read it before
            raise UsageError(problem)
    else:
        _refuse_changed_files(run, mixture, progress.reading, problem)
    log.warning(
        "WARNING: %s now reads differently, since the release that began this run misread some "
        "of it. Steps up to %d trained on those rows, and later ones train on the right ones",
        name,
        progress.step,
    )


def set_aside_outdated_answers(run: RunFolder, prompts: list[list[int]]) -> None:
    """Keeps the answers whose prompts are unchanged. The others will be generated again."""
    home = run.answers_home
    reading = origin.read(home).get("reading", FIRST_READING)
    if reading >= READING or not (home / ANSWERS).exists():
        return
    with filelock.FileLock(home / "answers.lock"):
        rows, asked = files.read_log(home / ANSWERS), dict(enumerate(prompts))
        moved = [row for row in rows if asked.get(row["index"], row["prompt"]) != row["prompt"]]
        if not moved:
            return
        problem = (
            f"data.train has changed: prompt {moved[0]['index'] + 1} is not the one answered in "
            f"{buckets.display_path(home / ANSWERS)}; put it back, or give another --run-dir"
        )
        _refuse_changed_files(run, run.config.data.train or (), reading, problem)
        kept, outdated = _renumbered(rows, prompts)
        files.write_log(home / OUTDATED_ANSWERS, files.read_log(home / OUTDATED_ANSWERS) + outdated)
        files.write_log(home / ANSWERS, kept)
    log.warning(
        "WARNING: data.train now reads differently, since the release that began this run misread "
        "some of it. %d of %d answers are to prompts that it no longer gives, and move to %s",
        len(outdated),
        len(rows),
        OUTDATED_ANSWERS,
    )


def _renumbered(rows: Rows, prompts: list[list[int]]) -> tuple[Rows, Rows]:
    """Returns the rows that answer one of the prompts, with its new index, and the other rows."""
    by_prompt: dict[tuple[int, ...], Rows] = {}
    for row in sorted(rows, key=lambda row: row["index"]):
        by_prompt.setdefault(tuple(row["prompt"]), []).append(row)
    kept = [
        answers.pop(0) | {"index": index}
        for index, prompt in enumerate(prompts)
        if (answers := by_prompt.get(tuple(prompt)))
    ]
    return kept, [row for answers in by_prompt.values() for row in answers]


def _refuse_changed_files(
    run: RunFolder, mixture: Sequence[Source], reading: int, problem: str
) -> None:
    for source in mixture:
        last_read = _last_read(run, source)
        if newer := [path for path in _paths_of(source) if path.stat().st_mtime > last_read]:
            stamp = time.strftime("%Y%m%d%H%M", time.localtime(last_read - 60))
            raise UsageError(
                f"{problem}. An earlier release began this run, and {newer[0]} is newer than "
                f"that. If it was only copied, run: touch -t {stamp} {shlex.join(map(str, newer))}"
            )
    read: Reader = (
        sources.read_prompts if run.config.recipe == "drafter" else sources.read_documents
    )
    if not any(reading < LAST_CHANGE_TO_TEXT or _may_read_differently(s, read) for s in mixture):
        raise UsageError(problem)


def _may_read_differently(source: Source, read: Reader) -> bool:
    if source.is_local and not all(map(readers.is_data, cache.files_of(source))):
        return True
    # A hub data set has one shape of row, and would be downloaded whole to find another.
    documents = itertools.islice(read(source), None if source.is_local else 100)
    return any(is_chat(document.content) for document in documents)


def _paths_of(source: Source) -> list[Path]:
    """Returns a source's files and its folder, whose modification time shows a removed file."""
    folder = Path(source.source).expanduser()
    return cache.files_of(source) + ([folder] if folder.is_dir() else [])


def _last_read(run: RunFolder, source: Source) -> float:
    """Estimates the last time at which the source held the data that the run has used."""
    if not (progress := run.saved_progress()):
        return (run.answers_home / ANSWERS).stat().st_mtime
    saved, file_written = checkpoints.times_of(run.resumes_from, progress.step)
    if file_written > saved + 1:  # the run is a copy
        return file_written + SECONDS_TO_COPY
    digests = [
        digest for name, digest in progress.data.items() if name.startswith(f"{source.source} (")
    ]
    return max(filter(None, map(prepared.last_prepared, digests)), default=saved)
