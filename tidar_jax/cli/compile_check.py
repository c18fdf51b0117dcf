"""`tidar check --compile-for`."""

import argparse
import importlib.metadata
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.bench.compiled import card, report, steps
from tidar_jax.bench.compiled.shapes import SHAPES
from tidar_jax.checkpoints.sources import read_architecture
from tidar_jax.cli import flags, printing
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.quantization import check_quantization

FLAGS = ("shape", "layers", "steps", "training", "output")
UNSUPPORTED_FLAGS = ["drafter", "dtype", "mesh.fsdp", "mesh.tensor", "mesh.expert"]
DEFAULT_SHAPE, FORMAT_VERSION = "qwen3-8b", 1


def add_flags(parser: Any) -> None:
    parser.add_argument(
        "--compile-for",
        type=str.lower,
        choices=card.CARDS,
        help="compile the decode steps for this GPU, which need not be here, and count their cost",
    )
    parser.add_argument(
        "--shape",
        type=str.lower,
        choices=SHAPES,
        help=f"with --compile-for: a built-in shape, in place of --model (default {DEFAULT_SHAPE})",
    )
    parser.add_argument(
        "--layers",
        type=flags.positive,
        help="with --compile-for: only the first N layers, and that share of the vocabulary",
    )
    parser.add_argument(
        "--steps",
        nargs="+",
        type=str.lower,
        choices=steps.STEPS,
        help="with --compile-for: only these kinds of decode step",
    )
    parser.add_argument(
        "--training",
        action="store_true",
        default=None,
        help="with --compile-for: the training steps on eight cards, in place of the decode steps",
    )
    parser.add_argument("--output", type=Path, help="with --compile-for: a JSON file to write")


def run(args: argparse.Namespace) -> int:
    for name in flags.given(args, UNSUPPORTED_FLAGS):
        raise UsageError(f"--compile-for compiles for one card in bfloat16, and takes no --{name}")
    if args.model and args.shape:
        raise UsageError("give --model or --shape, and not both")
    if args.output and not args.output.parent.is_dir():
        raise UsageError(f"the folder for {args.output} does not exist")
    if args.training and (misplaced := flags.given(args, ["quantize", "steps"])):
        raise UsageError(f"--training takes no --{next(iter(misplaced))}")
    check_quantization(args.quantize)
    where = card.connect(gpu := card.CARDS[args.compile_for])
    name = args.model or args.shape or DEFAULT_SHAPE
    config = read_architecture(args.model) if args.model else SHAPES[name]
    if args.layers and args.layers > config.layers:
        raise UsageError(f"--layers is {args.layers}, and {name} has {config.layers}")
    layers = args.layers or config.layers

    about = {
        "format_version": FORMAT_VERSION,
        "card": gpu.name,
        "model": name,
        "layers": layers,
        "weights": args.quantize or "bfloat16",
        "jax": importlib.metadata.version("jax"),
    }
    print(
        f"{name}, {layers} layers in {about['weights']}. "
        f"Compiled for {gpu.name} by jax {about['jax']}, not run.",
        flush=True,
    )
    if args.training:
        found = _training(report.with_layers(config, layers), gpu)
    else:
        names = dict.fromkeys(args.steps or ())
        found = _decoding(list(report.reports(config, layers, args.quantize, names, where)), gpu)
    if args.output:
        files.write_json(args.output, about | found)
    failures = "\n".join(f"FAILED  {problem}" for problem in found["problems"])
    print(failures or "No step is over its budget.")
    return int(bool(failures))


def _decoding(results: list[report.StepReport], gpu: card.Card) -> dict[str, Any]:
    print(f"One row after {steps.CONTEXT_LEN:,} tokens. {results[0].compute_path}.")
    print(printing.table([_decoding_row(result) for result in results]))
    problems = [f"{step.name}: {problem}" for step in results for problem in step.problems]
    memory = max(step.memory_bytes for step in results)
    print(
        f"The weights that were compiled, and the scratch memory, take {memory / 1e9:.1f} GB. "
        f"JAX allocates {gpu.usable_bytes / 1e9:.1f} of the card's {gpu.memory_bytes / 1e9:.1f}."
    )
    if memory > gpu.memory_bytes:
        problems.append("the model does not fit on one card")
    elif memory > gpu.usable_bytes:
        print("To run it, raise that share: XLA_PYTHON_CLIENT_MEM_FRACTION=0.95.")
    found = [step._asdict() for step in results]
    return {"context_tokens": steps.CONTEXT_LEN, "steps": found, "problems": problems}


def _decoding_row(step: report.StepReport) -> dict[str, Any]:
    return {
        "step": step.name,
        "MB_moved": round(step.bytes_moved / 1e6),
        "MB_needed": round(step.bytes_needed / 1e6),
        "ratio": step.ratio,
        "budget": step.budget,
        "MB_scratch": round(step.scratch_bytes / 1e6),
        "kernels": step.kernels,
        "launches": step.launches,
        "host_waits": step.host_waits,
    }


def _training(config: BackboneConfig, gpu: card.Card) -> dict[str, Any]:
    from tidar_jax.bench.compiled import training  # this imports the training libraries

    results = list(training.reports(config, gpu))
    print(f"One step of the optimizer, for each of {training.DEVICES} cards.")
    print(printing.table([_training_row(result) for result in results]))
    if any(step.attention_is_fused and not step.compiled_with_cudnn for step in results):
        print("This JAX cannot compile cuDNN without a card, so the memory is plain attention's.")
    found = [
        step._asdict() | {"collectives": {k: t._asdict() for k, t in step.collectives.items()}}
        for step in results
    ]
    problems = [f"{step.name}: {problem}" for step in results for problem in step.problems]
    return {"devices": training.DEVICES, "training_steps": found, "problems": problems}


def _training_row(step: Any) -> dict[str, Any]:
    return {
        "step": step.name,
        "config": step.config,
        "GB_memory": step.memory_bytes / 1e9,
        "collectives": sum(traffic.calls for traffic in step.collectives.values()),
        "GB_sent": step.bytes_sent / 1e9,
        "times_FSDP": step.ratio,
        "attention": "fused" if step.attention_is_fused else "plain",
        "host_waits": step.host_waits,
    }
