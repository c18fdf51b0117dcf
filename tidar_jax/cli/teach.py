"""`tidar teach`."""

import argparse
import logging
import time
from typing import TYPE_CHECKING, Any

from tidar_jax.engine.loading import runtime
from tidar_jax.errors import UsageError
from tidar_jax.stopping import Stopped

if TYPE_CHECKING:
    from tidar_jax.training.teach.lesson import Outcome

log = logging.getLogger(__name__)
MOST_MINUTES = 100_000


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "teach",
        help="teach a model to draft, and keep the drafter where it is found unasked",
        epilog="Running it again improves the drafter.",
    )
    parser.add_argument("model", metavar="MODEL", help="a name, a folder, a GGUF file or a LoRA")
    parser.add_argument(
        "--minutes", type=float, default=10.0, help="how long it takes; by default 10"
    )
    parser.add_argument(
        "--prompts", metavar="FILE", help="like your own; else the model writes some"
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not 0 < args.minutes <= MOST_MINUTES:
        raise UsageError(f"--minutes must be above 0, and at most {MOST_MINUTES:,}")
    began = time.monotonic()
    runtime.keep_freed_memory()
    from tidar_jax.training.teach.lesson import teach

    try:
        outcome = teach(args.model, args.minutes, args.prompts, began)
    except (KeyboardInterrupt, Stopped):
        log.info("Stopped. The same command goes on from what this has learned")
        raise
    _print_measurements(outcome, bool(args.prompts))
    size = sum(path.stat().st_size for path in outcome.run.rglob("*") if path.is_file())
    print(f"{outcome.run} holds {size / 1e6:,.0f} MB for the next lesson; you may delete it")
    print(_verdict(outcome))


def _print_measurements(outcome: "Outcome", were_given: bool) -> None:
    comparison, race = outcome.comparison, outcome.race
    baseline = "the drafter that was there" if outcome.had_drafter else "prompt lookup alone"
    print(
        f"Tokens per step on {comparison.prompts} held-out prompts: {comparison.before:.2f} with "
        f"{baseline}, and {comparison.after:.2f} with the new drafter; the gain's 95% interval is "
        f"{comparison.low:+.2f} to {comparison.high:+.2f}, and must lie above "
        f"{comparison.needed:.2f}"
    )
    speeds = f"{race.speed:.1f} tokens/s against AR's {race.ar_speed:.1f}"
    print(
        f"On {race.prompts} prompts that it did not train on, with "
        f"{'the new drafter' if outcome.stored else 'what it had before'}: "
        f"{race.tokens_per_step:.2f} tokens per step, and {speeds}, or "
        f"{race.speed / (race.ar_speed or 1):.2f}x; {race.identical} replies are identical"
    )
    if not were_given:
        print("It wrote those prompts itself. Yours may gain less, unless you give --prompts")
    elif outcome.own_prompts:
        print(f"It wrote {outcome.own_prompts} of the held-out prompts, since yours are too few")


def _verdict(outcome: "Outcome") -> str:
    if outcome.stored and outcome.is_found:
        return f"From now on this model drafts with {outcome.stored}"
    if outcome.stored:
        return f"This model has masks of its own, so name the new one: --drafter {outcome.stored}"
    finding = "is worse" if outcome.comparison.is_worse else "has not been shown to be better"
    start = "the new drafter" if outcome.is_continued else "the one that was there"
    return (
        f"The new drafter {finding}, so this model drafts as before. The next lesson goes on from "
        f"{start}, with all the answers so far"
    )
