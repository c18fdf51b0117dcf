"""Converts a model's recommended sampling settings to and from our decode options."""

from collections.abc import Mapping
from typing import Any

GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def from_generation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the decode options for the contents of a `generation_config.json`."""
    given = {name: config[name] for name in GGUF_KEYS if config.get(name) is not None}
    if config.get("do_sample") is False:
        return given | {"temperature": 0}
    return {"temperature": 1} | given if config.get("do_sample") else given


def as_generation(options: Mapping[str, Any]) -> dict[str, Any]:
    if options.get("temperature") == 0:
        return {"do_sample": False} | {
            k: v for k, v in options.items() if k == "repetition_penalty"
        }
    return {"do_sample": True, **options} if options else {}


def as_gguf(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        GGUF_KEYS[name]: max(int(value), 0) if name == "top_k" else float(value)
        for name, value in options.items()
    }


def from_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {name: metadata[key] for name, key in GGUF_KEYS.items() if key in metadata}
