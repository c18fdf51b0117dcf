"""`tidar`. Results go to standard output, and progress and errors to standard error."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import huggingface_hub.utils

from tidar_jax.cli import bench, evaluate, results, serve, train
from tidar_jax.errors import UsageError
from tidar_jax.stopping import Stopped

log = logging.getLogger("tidar_jax")


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="tidar", description="Train TiDAR models and decode with them.")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (train, evaluate, results, serve, bench):
        command.add_parser(commands)
    parser.set_defaults(takes_overrides=False)
    _log_to_stderr()
    try:
        args, unknown = parser.parse_known_args(argv)
        if unknown and not args.takes_overrides:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        args.overrides = unknown
        return args.run(args) or 0
    except (UsageError, OSError) as error:
        print(f"tidar: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Stopped as stop:
        return stop.exit_status


def _log_to_stderr() -> None:
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if not sys.stderr.isatty():
        huggingface_hub.utils.disable_progress_bars()
