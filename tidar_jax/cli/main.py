"""`tidar`. Results go to standard output, and progress and errors to standard error."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from tidar_jax import __version__, collection
from tidar_jax.cli import messages
from tidar_jax.errors import UsageError, first_line
from tidar_jax.stopping import Stopped

MODULES = {
    "teach": "teach",
    "train": "train",
    "eval": "evaluate",
    "report": "results",
    "export": "results",
    "serve": "serve",
    "chat": "chat",
    "bench": "bench",
    "check": "check",
    "models": "models",
}
"""The module in `cli` that defines each command."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def make_parser(command: str | None = None) -> Parser:
    """Given a known command, it imports only that one's module. Most take seconds to import."""
    parser = Parser(prog="tidar", description="Train TiDAR models and decode with them.")
    parser.add_argument("--version", action="version", version=f"tidar-jax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in [MODULES[command]] if command in MODULES else dict.fromkeys(MODULES.values()):
        importlib.import_module(f"tidar_jax.cli.{module}").add_parser(commands)
    parser.set_defaults(takes_overrides=False)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    with collection.paused():
        parser = make_parser(argv[0] if argv else None)
    messages.set_up()
    try:
        args, unknown = parser.parse_known_args(argv)
        if unknown and not args.takes_overrides:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        args.overrides = unknown
        return args.run(args) or 0
    except (UsageError, OSError) as error:
        return messages.print_error(str(error))
    except (MemoryError, RuntimeError) as error:  # JAX's errors are of the second kind
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        return messages.print_error(
            f"out of memory ({first_line(error)}); use a smaller batch or model"
        )
    except KeyboardInterrupt:
        return 130
    except Stopped as stop:
        return stop.exit_status
