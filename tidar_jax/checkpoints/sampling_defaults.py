"""The sampling settings that a model's makers advise, under the names of our decode options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tidar_jax import files

GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def from_folder(folder: Path) -> dict[str, Any]:
    config = files.read_json(folder / "generation_config.json", optional=True)
    given = {name: config[name] for name in GGUF_KEYS if config.get(name) is not None}
    if config.get("do_sample") is False:
        return given | {"temperature": 0}
    return {"temperature": 1} | given if config.get("do_sample") else given


def from_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {name: metadata[key] for name, key in GGUF_KEYS.items() if key in metadata}
