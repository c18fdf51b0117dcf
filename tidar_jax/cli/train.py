"""`tidar train` and `tidar sweep`. Training is imported lazily, since decoding does not need it."""

import argparse
import json
import logging
import re
from pathlib import Path
from typing import Any

from tidar_jax import buckets, hosts, library
from tidar_jax.cli.printing import cell, table
from tidar_jax.engine.loading import runtime
from tidar_jax.errors import UsageError

log = logging.getLogger(__name__)
LAST_SCORES = {
    "loss": "loss",
    "eval_perplexity": "held-out perplexity",
    "eval_tokens_per_step": "tokens per step",
}


def add_parser(commands: Any) -> None:
    train = _add_command(commands, "train", "train a model, or teach one to draft", run_train)
    train.add_argument(
        "--show-data",
        action="store_true",
        help="print a few rows with their scored tokens marked, and stop",
    )
    sweep = _add_command(commands, "sweep", "train the variants of a config", run_sweep)
    sweep.add_argument("--only", nargs="+", metavar="VARIANT", help="run only these variants")


def _add_command(commands: Any, name: str, purpose: str, run: Any) -> argparse.ArgumentParser:
    parser = commands.add_parser(
        name,
        help=purpose,
        epilog="Any config key can be set as a flag: --data.train FILE, --stages.ar.steps 100. "
        "Running the same command again resumes.",
    )
    parser.add_argument("--config", required=True, help="a YAML file, or a shipped config's name")
    parser.add_argument(
        "--run-dir",
        type=Path,
        help="a folder, or one in a gs:// bucket; by default the config's name under runs/",
    )
    parser.add_argument("--dry-run", action="store_true", help="compile, and print the costs")
    parser.add_argument("--prepare-only", action="store_true", help="prepare the data, and stop")
    many = parser.add_argument_group("many hosts")
    many.add_argument(
        "--distributed", action="store_true", help="detect the hosts from Slurm or the TPU pod"
    )
    many.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    many.add_argument("--processes", type=int, help="the number of processes")
    many.add_argument("--process", type=int, help="the index of this process, from 0")
    parser.set_defaults(run=run, takes_overrides=True, only=None)
    return parser


def run_train(args: argparse.Namespace) -> int:
    from tidar_jax.training.config.loading import read_config, read_values
    from tidar_jax.training.run_folder.folder import has_old_defaults

    if args.dry_run and "sweep" in read_values(args.config):
        return run_sweep(args)
    overrides, run_dir = parse_overrides(args.overrides), _begin(args)
    config = read_config(args.config, overrides, has_old_defaults(run_dir))
    if args.show_data:
        from tidar_jax.training.preview import preview

        print(*preview(config), sep="\n\n")
    elif args.dry_run:
        from tidar_jax.training.dry_run import answers_cost, dry_run

        print(table(dry_run(config), decimals=3))
        if config.recipe == "drafter":
            print(f"\nAt most:\n{table([answers_cost(config)], decimals=3)}")
    else:
        run = library.train(
            args.config, run_dir=args.run_dir, overrides=overrides, prepare_only=args.prepare_only
        )
        if not args.prepare_only and hosts.is_primary():
            _log_last_scores(run)
        print(buckets.display_path(run.folder))
    return 0


def _log_last_scores(run: library.Run) -> None:
    for last in run.metrics[-1:]:
        scores = [
            f"{name} {cell(last[key], 3)}" for key, name in LAST_SCORES.items() if key in last
        ]
        log.info("Finished at step %d: %s", last["step"], ", ".join(scores))


def run_sweep(args: argparse.Namespace) -> int:
    from tidar_jax.training.sweeps import sweep
    from tidar_jax.training.sweeps import variants as sweep_config

    overrides, folder = parse_overrides(args.overrides), _begin(args)
    variants = sweep.read_variants(args.config, overrides, folder)
    chosen = sweep_config.choose(variants, args.only)
    if args.dry_run:
        print(table(sweep.dry_run_sweep(chosen), decimals=3))
        return 0
    failures = sweep.run_sweep(variants, chosen, folder, args.prepare_only)
    for name, cause in failures.items():
        log.error("Variant %s failed: %s", name, cause)
    print(buckets.display_path(folder))
    return 1 if failures else 0


def _begin(args: argparse.Namespace) -> Path:
    """Joins the other hosts, if asked to, and returns the run's folder."""
    given = (args.coordinator, args.processes, args.process)
    if args.distributed or None not in given:
        hosts.join(*given)
    elif given != (None, None, None):
        raise UsageError("give all of --coordinator, --processes and --process, or --distributed")
    runtime.keep_freed_memory()
    from tidar_jax.training.run_folder.folder import working_folder

    return working_folder(args.config, args.run_dir)


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """Parses `--key value` and `--key=value`. Values stay text until the config converts them."""
    overrides, rest = {}, iter(arguments)
    for argument in rest:
        if not argument.startswith("--"):
            raise UsageError(f"expected --key VALUE, not {argument!r}")
        key, equals, value = argument[2:].partition("=")
        if not equals and (value := next(rest, "--")).startswith("--"):
            raise UsageError(f"--{key} needs a value")
        section, dot, name = key.rpartition(".")  # a stage's name may itself contain a hyphen
        overrides[section + dot + name.replace("-", "_")] = _value(key, value)
    return overrides


def _value(key: str, text: str) -> Any:
    """`null`, a list and a mapping are written in JSON."""
    if text != "null" and not re.match(r'\[\s*["{]|\{', text):
        return text
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(f"--{key} is not valid JSON: {error}") from None
