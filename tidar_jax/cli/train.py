"""`tidar train`."""

import argparse
from pathlib import Path
from typing import Any

from tidar_jax.errors import UsageError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "train",
        help="train a model, or teach one to draft",
        epilog="Any config key can be set as a flag: --data.train FILE, --stages.ar.steps 100. "
        "Running the same command again resumes.",
    )
    parser.add_argument("--config", required=True, help="a YAML file, or a shipped config's name")
    parser.add_argument("--run-dir", type=Path, help="by default runs/<the config file's stem>")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tidar_jax.training.config_file import read_config

    config = read_config(args.config, parse_overrides(args.overrides))
    run_dir = args.run_dir or Path("runs", Path(args.config).stem)

    from tidar_jax.training.loop import train  # the other commands need neither Grain nor Orbax

    train(config, run_dir)
    print(run_dir)


def parse_overrides(arguments: list[str]) -> dict[str, str | None]:
    """`--key value` or `--key=value`. Values stay text: the config's types convert them."""
    overrides, rest = {}, iter(arguments)
    for argument in rest:
        if not argument.startswith("--"):
            raise UsageError(f"expected --key VALUE, not {argument!r}")
        key, equals, value = argument[2:].partition("=")
        if not equals and (value := next(rest, "--")).startswith("--"):
            raise UsageError(f"--{key} needs a value")
        section, dot, name = key.rpartition(".")  # a stage's name may have a hyphen of its own
        overrides[section + dot + name.replace("-", "_")] = None if value == "null" else value
    return overrides
