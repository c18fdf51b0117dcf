"""`tidar teach`."""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from tidar_jax import library
from tidar_jax.engine.loading import runtime
from tidar_jax.stopping import Stopped

if TYPE_CHECKING:
    from tidar_jax.training.teach.teaching_run import Outcome

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "teach",
        help="train a drafter for a model, and store it where it is found automatically",
        epilog="Running it again improves the drafter.",
    )
    parser.add_argument("model", metavar="MODEL", help="a name, a folder, a GGUF file or a LoRA")
    parser.add_argument("--minutes", type=float, default=10.0, help="the time budget")
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        help="prompts like the ones you will use; by default the model generates some",
    )
    parser.add_argument(
        "--answers",
        metavar="FILE",
        help="replies to learn from, such as those of `tidar serve --record`; none are generated",
    )
    parser.add_argument(
        "--kind",
        help="pointer, adapters, or dspark, which other engines run too; "
        "by default it is chosen for you",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    runtime.keep_freed_memory()
    try:
        outcome = library.teach(
            args.model,
            minutes=args.minutes,
            prompts=args.prompts,
            answers=args.answers,
            kind=args.kind,
        )
    except (KeyboardInterrupt, Stopped):
        log.info("Stopped. Run the same command to continue from here")
        raise
    _print_measurements(outcome, bool(args.prompts or args.answers))
    size = sum(path.stat().st_size for path in outcome.run.rglob("*") if path.is_file())
    print(f"{outcome.run} holds {size / 1e6:,.0f} MB for the next teaching run; you may delete it")
    print(_verdict(outcome))


def _print_measurements(outcome: "Outcome", were_given: bool) -> None:
    comparison, test = outcome.comparison, outcome.speed_test
    baseline = "the previous drafter" if outcome.had_drafter else "prompt lookup alone"
    print(
        f"Tokens per step on {comparison.prompts} held-out prompts: {comparison.before:.2f} with "
        f"{baseline}, and {comparison.after:.2f} with the new drafter; the gain's 95% interval is "
        f"{comparison.low:+.2f} to {comparison.high:+.2f}, and must lie above "
        f"{comparison.needed:.2f}"
    )
    speeds = f"{test.speed:.1f} tokens/s against AR's {test.ar_speed:.1f}"
    print(
        f"On {test.prompts} prompts that it did not train on, with "
        f"{'the new drafter' if outcome.stored else 'the previous setup'}: "
        f"{test.tokens_per_step:.2f} tokens per step, and {speeds}, or "
        f"{test.speed / (test.ar_speed or 1):.2f}x; {test.identical} replies are identical"
    )
    if not were_given:
        print(
            "The model generated those prompts itself. Yours may gain less, unless you give "
            "--prompts"
        )
    elif outcome.synthetic_prompts:
        print(
            f"The model generated {outcome.synthetic_prompts} of the held-out prompts, "
            "since yours are too few"
        )


def _verdict(outcome: "Outcome") -> str:
    if outcome.stored and outcome.is_default:
        return f"From now on this model drafts with {outcome.stored}"
    if outcome.stored:
        return (
            "This model has built-in masks, so select the new drafter with --drafter "
            f"{outcome.stored}"
        )
    finding = "is worse" if outcome.comparison.is_worse else "has not been shown to be better"
    start = "the new drafter" if outcome.is_continued else "the previous drafter"
    return (
        f"The new drafter {finding}, so this model drafts as before. The next teaching run of the "
        f"kind {outcome.kind} continues from {start}, with all the data so far"
    )
