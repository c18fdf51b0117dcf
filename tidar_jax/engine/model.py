"""`load`: a model on the device, ready to decode."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tidar_jax.checkpoints.sources import read_model, with_shipped_drafter
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.decoding.rows import Shape, compile_between
from tidar_jax.decoding.state import Plan
from tidar_jax.engine import runtime
from tidar_jax.engine.prefixes import Prefixes
from tidar_jax.errors import validated
from tidar_jax.kernels import native
from tidar_jax.model.config import DrafterConfig
from tidar_jax.model.params import Params, for_decoding, mean_mask, shortlist_weights
from tidar_jax.model.sharding import MeshSection, make_mesh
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
    fingerprint: str = field(repr=False)
    """Of the backbone's weights."""
    prefixes: Prefixes = field(default_factory=Prefixes, init=False, repr=False)
    compiled: set[tuple[Plan, Shape]] = field(default_factory=set, init=False, repr=False)
    """Each `advance` that has run."""
    best_plans: dict[Any, Plan] = field(default_factory=dict, init=False, repr=False)
    cache_shapes: set[Shape] = field(default_factory=set, init=False, repr=False)

    def meet(self, shape: Shape) -> None:
        """Compiles the moves to and from a new shape of cache, so that once every shape has been
        seen, no order of requests compiles anything."""
        if shape not in self.cache_shapes:
            self.cache_shapes.add(shape)
            for other in list(self.cache_shapes):
                compile_between(self.params, shape, other)

    def with_config(self, **changes: Any) -> "Model":
        """The same weights with, say, a shorter `context_len` or other `end_tokens`."""
        config = replace(self.params.config, **changes)
        module = self.params.module.clone(config=config)
        return replace(self, params=self.params.replace(module=module))


def load(
    source: str | Path,
    *,
    dtype: Any = None,
    drafter: str | Path | None = None,
    mesh: Mapping[str, int] | None = None,
) -> Model:
    """Loads a Hugging Face name or folder, an export, or a run folder.

    Args:
        source: A drafter's run folder stands for its backbone with that drafter.
        dtype: "float32" is the exact mode, and the default on a CPU. "bfloat16" is the default on
            an accelerator.
        drafter: A `drafter.safetensors` trained for this backbone, or the run folder that holds it.
            The package's own, for SmolLM2-135M-Instruct, is found without being named.
        mesh: Splits the model over this process's devices, as in training: `{"tensor": 4}`.
    """
    dtype, devices = runtime.compute_dtype(dtype), None
    if mesh is not None:
        devices = make_mesh(**validated(MeshSection, mesh, "mesh.").model_dump())
    return place(with_shipped_drafter(read_model(source, drafter)), dtype, devices)


def place(stored: StoredModel, dtype: Any, mesh: Mesh | None = None) -> Model:
    """Moves a stored model to the device, on the fastest path that fits."""
    runtime.keep_compilations()
    # An untrained mask is used as the backbone is used to: to predict the next token.
    drafter = stored.drafter or StoredDrafter(
        DrafterConfig(draft_len=1, shift=1), {"masks": mean_mask(stored.backbone)}
    )
    weights = {"backbone": stored.backbone, "drafter": drafter.weights}
    if drafter.shortlist is not None:
        weights["shortlist"] = shortlist_weights(stored.backbone, drafter.shortlist)

    cpu_kernels, path = _choose_path(dtype, mesh)
    params = for_decoding(
        Transformer(stored.config, drafter.config, dtype, cpu_kernels), weights, mesh
    )
    can_draft, path = stored.drafter is not None, f"{path}, {dtype.dtype}"
    return Model(params, stored.tokenizer, can_draft, path, stored.fingerprint())


def _choose_path(dtype: Any, mesh: Mesh | None) -> tuple[bool, str]:
    if mesh is not None:
        sizes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
        return False, f"XLA on {mesh.size} of {jax.local_devices()[0].device_kind} ({sizes})"
    if not runtime.on_cpu():
        return False, f"XLA on {jax.local_devices()[0].device_kind}"
    if dtype != jnp.float32:
        return False, "XLA on the CPU (the kernels take float32 only)"
    if instructions := native.instruction_set():
        return True, f"CPU kernels ({instructions})"
    return False, "XLA on the CPU (the kernels are not available, or TIDAR_KERNELS is off)"
