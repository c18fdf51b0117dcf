"""What reaches standard error: our progress, and of our libraries' noise as little as may be."""

import logging
import sys
import warnings
from typing import Any

import huggingface_hub.utils

from tidar_jax import files


def set_up() -> None:
    log = logging.getLogger("tidar_jax")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
    # When a save finds no room, Orbax and TensorStore print a traceback for each of its arrays.
    for library in ("absl", "asyncio"):
        logging.getLogger(library).addFilter(_is_not_about_room)
    sys.unraisablehook = _print_unless_abandoned


def refuse(cause: str) -> int:
    print(f"tidar: error: {' '.join(cause.splitlines())}", file=sys.stderr)
    return 2


def _is_not_about_room(record: logging.LogRecord) -> bool:
    return not any(cause in f"{record.getMessage()} {record.exc_info}" for cause in files.NO_ROOM)


def _print_unless_abandoned(unraisable: Any) -> None:
    if str(unraisable.exc_value) != "Event loop is closed":  # a write has outlived its save
        sys.__unraisablehook__(unraisable)
