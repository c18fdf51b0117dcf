"""Merges a LoRA that PEFT saved into its base's tensors, so that they compute what PEFT does."""

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, PositiveInt

from tidar_jax import files
from tidar_jax.checkpoints.stored import open_safetensors
from tidar_jax.errors import UsageError, validated
from tidar_jax.model.host_weights import Deferred, floats

FILES = CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
IMPLIED_BY_TENSORS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "lora_bias", "ensure_weight_tying"),
)
IGNORED_KEYS = (
    *("auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("eva_config", "megatron_core", "qalora_group_size"),
    "fan_in_fan_out",  # PEFT switches it off for the layers that these families have
)
ALLOWED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    # Other initialisations, such as PiSSA's and LoftQ's, also change the base's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
"""The supported values of these options. Any unknown option that is switched on is refused."""


class Config(BaseModel, allow_inf_nan=False):
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8.0
    rank_pattern: dict[re.Pattern, PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        rank = math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / rank


def is_lora(folder: Path) -> bool:
    """Whether the folder is a LoRA. One with model weights is a model, even with adapter files."""
    return (folder / CONFIG).exists() and not any(folder.glob("model*.safetensors"))


def read_config(folder: Path) -> Config:
    raw = files.read_json(folder / CONFIG)
    if raw.get("target_parameters"):
        raise UsageError(
            f"{CONFIG} sets target_parameters, as PEFT does for a LoRA on experts or their router, "
            "and that is not implemented; merge it with PEFT's merge_and_unload and load the result"
        )
    for key, value in raw.items():
        known = key in (*Config.model_fields, *IMPLIED_BY_TENSORS, *IGNORED_KEYS)
        if value and not known and value not in ALLOWED.get(key, ()):
            raise UsageError(f"{CONFIG} sets {key} = {value}, which is not implemented")
    return validated(Config, raw, f"{CONFIG}: ")


def read_tensors(folder: Path) -> dict[str, Deferred]:
    if not (folder / WEIGHTS).exists():
        raise UsageError(f"{folder} has no {WEIGHTS}; pickled weights are never loaded")
    found = open_safetensors(folder / WEIGHTS)[0]
    return {name.removeprefix("base_model.model."): tensor for name, tensor in found.items()}


def merged(
    base: Mapping[str, Deferred], adapter: Mapping[str, Deferred], folder: Path
) -> dict[str, Deferred]:
    """Returns the base's tensors with the LoRA merged in. Merged tensors are float32.

    `base` must list a tied matrix under both of its names.
    """
    config, unused, result = read_config(folder), dict(adapter), dict(base)
    for name in adapter:
        if (base_name := name.replace(".base_layer.", ".")) in base:  # a full tensor, not factors
            result[base_name] = unused.pop(name)
    for module in sorted({name.partition(".lora_")[0] for name in unused}):
        if (weight := result.get(f"{module}.weight")) is None or len(weight.shape) != 2:
            raise UsageError(f"{folder} has {module}, which is not a matrix of its base model")
        if config.use_dora and f"{module}.lora_embedding_A" in unused:
            raise UsageError(f"use_dora is not implemented for an embedding, such as {module}")
        lora_a, lora_b = take_factors(unused, module, weight.shape, config)
        magnitudes = _take(unused, f"{module}.lora_magnitude_vector") if config.use_dora else None
        rows = functools.partial(_merged_rows, weight, lora_a, lora_b, magnitudes)
        sample = functools.partial(rows, slice(None, None, weight.shape[0] // 4 | 1))
        result[f"{module}.weight"] = Deferred(weight.shape, "float32", rows, sample)
        if f"{module}.lora_B.bias" in unused:
            if f"{module}.bias" not in base:
                raise UsageError(f"lora_bias needs a bias to merge into, and {module} has none")
            bias = np.asarray(result[f"{module}.bias"], np.float32)
            bias = bias + config.scale(module) * _take(unused, f"{module}.lora_B.bias")
            result[f"{module}.bias"] = Deferred(bias.shape, "float32", bias.copy)
    for name in unused:
        raise UsageError(f"{folder} has {name}, which is not implemented")
    return result


def take_factors(
    tensors: dict[str, Deferred], module: str, shape: tuple[int, ...], config: Config
) -> tuple[np.ndarray, np.ndarray]:
    """Pops a module's factors from `tensors`, and returns A and scaled B. The update is B @ A."""
    if f"{module}.lora_embedding_A" in tensors:
        lora_b, lora_a = (_take(tensors, f"{module}.lora_embedding_{side}").T for side in "AB")
    else:
        lora_a, lora_b = (_take(tensors, f"{module}.lora_{side}.weight") for side in "AB")
    rank = config.rank(module)
    if (lora_a.shape, lora_b.shape) != ((rank, shape[1]), (shape[0], rank)):
        raise UsageError(
            f"the LoRA's factors for {module} have the shapes {lora_b.shape} and {lora_a.shape}, "
            f"which do not fit rank {rank} and its base's {shape}"
        )
    return lora_a, lora_b * np.float32(config.scale(module))


def _merged_rows(
    weight: Deferred,
    lora_a: np.ndarray,
    lora_b: np.ndarray,
    magnitudes: Any,
    rows: slice = slice(None),
) -> np.ndarray:
    """Returns rows of the merged matrix. For DoRA, each is rescaled to its learned magnitude."""
    matrix = floats(weight.read()[rows]).astype(np.float32) + lora_b[rows] @ lora_a
    if magnitudes is None:
        return matrix
    return matrix * (magnitudes[rows] / np.linalg.norm(matrix, axis=1))[:, None]


def _take(tensors: dict[str, Deferred], name: str) -> np.ndarray:
    if name not in tensors:
        raise UsageError(f"the LoRA has no {name}")
    return np.array(tensors.pop(name), np.float32)


def _by_pattern(patterns: Mapping[re.Pattern, Any] | None, module: str, default: Any) -> Any:
    """Returns the value of the first pattern that matches the module's name, either whole or from
    after a dot."""
    for key, value in (patterns or {}).items():
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
        if any(key.fullmatch(module, start) for start in starts):
            return value
    return default
