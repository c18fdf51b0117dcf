"""`tidar serve`."""

import argparse
import logging
from pathlib import Path
from typing import Any

from tidar_jax.cli import flags
from tidar_jax.engine.decode import decode
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import UsageError, validated
from tidar_jax.serving import batch_output
from tidar_jax.serving.batch_file import decode_file

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("serve", help="decode a prompt, or a file of them")
    flags.add_model_flags(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="raw text to continue")
    prompt.add_argument("--chat", help="a user's message, for the model's chat template")
    prompt.add_argument("--input", type=Path, help="JSONL, or text with a prompt on each line")
    parser.add_argument("--output", type=Path, help="JSONL; the same command resumes it")
    flags.add_decode_flags(parser, DecodeOptions.model_fields)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    given = flags.given(args, DecodeOptions.model_fields)
    options = validated(DecodeOptions, given).model_dump(exclude_unset=True)
    if (args.input is None) != (args.output is None):
        raise UsageError("--input and --output go together")
    return _serve_file(args, options) if args.input else _serve_prompt(args, options)


def _serve_prompt(args: argparse.Namespace, options: dict[str, Any]) -> int:
    model = flags.load_model(args)
    prompt = args.prompt if args.chat is None else [{"role": "user", "content": args.chat}]
    [completion] = decode(model, [prompt], **options)
    print(completion.text)
    log.info(
        "%d tokens in %d steps after the prefill (%s), on %s",
        len(completion.token_ids),
        completion.steps,
        completion.finish_reason,
        model.compute_path,
    )
    return 0


def _serve_file(args: argparse.Namespace, options: dict[str, Any]) -> int:
    job = {"model": args.model, "dtype": args.dtype, **options}
    batch_output.check(args.input, args.output, job)  # before the wait for the model
    model = flags.load_model(args)
    with batch_output.opened(args.input, args.output, job) as output:
        done = decode_file(model, args.input, output, options)
    log.info(
        "%s has %d rows, %d of them errors and %d from before. "
        "Decoded %d tokens in %.1f s, at %.2f tokens per step, on %s",
        *(args.output, done.rows, done.errors, done.resumed),
        *(done.tokens, done.seconds, done.tokens_per_step, model.compute_path),
    )
    return 1 if done.errors else 0
