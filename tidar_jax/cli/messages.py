"""Sets up standard error: shows our progress, and hides as much library noise as possible."""

import logging
import sys
import warnings
from typing import Any

import huggingface_hub.utils

from tidar_jax import files

ABANDONED_WRITE_MESSAGES = (
    "Event loop is closed",
    "cannot schedule new futures after shutdown",
    "cannot schedule new futures after interpreter shutdown",
)
"""Orbax reports a failed save while its other writes still run. These are their errors at exit."""


def set_up() -> None:
    log = logging.getLogger("tidar_jax")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    # When a save hits a full disk, Orbax and TensorStore print a traceback for each array.
    for library in ("absl", "asyncio"):
        logging.getLogger(library).addFilter(_is_not_from_failed_save)
    sys.unraisablehook = _print_unless_abandoned


def print_error(cause: str) -> int:
    print(f"tidar: error: {' '.join(cause.splitlines())}", file=sys.stderr)
    return 2


def _is_not_from_failed_save(record: logging.LogRecord) -> bool:
    causes = (*files.DISK_FULL_MESSAGES, *ABANDONED_WRITE_MESSAGES)
    return not any(cause in f"{record.getMessage()} {record.exc_info}" for cause in causes)


def _print_unless_abandoned(unraisable: Any) -> None:
    if str(unraisable.exc_value) not in ABANDONED_WRITE_MESSAGES:
        sys.__unraisablehook__(unraisable)
