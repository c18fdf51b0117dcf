"""`tidar eval`."""

import argparse
from pathlib import Path
from typing import Any

from tidar_jax import buckets, files
from tidar_jax.cli import flags
from tidar_jax.cli.printing import cell, table
from tidar_jax.data import sources
from tidar_jax.training.config.schema import EvalSection

SETTINGS = [name for name in EvalSection.model_fields if name != "every"]
SOURCE_KEYS = ("subset", "split", "column")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure perplexity and tokens per step")
    flags.add_model_flags(parser)
    flags.add_mesh_flags(parser)
    parser.add_argument("--data", required=True, help="a file, folder, hf:NAME or tfds:NAME")
    flags.add_flags(parser, sources.Source, SOURCE_KEYS)
    flags.add_flags(parser, EvalSection, SETTINGS)
    parser.add_argument(
        "--seq-len",
        type=flags.positive,
        help="longer documents are split into pieces of this length",
    )
    parser.add_argument("--draft-len", help="K; by default the trained one, or 4 with no drafter")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tidar_jax.training.evaluation import scoring
    from tidar_jax.training.evaluation.given_data import GivenData
    from tidar_jax.training.run_folder import origin

    options = flags.given(args, [*SETTINGS, *SOURCE_KEYS, "seq_len", "draft_len"])
    given = GivenData.read(args.data, options)
    result = given.evaluate(model := flags.load_model(args))
    for name in ("documents", "scored_tokens", "layout", "draft_len", *scoring.SCORES):
        print(f"{name.replace('_', ' '):16}{cell(result.get(name), 4)}")
    if positions := range(len(result.get("acceptance", ()))):
        sources_of_drafts = result["by_source"].items()
        rows = [
            {"depth": at + 1}
            | {
                f"{name} {key}": shares[key][at]
                for name, shares in sources_of_drafts
                for key in shares
            }
            for at in positions
        ]
        print(f"\nAs shares of the steps that verify drafts:\n{table(rows, decimals=3)}")
    if args.json:
        data = {args.data: origin.digest_of([document[1:] for document in given.documents])}
        made_by = origin.of_evaluation(model, data, args.model, args.drafter, args.quantize)
        files.write_json(path := buckets.working_copy(args.json), result | {"origin": made_by})
        buckets.push(path)
