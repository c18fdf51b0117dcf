"""`tidar chat`: a conversation in the terminal."""

import argparse
import contextlib
import logging
import signal
import sys
import time
from typing import Any

from tidar_jax.cli import flags
from tidar_jax.cli.trace import printable
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.engine.prepare import PromptTooLongError
from tidar_jax.engine.reply import Chunk
from tidar_jax.errors import UsageError
from tidar_jax.stopping import Stopped, caught_signals
from tidar_jax.text.conversation import with_system

log = logging.getLogger(__name__)
NOT_FOR_A_CHAT = {"logprobs", "prompt_logprobs", "continue_final_message"}
NOT_FOR_A_CHAT |= {"tools", "tool_choice", "parallel_tool_calls"}
OPTIONS = [name for name in DecodeOptions.model_fields if name not in NOT_FOR_A_CHAT]
HELP = (
    "Ctrl-C interrupts a reply, /clear starts again, and /exit or Ctrl-D quits. End a line "
    "with \\ to continue on the next."
)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("chat", help="talk with a model in the terminal")
    flags.add_model_flags(parser, positional=True)
    flags.add_mesh_flags(parser)
    parser.add_argument("--system", help="the system message")
    flags.add_flags(parser.add_argument_group("decoding"), DecodeOptions, OPTIONS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    given, model = flags.decode_options(args, OPTIONS), flags.load_model(args)
    if not model.has_chat_template:
        raise UsageError(f"{args.model} has no chat template; try tidar serve --prompt")
    options = flags.with_model_defaults(model, given)
    engine = Engine(model, max_rows=2)
    _warm_up(engine, options)
    with contextlib.suppress(ImportError):  # some builds of Python lack it
        import readline  # noqa: F401  (importing it gives `input` line editing and a history)
    log.info("%s on %s. %s", args.model, model.compute_path, HELP)

    turns: list[dict[str, str]] = []
    while (message := _read()) not in ("/exit", "/quit"):
        if message == "/clear":
            turns = []
        elif message == "/help":
            log.info(HELP)
        elif message:
            asked = [*turns, {"role": "user", "content": message}]
            try:
                reply = _reply(engine, with_system(asked, args.system), options)
                turns = [*asked, {"role": "assistant", "content": reply}]
            except UsageError as error:
                advice = "; /clear starts again" if isinstance(error, PromptTooLongError) else ""
                log.error("That message was left out: %s%s", error, advice)


def _warm_up(engine: Engine, options: dict[str, Any]) -> None:
    """Decodes a short reply, to report bad options and to compile before the first turn."""
    short = options | {"max_new_tokens": 8, "min_tokens": 0}
    engine.add([{"role": "user", "content": "Hello"}], **short)
    while engine.busy:
        _raise_any_error([chunk for _, chunk in engine.step()])


def _raise_any_error(chunks: list[Chunk]) -> None:
    if chunks and (completion := chunks[-1].completion) and completion.error:
        raise completion.error


def _read() -> str:
    """Reads one message. Ctrl-C discards what was typed."""
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            lines.append(input(("… " if lines else "> ") if sys.stdin.isatty() else ""))
    except EOFError:
        if not lines:
            return "/exit"
    except KeyboardInterrupt:
        print()
        return ""
    return "\n".join(line.removesuffix("\\") for line in lines).strip()


def _reply(engine: Engine, turns: list[dict[str, str]], options: dict[str, Any]) -> str:
    """Streams the reply. Signals are handled between steps, so the engine stays usable."""
    job = engine.add(turns, **options)
    chunks, start = list[Chunk](), 0.0
    with caught_signals() as signals:
        while engine.busy and not signals:
            for _, chunk in engine.step():
                start = start if chunks else time.perf_counter()
                chunks.append(chunk)
                print(printable(chunk.reasoning), end="", file=sys.stderr, flush=True)
                print(printable(chunk.text), end="", flush=True)
    engine.abort(job)
    print(flush=True)
    if signal.SIGTERM in signals:
        raise Stopped(signal.SIGTERM)
    _raise_any_error(chunks)
    tokens, done = sum(len(chunk.token_ids) for chunk in chunks), chunks and chunks[-1].completion
    figures = [f"{tokens} tokens"]
    if later := sum(len(chunk.token_ids) for chunk in chunks[1:]):
        steps = max(done.steps if done else len(chunks) - 1, 1)
        figures += [f"{later / (time.perf_counter() - start):.1f} tokens/s"]
        figures += [f"{(tokens - 1) / steps:.2f} tokens per step"]
    figures += (
        ["interrupted"]
        if not done
        else ["reached the token limit"]
        if done.finish_reason == "length"
        else []
    )
    log.info("[%s]", ", ".join(figures))
    return "".join(chunk.text for chunk in chunks)
