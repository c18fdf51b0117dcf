"""A digest of everything but the text that decides the bits of a model's KV cache.

`Model.fingerprint` would not do. It samples each weight, so it can miss a small edit.
"""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xxhash

from tidar_jax import device
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.model import Model

ARITHMETIC = ("kernels", "model", "drafters", "decoding")
"""The packages whose code computes the cache. Another release of them may round otherwise."""


def identity_of(model: Model) -> bytes:
    """Reads every weight as the device holds it, so it covers quantisation and a merged LoRA."""
    params, module = model.params, model.params.module
    # A drafter that has no store of its own leaves no trace in the cache.
    drafter = params.drafter if params.drafter.cache_stores(module.cache_dtype) else None
    arrays, structure = jax.tree.flatten(params.weights if drafter else params.weights["backbone"])
    names = {field.name for field in dataclasses.fields(module)}
    names -= {"config", "drafter", "parent", "name"}
    facts = (
        dataclasses.asdict(params.config) | {"context_len": None, "end_tokens": None},
        params.config.layer_specs,
        {name: _without_address(getattr(module, name)) for name in sorted(names)},
        (drafter, params.cache_spec, structure, [(x.shape, x.dtype) for x in arrays]),
        (model.compute_path, runtime.processor(), jax.__version__, os.environ.get("XLA_FLAGS")),
    )
    digest = xxhash.xxh3_128(_code_digest() + repr(facts).encode())
    for array in arrays:
        # An accelerator's array would keep its host copy for as long as it lives.
        digest.update(bytes_of(array if device.current().is_host else array.copy()))
    return digest.digest()


def bytes_of(array: Any) -> Any:
    """Waits for an array, and returns its bytes on the host. On a CPU this copies nothing."""
    return np.asarray(array).reshape(-1).view(np.uint8).data


def _without_address(value: Any) -> Any:
    is_plain = isinstance(value, int | float | str | None)
    return value if is_plain else getattr(value, "__name__", type(value).__name__)


@functools.cache
def _code_digest() -> bytes:
    root, digest = Path(__file__).parents[2], xxhash.xxh3_128()
    for path in sorted(path for package in ARITHMETIC for path in (root / package).rglob("*")):
        if path.suffix in (".py", ".so"):
            digest.update(path.read_bytes())
    return digest.digest()
