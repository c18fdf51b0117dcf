"""`tidar report` and `tidar export`, the commands that work on finished runs."""

import argparse
import logging
from pathlib import Path
from typing import Any

from tidar_jax import buckets, files, library
from tidar_jax.cli.printing import table

log = logging.getLogger(__name__)
FORMATS = ("png", "svg", "pdf")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("report", help="compare runs, in a table and in plots")
    parser.add_argument(
        "folders",
        metavar="DIR",
        type=Path,
        nargs="+",
        help="runs, sweeps, or files from eval --json",
    )
    parser.add_argument(
        "--baseline", help="the run or setting to compare with; by default the first"
    )
    parser.add_argument(
        "--out", type=Path, help="the output folder; by default report/ in the first DIR"
    )
    parser.add_argument(
        "--format",
        nargs="+",
        type=str.lower,
        choices=FORMATS,
        default=["png"],
        help="the file formats of the plots",
    )
    parser.set_defaults(run=run_report)

    parser = commands.add_parser("export", help="write a model as a Hugging Face folder or GGUF")
    parser.add_argument("source", metavar="MODEL", help="a run folder, or any other model")
    parser.add_argument(
        "out_dir",
        metavar="OUT_DIR",
        type=Path,
        help="a new or empty folder, or a new .gguf file; either may be in a gs:// bucket",
    )
    parser.add_argument("--quantize", help="int8 or int4: write a GGUF file with quantised weights")
    parser.add_argument(
        "--draft-model",
        action="store_true",
        help="write only the model's DSpark drafter: a folder for vLLM and SGLang, or a GGUF file "
        "for llama.cpp",
    )
    parser.set_defaults(run=run_export)


def run_report(args: argparse.Namespace) -> None:
    from tidar_jax.bench import report, report_plots

    runs = report.read_runs(args.folders, args.baseline)
    rows, first = report.compare(runs), buckets.working_copy(args.folders[0])
    folder = buckets.working_copy(
        args.out or (first if first.is_dir() else first.parent) / "report"
    )
    print(table(rows, decimals=3))
    folder.mkdir(parents=True, exist_ok=True)
    settings = report.settings_of(runs)
    files.write_json(folder / "table.json", {"runs": rows, "by_seed": report.by_seed(settings)})
    for path in [folder / "table.json", *report_plots.draw(settings, rows, folder, args.format)]:
        buckets.push(path)
        log.info("Wrote %s", buckets.display_path(path))


def run_export(args: argparse.Namespace) -> None:
    written = library.export(
        args.source, args.out_dir, quantize=args.quantize, draft_model=args.draft_model
    )
    print(written)
