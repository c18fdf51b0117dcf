"""`tidar teach`."""

import argparse
import logging
import time
from typing import Any

from tidar_jax.engine import runtime
from tidar_jax.errors import UsageError
from tidar_jax.stopping import Stopped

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
        before, after, stored, race, are_new, is_found, folder = teach(
            args.model, args.minutes, args.prompts, began
        )
    except (KeyboardInterrupt, Stopped):
        log.info("Stopped. The same command goes on from what this has learned")
        raise
    if before and after:
        print(f"Tokens per step in a chain: {before:.2f} before this lesson, {after:.2f} after")
    speeds = f"{race.speed:.1f} tokens/s against AR's {race.ar_speed:.1f}"
    which = "that it did not train on" if are_new else "that it trained on, for want of others"
    print(
        f"On {race.prompts} prompts {which}: {race.tokens_per_step:.2f} tokens "
        f"per step, and {speeds}, or {race.speed / (race.ar_speed or 1):.2f}x; "
        f"{race.identical} replies are identical"
    )
    if not args.prompts:
        print("It wrote those prompts itself. Yours may gain less, unless you give --prompts")
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{folder} holds {size / 1e6:,.0f} MB for the next lesson; you may delete it")
    if not stored:
        print(f"The drafter that was there is no worse, and stays. This lesson's is in {folder}")
    elif is_found:
        print(f"From now on this model drafts with {stored}")
    else:
        print(f"This model has masks of its own, so name the new drafter: --drafter {stored}")
