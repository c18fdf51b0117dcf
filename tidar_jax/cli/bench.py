"""`tidar bench`."""

import argparse
import itertools
import json
import textwrap
from pathlib import Path
from typing import Any

from tidar_jax.bench import decode, peers, slots
from tidar_jax.bench.machine import describe
from tidar_jax.cli import flags
from tidar_jax.cli.printing import table
from tidar_jax.data.sources import Source, read_prompts
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import validated

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLING = ("max_new_tokens", "temperature", "top_k", "top_p", "seed")
COLUMN_WIDTH = 46


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure speed")
    suites = parser.add_subparsers(dest="suite", required=True)

    def add_suite(name: str, purpose: str, measure: Any) -> argparse.ArgumentParser:
        suite = suites.add_parser(name, help=purpose)
        flags.add_model_flags(suite, DEFAULT_MODEL)
        suite.add_argument("--json", type=Path, help="also write the results to this file")
        suite.set_defaults(run=run, measure=measure)
        return suite

    suite = add_suite("slots", "the time of a step against its token count", _slots)
    suite.add_argument("--tokens", type=flags.positive, nargs="+", default=[1, 2, 4, 6, 8, 12, 16])

    race = add_suite("decode", "AR and TiDAR on the same prompts", _decode)
    race.add_argument("--draft-len", type=flags.positive, nargs="+", help="each K to time")
    race.add_argument("--show", action="store_true", help="print the first replies side by side")
    flags.add_decode_flags(race, SAMPLING)
    race.set_defaults(seed=0)

    rivals = add_suite("peers", "our AR and transformers, which must be installed", _peers)
    flags.add_decode_flags(rivals, ["max_new_tokens"])

    for suite in (race, rivals):
        suite.add_argument("--prompts", default="builtin:prompts", help="a JSONL or text file")
        suite.add_argument("--limit", type=flags.positive, help="use only the first prompts")
        suite.set_defaults(max_new_tokens=128)


def run(args: argparse.Namespace) -> None:
    model = flags.load_model(args)
    rows = args.measure(model, args)
    machine = describe(model)
    print(f"{args.model} on {machine['compute_path']}; {machine['host']}")
    print(table(rows))
    if args.json:
        report = {"suite": args.suite, "model": args.model, **machine, "results": rows}
        args.json.write_text(json.dumps(report, indent=2) + "\n")


def side_by_side(texts: dict[str, str]) -> str:
    columns = [
        [title, "-" * COLUMN_WIDTH]
        + [part for line in text.splitlines() for part in textwrap.wrap(line, COLUMN_WIDTH) or [""]]
        for title, text in texts.items()
    ]
    lines = itertools.zip_longest(*columns, fillvalue="")
    return "\n".join(" | ".join(cell.ljust(COLUMN_WIDTH) for cell in line) for line in lines)


def _prompts(args: argparse.Namespace) -> list[Any]:
    prompts = read_prompts(validated(Source, {"source": args.prompts}))
    return [prompt.content for prompt in itertools.islice(prompts, args.limit)]


def _slots(model: Model, args: argparse.Namespace) -> list[dict[str, Any]]:
    return slots.measure(model, args.tokens)


def _decode(model: Model, args: argparse.Namespace) -> list[dict[str, Any]]:
    options = validated(DecodeOptions, flags.given(args, SAMPLING))
    laps = decode.race(model, _prompts(args), options, args.draft_len)
    if args.show:
        first = {name: lap[0].completion for name, lap in laps.items()}
        print(side_by_side({f"{name}: {c.steps} steps": c.text for name, c in first.items()}), "\n")
    return decode.summarise(laps)


def _peers(model: Model, args: argparse.Namespace) -> list[dict[str, Any]]:
    options = validated(DecodeOptions, {"max_new_tokens": args.max_new_tokens})
    return decode.summarise(peers.race(model, args.model, _prompts(args), options))
