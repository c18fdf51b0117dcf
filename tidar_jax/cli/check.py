"""`tidar check`."""

import argparse
import time
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.bench import check
from tidar_jax.cli import compile_check, flags
from tidar_jax.engine.loading import runtime
from tidar_jax.errors import UsageError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("check", help="test this machine's devices, and write a report")
    flags.add_model_flags(parser, required=False)
    flags.add_mesh_flags(parser)
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("tidar-check.json"),
        help="the file to write, for attaching to a bug report",
    )
    compile_check.add_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.kv_cache_dtype and (args.compile_for or not args.model):
        raise UsageError("--kv-cache-dtype needs --model, and no --compile-for")
    if args.compile_for:
        return compile_check.run(args)
    for name in flags.given(args, compile_check.FLAGS):
        raise UsageError(f"--{name} needs --compile-for")
    if not args.report.parent.is_dir():
        raise UsageError(f"the folder for {args.report} does not exist")
    for_model = ["drafter", "dtype", "quantize", "mesh.fsdp", "mesh.tensor", "mesh.expert"]
    if not args.model and (misplaced := flags.given(args, for_model)):
        raise UsageError(f"--{next(iter(misplaced))} needs --model")
    start, report, findings = time.perf_counter(), check.machine(), []
    runtime.keep_compilations()
    model = flags.load_model(args) if args.model else None
    report |= {"compute_path": model.compute_path} if model else {}
    for name, value in report.items():
        parts = (
            [f"{key} {item}" for key, item in value.items()] if isinstance(value, dict) else value
        )
        print(f"{name.replace('_', ' ')}: {', '.join(parts) if isinstance(parts, list) else parts}")
    for finding in check.findings(model):
        print(
            f"{'ok' if finding.passed else 'FAILED':6}  {finding.check}: {finding.detail}",
            flush=True,
        )
        findings.append(finding._asdict())
        # Save after each check, so that a crash in the next one still leaves a report.
        files.write_json(args.report, report | {"checks": findings})
    failed, seconds = sum(not result["passed"] for result in findings), time.perf_counter() - start
    files.write_json(
        args.report, report | {"checks": findings, "passed": not failed, "seconds": seconds}
    )
    verdict = f"{failed} of {len(findings)} checks FAILED" if failed else "All checks passed"
    print(f"{verdict}, in {seconds:.0f} s. The report is {args.report}.")
    return int(bool(failed))
