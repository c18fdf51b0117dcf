"""Chooses the revision of a hub or TFDS data set: the newest, unless a run began on another.

Data sets are named as in `Source.remote_name`.
"""

import contextlib
import contextvars
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from tidar_jax.errors import UsageError, first_line

log = logging.getLogger(__name__)
HUB_TIMEOUT_SECONDS = 10
Revisions = dict[str, str]
"""Maps a data set to its hub commit or TFDS version."""
_pinned: contextvars.ContextVar[Revisions] = contextvars.ContextVar("revisions")


@contextlib.contextmanager
def pinned(known: Mapping[str, str]) -> Iterator[Revisions]:
    """Pins each data set to one revision inside the block, and yields the pinned revisions.

    The revision is the one in `known`, or an enclosing block's, or the first that `pin` finds. New
    pins propagate to the enclosing block.
    """
    outer = _pinned.get({})
    token = _pinned.set(revisions := {**outer, **known})
    try:
        yield revisions
    finally:
        _pinned.reset(token)
        outer |= revisions | outer


def in_use() -> Revisions:
    return dict(_pinned.get({}))


def pin(name: str, cached: str | None) -> None:
    """Pins the newest revision or, if that cannot be found out, the one that is `cached`."""
    if name in (revisions := _pinned.get()):
        return
    try:
        revisions[name] = _newest(name)
    except Exception as error:  # the errors of the hub, HTTP and TFDS share no base class
        if cached:
            notice = "Using the cached copy of %s, since its newest revision is unknown: %s"
            log.warning(notice, name, first_line(error))
            revisions[name] = cached


def hub_revision_at(name: str, time: float) -> str | None:
    """The data set's newest commit at `time`, or None if it had none."""
    import huggingface_hub

    try:
        commits = _hub().list_repo_commits(name.removeprefix("hf:"), repo_type="dataset")
    except huggingface_hub.errors.HFValidationError:  # a storage bucket, which has no commits
        return None
    except Exception as error:
        raise UsageError(f"cannot read {name}: {first_line(error)}") from None
    return next((c.commit_id for c in commits if c.created_at.timestamp() <= time), None)


def _newest(name: str) -> str:
    service, _, data_set = name.partition(":")
    if service == "hf":
        return _hub().dataset_info(data_set, timeout=HUB_TIMEOUT_SECONDS).sha
    import tensorflow_datasets as tfds

    return str(tfds.builder(data_set).version)


def _hub() -> Any:
    import datasets
    import huggingface_hub

    if datasets.config.HF_HUB_OFFLINE:
        raise ConnectionError("offline mode is on")
    return huggingface_hub.HfApi(datasets.config.HF_ENDPOINT)
