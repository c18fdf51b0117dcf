"""Flags that several commands share."""

import argparse
import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tidar_jax import files
from tidar_jax.decoding.settings import NO_LIMIT
from tidar_jax.engine.loading.devices import copied_to, replica_groups
from tidar_jax.engine.loading.model import Model, load
from tidar_jax.engine.options import JSON_OPTIONS, DecodeOptions
from tidar_jax.errors import Section, validated
from tidar_jax.model.sharding import MeshSection


def add_model_flags(
    parser: argparse.ArgumentParser,
    default: str | None = None,
    required: bool = True,
    positional: bool = False,
) -> None:
    meaning = "a Hugging Face name or folder, a GGUF file or owner/repo:Q4_K_M, an export, or a run"
    if positional:
        parser.add_argument("model", metavar="MODEL", help=meaning)
    else:
        required = required and default is None
        parser.add_argument("--model", default=default, required=required, help=meaning)
    parser.add_argument(
        "--drafter",
        help="a drafter's file, folder or Hugging Face name: ours, DFlash or DSpark",
    )
    parser.add_argument("--dtype", help="float32, the default on a CPU, or bfloat16")
    parser.add_argument("--quantize", help="int8 or int4: quantise the weights while loading them")
    parser.add_argument(
        "--kv-cache-dtype", help="auto, the default, or int8: cache keys and values in 8 bits"
    )


def add_mesh_flags(parser: argparse.ArgumentParser) -> None:
    for axis in MeshSection.model_fields:
        parser.add_argument(f"--mesh.{axis}", metavar="N", help="shard the model, as in training")


def load_model(args: argparse.Namespace) -> Model:
    """With `--replicas`, this is the first replica's model."""
    sizes = {axis: getattr(args, f"mesh.{axis}", None) for axis in MeshSection.model_fields}
    mesh = {axis: size for axis, size in sizes.items() if size is not None}
    mesh = mesh and validated(MeshSection, mesh, "mesh.").model_dump()
    devices = replica_groups(args.replicas)[0] if getattr(args, "replicas", None) else None
    options = given(args, ["dtype", "drafter", "quantize", "kv_cache_dtype"])
    return load(args.model, devices=devices, mesh=mesh or None, **options)


def replicas_of(model: Model, count: int | None) -> list[Model]:
    """The model from `load_model`, and a copy for each other replica."""
    others = replica_groups(count)[1:] if count else []
    copies = [copied_to(model.params, devices) for devices in others]
    return [model, *(dataclasses.replace(model, params=params) for params in copies)]


def add_flags(parser: Any, section: type[Section], names: Collection[str] | None = None) -> None:
    """Adds a flag for each field, or for those in `names`. The section parses the values later."""
    for name in section.model_fields if names is None else names:
        field = section.model_fields[name]
        meaning = str(field.description).removesuffix(".")
        default = "" if field.default in (None, []) else f" (default {field.default})"
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            action="append" if field.default == [] else "store",
            **{"nargs": "?", "const": "true"} if field.annotation is bool else {},
            help=f"{meaning}{default}",
        )


def decode_options(args: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """The given decode options, validated. A grammar, prediction or JSON may be a file name."""
    options = given(args, names)
    for name in options.keys() & {*JSON_OPTIONS, "grammar", "prediction"}:
        if os.path.isfile(options[name]):  # noqa: PTH113  (Path raises for a long text)
            options[name] = files.read_text(Path(options[name]))
    return validated(DecodeOptions, options).model_dump(mode="json", exclude_unset=True)


def with_model_defaults(model: Model, options: dict[str, Any]) -> dict[str, Any]:
    """Defaults to the model's recommended sampling settings, and to no token limit."""
    recommended = dict(model.sampling_defaults)
    if options.get("mode") == "diffusion":  # diffusion mode does not support penalties
        recommended.pop("repetition_penalty", None)
    merged = {"max_new_tokens": NO_LIMIT, **recommended, **options}
    validated(DecodeOptions, merged, "with the model's own sampling settings, ")
    return merged


def given(args: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)
