"""`tidar bench`."""

import argparse
import itertools
import logging
import os
from pathlib import Path
from typing import Any

import jax

from tidar_jax import files
from tidar_jax.bench import serve
from tidar_jax.bench.results import Results, draw
from tidar_jax.cli import flags
from tidar_jax.cli.bench_suites import add_suites, prompt_column
from tidar_jax.cli.printing import table
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.timing import compiling
from tidar_jax.errors import UsageError, first_line

log = logging.getLogger(__name__)
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITHOUT_WEIGHTS = ("ceiling", "train")
MAX_CLIENTS = 1024
ALL_SUITES = {
    "decode": "--temperature 0 0.7 --batch-size 1 8 32",
    **dict.fromkeys(("slots", "cache", "refill", "ceiling", "train", "quantize", "peers"), ""),
}


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure speed")
    suites = parser.add_subparsers(dest="suite", required=True)

    def add_suite(name: str, purpose: str, measure: Any) -> argparse.ArgumentParser:
        suite = suites.add_parser(name, help=purpose)
        flags.add_model_flags(suite, DEFAULT_MODEL)
        _add_output_flags(suite)
        suite.set_defaults(run=run, measure=measure, suite=name)
        return suite

    add_suites(add_suite)
    suite = suites.add_parser("serve", help="load-test a running server with many clients")
    suite.add_argument(
        "--url", default="http://127.0.0.1:8000/v1", help="the base URL of the server's API"
    )
    suite.add_argument("--api-key", help="the server's key; or set TIDAR_API_KEY")
    suite.add_argument(
        "--model", help="the model's name on the server; by default the first that it lists"
    )
    suite.add_argument(
        "--clients",
        type=flags.positive,
        nargs="+",
        default=[8],
        help="numbers of concurrent clients; one run for each",
    )
    suite.add_argument(
        "--requests",
        type=flags.positive,
        help="requests per run; by default 4 times the largest --clients",
    )
    suite.add_argument("--prompts", default="builtin:prompts", help="a JSONL or text file")
    suite.add_argument(
        "--max-new-tokens",
        type=flags.positive,
        default=128,
        help="the maximum reply length, in tokens",
    )
    suite.add_argument("--temperature", type=float, default=0, help="0 is greedy")
    _add_output_flags(suite)
    suite.set_defaults(run=run_against_server, limit=None)

    everything = suites.add_parser("all", help="run every suite except diffusion and serve")
    flags.add_model_flags(everything, DEFAULT_MODEL)
    everything.add_argument("--prompts", default="builtin:prompts", help="a JSONL or text file")
    everything.add_argument(
        "--out", type=Path, default=Path("runs/bench"), help="the folder for JSON and plots"
    )
    everything.set_defaults(run=run_all, parsers=suites.choices)


def _add_output_flags(suite: argparse.ArgumentParser) -> None:
    suite.add_argument("--json", type=Path, help="also write the results to this file")
    suite.add_argument("--plot", type=Path, help="also plot the results in this PNG file")


def _check_outputs(args: argparse.Namespace) -> None:
    for path in filter(None, (args.json, args.plot)):
        if not path.parent.is_dir():
            raise UsageError(f"the folder for {path} does not exist")
    if args.plot and args.plot.suffix.lower() != ".png":
        raise UsageError("--plot takes the name of a .png file")


def run_against_server(args: argparse.Namespace) -> None:
    _check_outputs(args)
    if not args.url.startswith(("http://", "https://")):
        raise UsageError("--url must begin with http:// or https://")
    if max(args.clients) > MAX_CLIENTS:
        raise UsageError(f"--clients must be at most {MAX_CLIENTS}")
    server = serve.Server(args.url, args.api_key or os.environ.get("TIDAR_API_KEY"))
    count = args.limit = (args.requests or 4 * max(args.clients)) * len(args.clients)
    if len(prompts := prompt_column(args)) < count:
        log.warning("The %d prompts are repeated, so the server may find them cached", len(prompts))
    name = args.model or server.first_model()["id"]
    options = {"model": name, "max_tokens": args.max_new_tokens, "temperature": args.temperature}
    options |= server.plain_sampling()
    prompts = list(itertools.islice(itertools.cycle(prompts), count))
    results, title = serve.measure(server, prompts, args.clients, options), f"{name} at {args.url}"
    print(title)
    _show(args, results, title, {"suite": "serve", "model": name, "note": results.note})


def run(args: argparse.Namespace) -> None:
    _check_outputs(args)
    if args.kv_cache_dtype and args.suite in WITHOUT_WEIGHTS:
        raise UsageError(f"the suite {args.suite} does not take --kv-cache-dtype")
    if args.suite == "train":
        runtime.keep_freed_memory()  # as `tidar train` does
    runtime.keep_compilations()
    model = None if args.suite in WITHOUT_WEIGHTS else flags.load_model(args)
    with compiling() as spent:
        results = args.measure(model, args)
    about = {
        "suite": args.suite,
        "model": "random weights" if args.suite == "ceiling" else args.model,
        "compute_path": model.compute_path if model else results.compute_path,
        "host": f"{os.cpu_count()} cores of {runtime.processor()}, jax {jax.__version__}",
        "compile_seconds": spent.seconds,
        "note": results.note,
    }
    title = "{model} on {compute_path}; {host}".format(**about)
    print(f"{title}\nCompiling took {spent.seconds:.1f} s, which no figure includes.")
    _show(args, results, title, about)


def _show(args: argparse.Namespace, results: Results, title: str, about: dict[str, Any]) -> None:
    tables = [table(rows, results.decimals) for rows in results.tables.values()]
    print("\n\n".join(filter(None, [results.note, *tables])))
    if args.json:
        files.write_json(args.json, about | results.tables)
    if args.plot:
        draw(results, title, args.plot)


def run_all(args: argparse.Namespace) -> int:
    """Runs each suite. If one cannot run on this machine, the others still do."""
    args.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, arguments in ALL_SUITES.items():
        suite = args.parsers[name].parse_args(arguments.split())
        vars(suite).update(flags.given(args, ["model", "drafter", "dtype", "quantize", "prompts"]))
        suite.kv_cache_dtype = None if name in WITHOUT_WEIGHTS else args.kv_cache_dtype
        suite.json, suite.plot = args.out / f"{name}.json", args.out / f"{name}.png"
        print(f"\n# {name}")
        try:
            run(suite)
        except (UsageError, jax.errors.JaxRuntimeError) as error:
            log.warning("No results for %s: %s", name, first_line(error))
            failed.append(name)
    return int(bool(set(failed) - {"peers", "quantize", *(["train"] if args.quantize else [])}))
