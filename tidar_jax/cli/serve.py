"""`tidar serve`."""

import argparse
import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

from tidar_jax.cli import flags
from tidar_jax.cli.trace import Trace
from tidar_jax.decoding.settings import NO_LIMIT
from tidar_jax.engine.decode import stream
from tidar_jax.engine.engine import Engine
from tidar_jax.engine.loading.model import Model
from tidar_jax.engine.options import DecodeOptions, EngineOptions
from tidar_jax.engine.prepare import check_options
from tidar_jax.engine.prompt_cache.cache import PromptCache, PromptCacheOptions
from tidar_jax.engine.shared import shared_engine
from tidar_jax.errors import UsageError, validated
from tidar_jax.serving import batch_output
from tidar_jax.serving.apis.call import Defaults
from tidar_jax.serving.batch_file import decode_file
from tidar_jax.serving.batch_formats import format_for
from tidar_jax.serving.batch_input import BatchInput
from tidar_jax.serving.batch_replicas import BatchReplicas
from tidar_jax.serving.batch_rows import RowParser, result_row
from tidar_jax.serving.server_options import ServerOptions
from tidar_jax.stopping import caught_signals
from tidar_jax.text.conversation import with_system

log = logging.getLogger(__name__)
AS_JSON = {"logprobs", "prompt_logprobs", "tools"}
"""With any of these options, a single prompt's result is printed as JSON, like a batch row."""
INPUT_FLAGS = ("prompt_column", "template", "option_columns")


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("serve", help="decode a prompt or a file, or serve HTTP")
    flags.add_model_flags(parser)
    flags.add_mesh_flags(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="raw text to continue")
    prompt.add_argument("--chat", help="a user's message, for the model's chat template")
    prompt.add_argument(
        "--input", type=Path, help="JSONL, JSON, CSV, TSV, or text with one prompt per line"
    )
    prompt.add_argument("--http", action="store_true", help="serve OpenAI's and Anthropic's APIs")
    parser.add_argument("--output", type=Path, help="JSONL, .csv or .tsv; a rerun resumes it")
    parser.add_argument("--as-chat", action="store_true", help="send each prompt as a user message")
    parser.add_argument("--system", help="the system message for chats that have none")
    parser.add_argument(
        "--defaults",
        choices=["model"],
        help="use the model's sampling settings and lift the token limit, as --http does",
    )
    parser.add_argument("--trace", action="store_true", help="colour anchors and drafts")
    flags.add_flags(parser.add_argument_group("decoding"), DecodeOptions)
    flags.add_flags(parser.add_argument_group("prompt cache"), PromptCacheOptions)
    batch = parser.add_argument_group("with --input")
    from_columns = batch.add_mutually_exclusive_group()
    from_columns.add_argument("--prompt-column", metavar="NAME", help="the column with the prompt")
    from_columns.add_argument("--template", help='a user message, such as "Translate: {text}"')
    batch.add_argument(
        "--option-columns",
        nargs="+",
        action="extend",
        type=str.lower,
        metavar="NAME",
        help="the table columns to treat as decode options instead of data",
    )
    engines = parser.add_argument_group("with --http or --input")
    engines.add_argument(
        "--replicas",
        type=flags.positive,
        metavar="N",
        help="divide the devices among N engines; the mesh and the engine's sizes are for each",
    )
    flags.add_flags(engines, EngineOptions)
    flags.add_flags(parser.add_argument_group("with --http"), ServerOptions)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    options = flags.decode_options(args, DecodeOptions.model_fields)
    if args.as_chat and args.http:
        raise UsageError("--as-chat needs --input or --prompt")
    if (args.input is None) != (args.output is None):
        raise UsageError("--input and --output go together")
    if not args.http and (misplaced := flags.given(args, ServerOptions.model_fields)):
        raise UsageError(f"--{next(iter(misplaced)).replace('_', '-')} needs --http")
    if not args.input and (misplaced := flags.given(args, INPUT_FLAGS)):
        raise UsageError(f"--{next(iter(misplaced)).replace('_', '-')} needs --input")
    if not (args.http or args.input) and (
        misplaced := flags.given(args, [*EngineOptions.model_fields, "replicas"])
    ):
        raise UsageError(f"--{next(iter(misplaced)).replace('_', '-')} needs --http or --input")
    args.sizes = validated(EngineOptions, flags.given(args, EngineOptions.model_fields))
    if args.trace and (args.http or args.input or AS_JSON & options.keys()):
        raise UsageError("--trace needs --prompt or --chat, and no --logprobs or --tools")
    if args.prompt_cache_gb and args.prompt_cache is None:
        raise UsageError("--prompt-cache-gb needs --prompt-cache")
    on_disk = validated(PromptCacheOptions, flags.given(args, PromptCacheOptions.model_fields))
    args.prompt_folder = on_disk.open_folder()
    return (_serve_http if args.http else _serve_file if args.input else _serve_prompt)(
        args, options
    )


def _load(args: argparse.Namespace, options: dict[str, Any]) -> tuple[Model, Defaults]:
    model = flags.load_model(args)
    if args.defaults or (args.http and options.get("temperature") != 0):
        options = flags.with_model_defaults(model, options)
    elif args.http:  # plain greedy decoding, without the model's recommended penalty
        options = {"max_new_tokens": NO_LIMIT, **options}
    check_options(model, DecodeOptions(**options))
    if (args.as_chat or args.system is not None) and not model.has_chat_template:
        raise UsageError("--as-chat and --system need a model with a chat template")
    return model, Defaults(options, args.system)


def _engines(args: argparse.Namespace, models: list[Model]) -> list[Engine]:
    cache = PromptCache(args.prompt_folder, models[0]) if args.prompt_folder else None
    return [Engine(model, **args.sizes.model_dump(), prompt_cache=cache) for model in models]


def _serve_prompt(args: argparse.Namespace, options: dict[str, Any]) -> int:
    model, (options, system) = _load(args, options)
    prompt, as_json = args.prompt if args.chat is None else args.chat, AS_JSON & options.keys()
    if not (raw := args.chat is None and system is None and not args.as_chat):
        prompt = with_system([{"role": "user", "content": prompt}], system)
    if args.prompt_folder:
        [shared_engine(model).engine] = _engines(args, [model])
    chunks = stream(model, prompt, **options)
    trace = Trace(model.tokenizer, raw) if args.trace and model.tokenizer else None
    if trace:
        log.info(trace.legend())
    for chunk in chunks:
        if not as_json:
            print("" if trace else chunk.reasoning, end="", file=sys.stderr, flush=True)
            print(trace.show(chunk) if trace else chunk.text, end="", flush=True)
    completion = chunk.completion
    assert completion
    print(json.dumps(result_row(completion)) if as_json else "", flush=True)
    shared_engine(model).engine.flush()
    if raw and not completion.text and not as_json and model.has_chat_template:
        log.warning("This chat model got raw text; --chat sends it as a user's message")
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
    job |= flags.given(args, ["quantize", "system", "defaults", "prompt_column", "template"])
    job |= flags.given(args, ["kv_cache_dtype"])
    job |= {"as_chat": True} if args.as_chat else {}
    job |= {"option_columns": sorted(set(args.option_columns))} if args.option_columns else {}
    # Fail early, before loading the model.
    record = batch_output.check(args.input, args.output, job)
    if columns := record.get("implied", {}).get("option_columns"):
        log.warning(
            "This job resumes as it began, with these columns as options: %s", ", ".join(columns)
        )
    source = BatchInput(
        args.input, **{name: record[name] for name in INPUT_FLAGS if name in record}
    )
    contents = source.survey()
    output_format = format_for(args.output, source, contents, options)
    model, defaults = _load(args, options)
    job["checkpoint"] = model.fingerprint
    as_chat = args.as_chat or (args.template is not None and model.has_chat_template)
    parser = RowParser(model, args.model, defaults, as_chat=as_chat)
    with batch_output.opened(source, args.output, job, output_format) as output:
        engines = _engines(args, flags.replicas_of(model, args.replicas))
        done = decode_file(BatchReplicas(engines), parser, source, output, contents.rows)
    for engine in engines:
        engine.flush()
    log.info(
        "%s has %d rows, %d of them errors and %d from before. "
        "Decoded %d tokens in %.1f s, at %.2f tokens per step, on %s",
        *(args.output, done.rows, done.errors, done.resumed),
        *(done.tokens, done.seconds, done.tokens_per_step, model.compute_path),
    )
    return 1 if done.errors else 0


def _serve_http(args: argparse.Namespace, options: dict[str, Any]) -> int:
    key = {"api_key": [os.environ["TIDAR_API_KEY"]]} if "TIDAR_API_KEY" in os.environ else {}
    settings = validated(ServerOptions, key | flags.given(args, ServerOptions.model_fields))
    try:
        from tidar_jax.serving import recording, server
    except ModuleNotFoundError as error:
        raise UsageError(
            f'{error}; --http needs the extra: pip install "tidar-jax[http]"'
        ) from None
    if settings.record_path:
        recording.check_writable(settings.record_path)
    with server.listen(settings) as listener:
        (model, defaults), name = _load(args, options), settings.served_name or args.model
        models = flags.replicas_of(model, args.replicas)
        with caught_signals() as signals:
            server.serve(
                models,
                name,
                defaults,
                settings,
                args.sizes,
                args.prompt_folder,
                listener,
                lambda: bool(signals),
            )
    return 0
