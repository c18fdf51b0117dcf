"""`tidar serve`."""

import argparse
import json
import logging
import os
from pathlib import Path
from typing import Any

from tidar_jax.cli import flags
from tidar_jax.cli.trace import Trace
from tidar_jax.engine.decode import stream
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.options import DecodeOptions, EngineOptions
from tidar_jax.engine.requests import check_options
from tidar_jax.errors import UsageError, validated
from tidar_jax.serving import batch_output
from tidar_jax.serving.batch_file import decode_file
from tidar_jax.serving.batch_rows import result_row
from tidar_jax.serving.server_options import ServerOptions
from tidar_jax.stopping import caught_signals

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("serve", help="decode a prompt or a file, or serve HTTP")
    flags.add_model_flags(parser)
    flags.add_mesh_flags(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="raw text to continue")
    prompt.add_argument("--chat", help="a user's message, for the model's chat template")
    prompt.add_argument("--input", type=Path, help="JSONL, or text with a prompt on each line")
    prompt.add_argument("--http", action="store_true", help="serve OpenAI's API")
    parser.add_argument("--output", type=Path, help="JSONL; the same command resumes it")
    parser.add_argument("--trace", action="store_true", help="colour anchors and drafts")
    flags.add_flags(parser.add_argument_group("decoding"), DecodeOptions)
    flags.add_flags(parser.add_argument_group("with --http or --input"), EngineOptions)
    flags.add_flags(parser.add_argument_group("with --http"), ServerOptions)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    given = flags.given(args, DecodeOptions.model_fields)
    options = validated(DecodeOptions, given).model_dump(exclude_unset=True)
    if (args.input is None) != (args.output is None):
        raise UsageError("--input and --output go together")
    if not args.http and (stray := flags.given(args, ServerOptions.model_fields)):
        raise UsageError(f"--{next(iter(stray)).replace('_', '-')} needs --http")
    if not (args.http or args.input) and (stray := flags.given(args, EngineOptions.model_fields)):
        raise UsageError(f"--{next(iter(stray)).replace('_', '-')} needs --http or --input")
    args.sizes = validated(EngineOptions, flags.given(args, EngineOptions.model_fields))
    if args.trace and (args.http or args.input or "logprobs" in options):
        raise UsageError("--trace needs --prompt or --chat, and no --logprobs")
    return (_serve_http if args.http else _serve_file if args.input else _serve_prompt)(
        args, options
    )


def _serve_prompt(args: argparse.Namespace, options: dict[str, Any]) -> int:
    model = flags.load_model(args)
    prompt = args.prompt if args.chat is None else [{"role": "user", "content": args.chat}]
    chunks = stream(model, prompt, **options)
    trace = Trace(model.tokenizer) if args.trace and model.tokenizer else None
    if trace:
        log.info(trace.legend())
    for chunk in chunks:
        if "logprobs" not in options:
            print(trace.show(chunk) if trace else chunk.text, end="", flush=True)
    completion = chunk.completion
    assert completion
    print(json.dumps(result_row(completion)) if "logprobs" in options else "", flush=True)
    log.info(
        "%d tokens in %d steps after the prefill (%s), on %s",
        len(completion.token_ids),
        completion.steps,
        completion.finish_reason,
        model.compute_path,
    )
    return 0


def _serve_file(args: argparse.Namespace, options: dict[str, Any]) -> int:
    job = {"model": args.model, "drafter": args.drafter, "dtype": args.dtype, **options}
    job |= flags.given(args, ["quantize"])
    batch_output.check(args.input, args.output, job)  # before the wait for the model
    model = flags.load_model(args)
    check_options(model, DecodeOptions(**options))
    job["checkpoint"] = model.fingerprint
    with batch_output.opened(args.input, args.output, job) as output:
        done = decode_file(Engine(model, **args.sizes.model_dump()), args.input, output, options)
    log.info(
        "%s has %d rows, %d of them errors and %d from before. "
        "Decoded %d tokens in %.1f s, at %.2f tokens per step, on %s",
        *(args.output, done.rows, done.errors, done.resumed),
        *(done.tokens, done.seconds, done.tokens_per_step, model.compute_path),
    )
    return 1 if done.errors else 0


def _serve_http(args: argparse.Namespace, options: dict[str, Any]) -> int:
    key = {"api_key": os.environ.get("TIDAR_API_KEY")}
    settings = validated(ServerOptions, key | flags.given(args, ServerOptions.model_fields))
    try:
        from tidar_jax.serving import server
    except ModuleNotFoundError as error:
        raise UsageError(
            f'{error}; --http needs the extra: pip install "tidar-jax[http]"'
        ) from None
    with server.listen(settings) as listener:
        model = flags.load_model(args)
        with caught_signals() as signals:
            server.serve(
                model, args.model, options, settings, args.sizes, listener, lambda: bool(signals)
            )
    return 0
