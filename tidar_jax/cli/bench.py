"""`tidar bench`."""

import argparse
import itertools
import textwrap
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.bench import decode, peers, refill, slots
from tidar_jax.bench.machine import describe
from tidar_jax.bench.results import Chart, Results, draw
from tidar_jax.cli import flags
from tidar_jax.cli.printing import table
from tidar_jax.data.sources import Source, read_prompts
from tidar_jax.engine.model import Model
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.requests import Request, encode, make_requests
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
        suite.add_argument("--plot", type=Path, help="also draw them in this PNG file")
        suite.set_defaults(run=run, measure=measure)
        return suite

    suite = add_suite("slots", "the time of a step against its token count", _slots)
    suite.add_argument("--tokens", type=flags.positive, nargs="+", default=[1, 2, 4, 6, 8, 12, 16])

    race = add_suite("decode", "AR and TiDAR on the same prompts", _decode)
    race.add_argument("--draft-len", type=flags.positive, nargs="+", help="each K to time")
    race.add_argument("--show", action="store_true", help="print the first replies side by side")
    flags.add_decode_flags(race, SAMPLING)

    rivals = add_suite("peers", "our AR and transformers, which must be installed", _peers)
    flags.add_decode_flags(rivals, ["max_new_tokens"])

    rows = add_suite("refill", "refilling rows against fixed batches", _refill)
    rows.add_argument("--rows", type=flags.positive, default=8, help="in a batch")
    rows.add_argument("--rounds", type=flags.positive, default=3)
    flags.add_decode_flags(rows, [*SAMPLING, "mode"])

    bounds = add_suite("diffusion", "tokens per pass against AR loss, by entropy bound", _diffusion)
    bounds.add_argument("--bounds", type=float, nargs="+", default=[0.1, 2, 6])
    flags.add_decode_flags(bounds, SAMPLING)

    for suite in (race, rivals, rows, bounds):
        suite.add_argument("--prompt-len", type=flags.positive, help="cut each to this many tokens")
        suite.add_argument("--prompts", default="builtin:prompts", help="a JSONL or text file")
        suite.add_argument("--limit", type=flags.positive, help="use only the first prompts")
        suite.set_defaults(max_new_tokens=128, seed=0)


def run(args: argparse.Namespace) -> None:
    model = flags.load_model(args)
    results, machine = args.measure(model, args), describe(model)
    title = f"{args.model} on {machine['compute_path']}; {machine['host']}"
    print(f"{title}\n{results.note}".strip())
    print("\n\n".join(map(table, results.tables.values())))
    if args.json:
        about = {"suite": args.suite, "model": args.model, **machine, "note": results.note}
        files.write_json(args.json, about | results.tables)
    if args.plot:
        draw(results, title, args.plot)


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


def _requests(model: Model, args: argparse.Namespace) -> list[Request]:
    names = [name for name in DecodeOptions.model_fields if hasattr(args, name)]
    options = validated(DecodeOptions, flags.given(args, names) | {"reuse_cache": False})
    prompts = _prompts(args)
    if args.prompt_len:
        config = model.params.config
        prompts = [encode(p, model.tokenizer, config, 2**20)[: args.prompt_len] for p in prompts]
    return make_requests(model, prompts, options)


def _slots(model: Model, args: argparse.Namespace) -> Results:
    return Results({"results": slots.measure(model, args.tokens)}, [Chart("tokens", "ms")])


def _decode(model: Model, args: argparse.Namespace) -> Results:
    options = validated(DecodeOptions, flags.given(args, SAMPLING))
    laps = decode.race(model, _prompts(args), options, args.draft_len)
    if args.show:
        first = {name: lap[0].completion for name, lap in laps.items()}
        print(side_by_side({f"{name}: {c.steps} steps": c.text for name, c in first.items()}), "\n")
    return Results({"results": decode.summarise(laps)}, [Chart("mode", "tokens/s")])


def _peers(model: Model, args: argparse.Namespace) -> Results:
    options = validated(DecodeOptions, {"max_new_tokens": args.max_new_tokens})
    laps = peers.race(model, args.model, _prompts(args), options)
    return Results({"results": decode.summarise(laps)}, [Chart("mode", "tokens/s")])


def _refill(model: Model, args: argparse.Namespace) -> Results:
    return refill.measure(model, _requests(model, args), args.rows, args.rounds)


def _diffusion(model: Model, args: argparse.Namespace) -> Results:
    from tidar_jax.bench import diffusion  # it brings the training libraries

    return diffusion.measure(model, _requests(model, args), args.bounds)
