"""`tidar report` and `tidar export`: what is made from finished runs."""

import argparse
import logging
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.checkpoints.export import export
from tidar_jax.cli.printing import table

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("report", help="compare runs, in a table and in plots")
    parser.add_argument(
        "folders",
        metavar="DIR",
        type=Path,
        nargs="+",
        help="runs, sweeps, or files from eval --json",
    )
    parser.add_argument("--baseline", help="the run to compare with; by default the first")
    parser.add_argument("--out", type=Path, help="by default report/ in the first DIR")
    parser.set_defaults(run=run_report)

    parser = commands.add_parser("export", help="write a run as a Hugging Face folder or as GGUF")
    parser.add_argument(
        "run_dir", metavar="RUN_DIR", type=Path, help="of either recipe; for GGUF, any model"
    )
    parser.add_argument(
        "out_dir", metavar="OUT_DIR", type=Path, help="a new or empty folder, or a new .gguf file"
    )
    parser.add_argument("--quantize", help="int8 or int4: write a GGUF file with rounded weights")
    parser.set_defaults(run=run_export)


def run_report(args: argparse.Namespace) -> None:
    from tidar_jax.bench import report, report_plots

    runs = report.read_runs(args.folders, args.baseline)
    rows, first = report.compare(runs), args.folders[0]
    folder = args.out or (first if first.is_dir() else first.parent) / "report"
    print(table(rows, decimals=3))
    folder.mkdir(parents=True, exist_ok=True)
    files.write_json(folder / "table.json", {"runs": rows})
    for path in [folder / "table.json", *report_plots.draw(runs, rows, folder)]:
        log.info("Wrote %s", path)


def run_export(args: argparse.Namespace) -> None:
    written = export(args.run_dir, args.out_dir, args.quantize)
    print(args.out_dir / written.relative_to(args.out_dir.resolve()))
