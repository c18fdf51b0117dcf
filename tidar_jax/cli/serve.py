"""`tidar serve`."""

import argparse
import logging
from typing import Any

from tidar_jax.cli import flags
from tidar_jax.engine.decode import decode
from tidar_jax.engine.options import DecodeOptions
from tidar_jax.errors import validated

log = logging.getLogger(__name__)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("serve", help="decode a prompt")
    flags.add_model_flags(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="raw text to continue")
    prompt.add_argument("--chat", help="a user's message, for the model's chat template")
    flags.add_decode_flags(parser, DecodeOptions.model_fields)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    options = flags.given(args, DecodeOptions.model_fields)
    validated(DecodeOptions, options)  # before the wait for the model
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
