"""`tidar`. Results go to standard output, and progress and errors to standard error."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from tidar_jax import __version__
from tidar_jax.cli import bench, chat, check, evaluate, messages, results, serve, teach, train
from tidar_jax.errors import UsageError, first_line
from tidar_jax.stopping import Stopped


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def make_parser() -> Parser:
    parser = Parser(prog="tidar", description="Train TiDAR models and decode with them.")
    parser.add_argument("--version", action="version", version=f"tidar-jax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (teach, train, evaluate, results, serve, chat, bench, check):
        command.add_parser(commands)
    parser.set_defaults(takes_overrides=False)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    messages.set_up()
    try:
        args, unknown = parser.parse_known_args(argv)
        if unknown and not args.takes_overrides:
            parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        args.overrides = unknown
        return args.run(args) or 0
    except (UsageError, OSError) as error:
        return messages.print_error(str(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
            raise
        return messages.print_error(
            f"out of memory ({first_line(error)}); use a smaller batch or model"
        )
    except KeyboardInterrupt:
        return 130
    except Stopped as stop:
        return stop.exit_status
