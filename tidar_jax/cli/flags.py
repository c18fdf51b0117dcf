"""Flags that several commands share."""

import argparse
from collections.abc import Collection
from typing import Any

from tidar_jax.engine.model import Model, load
from tidar_jax.errors import Section
from tidar_jax.model.sharding import MeshSection


def add_model_flags(
    parser: argparse.ArgumentParser, default: str | None = None, required: bool = True
) -> None:
    parser.add_argument(
        "--model",
        default=default,
        required=required and default is None,
        help="a Hugging Face name or folder, a GGUF file or owner/repo:Q4_K_M, an export, or a run",
    )
    parser.add_argument("--drafter", help="a drafter file for the model, or its run folder")
    parser.add_argument("--dtype", help="float32, the exact mode, or bfloat16")
    parser.add_argument("--quantize", help="int8 or int4: round the weights while they load")


def add_mesh_flags(parser: argparse.ArgumentParser) -> None:
    for axis in MeshSection.model_fields:
        parser.add_argument(f"--mesh.{axis}", metavar="N", help="split the model, as in training")


def load_model(args: argparse.Namespace) -> Model:
    sizes = {axis: getattr(args, f"mesh.{axis}", None) for axis in MeshSection.model_fields}
    mesh = {axis: size for axis, size in sizes.items() if size is not None}
    return load(args.model, mesh=mesh or None, **given(args, ["dtype", "drafter", "quantize"]))


def add_flags(parser: Any, section: type[Section], names: Collection[str] | None = None) -> None:
    """One for each field, or for those named. Values stay text, for the section to check."""
    for name in section.model_fields if names is None else names:
        field = section.model_fields[name]
        meaning = str(field.description).removesuffix(".")
        default = "" if field.default in (None, []) else f" (default {field.default})"
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            action="append" if field.default == [] else "store",
            help=f"{meaning}{default}",
        )


def given(args: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)
