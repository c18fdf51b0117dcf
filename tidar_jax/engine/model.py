"""`load`: a model on the device, ready to decode."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.engine import runtime
from tidar_jax.kernels import native
from tidar_jax.model.config import DrafterConfig
from tidar_jax.model.params import Params, for_decoding, mean_mask, shortlist_weights
from tidar_jax.model.transformer import Transformer
from tidar_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Model:
    params: Params = field(repr=False)
    """The pytree that `decode_tokens` takes."""
    tokenizer: Tokenizer | None = field(repr=False)
    can_draft: bool
    """Whether it was trained to. Any model decodes exactly in TiDAR mode; only these gain by it."""
    compute_path: str
    """What it runs on, in words."""


def load(source: str | Path, *, dtype: Any = None, drafter: str | Path | None = None) -> Model:
    """Loads a Hugging Face name or folder, an export, or a run folder.

    Args:
        source: A drafter's run folder stands for its backbone with that drafter.
        dtype: "float32" is the exact mode, and the default on a CPU. "bfloat16" is the default on
            an accelerator.
        drafter: A `drafter.safetensors` trained for this backbone, or the run folder that holds it.
    """
    dtype = runtime.compute_dtype(dtype)
    return place(read_model(source, drafter), dtype)


def place(stored: StoredModel, dtype: Any) -> Model:
    """Moves a stored model to the device, on the fastest path that fits."""
    runtime.keep_compilations()
    # An untrained mask is used as the backbone is used to: to predict the next token.
    drafter = stored.drafter or StoredDrafter(
        DrafterConfig(draft_len=1, shift=1), {"masks": mean_mask(stored.backbone)}
    )
    weights = {"backbone": stored.backbone, "drafter": drafter.weights}
    if drafter.shortlist is not None:
        weights["shortlist"] = shortlist_weights(stored.backbone, drafter.shortlist)

    cpu_kernels, path = _choose_path(dtype)
    params = for_decoding(Transformer(stored.config, drafter.config, dtype, cpu_kernels), weights)
    return Model(params, stored.tokenizer, stored.drafter is not None, f"{path}, {dtype.dtype}")


def _choose_path(dtype: Any) -> tuple[bool, str]:
    if not runtime.on_cpu():
        return False, f"XLA on {jax.local_devices()[0].device_kind}"
    if dtype != jnp.float32:
        return False, "XLA on the CPU (the kernels take float32 only)"
    if instructions := native.instruction_set():
        return True, f"CPU kernels ({instructions})"
    return False, "XLA on the CPU (the kernels are not available, or TIDAR_KERNELS is off)"
