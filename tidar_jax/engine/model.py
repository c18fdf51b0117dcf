"""`load`: a model on the device, ready to decode."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from tidar_jax.checkpoints.drafters import with_shipped_drafter
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.decoding.rows import Shape, compile_between
from tidar_jax.decoding.state import Plan
from tidar_jax.engine import runtime
from tidar_jax.engine.prefixes import Prefixes
from tidar_jax.errors import validated
from tidar_jax.kernels import native
from tidar_jax.kernels.layer import LANES
from tidar_jax.model.config import COPYING_ALONE, BackboneConfig
from tidar_jax.model.host_weights import shortlist_weights
from tidar_jax.model.params import Params
from tidar_jax.model.placing import for_decoding
from tidar_jax.model.rounding import block_formats, check_quantization, quantized
from tidar_jax.model.sharding import MeshSection, make_mesh
from tidar_jax.model.transformer import Transformer
from tidar_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Model:
    params: Params = field(repr=False)
    """The pytree that `decode_tokens` takes."""
    tokenizer: Tokenizer | None = field(repr=False)
    can_draft: bool
    """Whether it has a trained drafter. One without drafts by copying from its context."""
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
    quantize: str | None = None,
) -> Model:
    """Loads a Hugging Face name or folder, a GGUF file, an export, or a run folder.

    Args:
        source: `owner/repo:Q4_K_M` is a GGUF file on the hub. A drafter's run folder stands for its
            backbone with that drafter.
        dtype: "float32" is the exact mode, and the default on a CPU. "bfloat16" is the default on
            an accelerator.
        drafter: A `drafter.safetensors` trained for this backbone or for one of the same shapes
            and tokenizer, or the run folder that holds it. The package's own, for SmolLM2's 135M
            and 1.7B Instruct models, are found without being named.
        mesh: Splits the model over this process's devices, as in training: `{"tensor": 4}`.
        quantize: "int8" or "int4" rounds the weights while they load, which changes the text.
    """
    dtype, devices = runtime.compute_dtype(dtype), None
    check_quantization(quantize)
    if mesh is not None:
        devices = make_mesh(**validated(MeshSection, mesh, "mesh.").model_dump())
    return place(with_shipped_drafter(read_model(source, drafter)), dtype, devices, quantize)


def place(
    stored: StoredModel, dtype: Any, mesh: Mesh | None = None, quantize: str | None = None
) -> Model:
    """Moves a stored model to the device, on the fastest path that fits."""
    runtime.keep_compilations()
    backbone, fingerprint = (
        quantized(stored.backbone, stored.config, quantize),
        stored.fingerprint(),
    )
    drafter = stored.drafter or StoredDrafter(COPYING_ALONE, {})
    weights = {"backbone": backbone, "drafter": drafter.weights}
    if drafter.shortlist is not None:
        weights["shortlist"] = shortlist_weights(stored.backbone, drafter.shortlist)

    formats = block_formats(backbone)
    cpu_kernels, path = _choose_path(dtype, mesh, stored.config, bool(formats))
    half_cache = cpu_kernels and bool(formats)
    module = Transformer(stored.config, drafter.config, dtype, cpu_kernels, half_cache=half_cache)
    path = f"{path}, {dtype.dtype}" + (f" on {' and '.join(formats)} weights" if formats else "")
    fingerprint = f"{fingerprint}-{quantize}" if quantize else fingerprint
    params = for_decoding(module, weights, mesh)
    return Model(params, stored.tokenizer, stored.drafter is not None, path, fingerprint)


def _choose_path(
    dtype: Any, mesh: Mesh | None, config: BackboneConfig, quantised: bool
) -> tuple[bool, str]:
    if mesh is not None:
        sizes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
        return False, f"XLA on {mesh.size} of {jax.local_devices()[0].device_kind} ({sizes})"
    if not runtime.on_cpu():
        return False, f"XLA on {jax.local_devices()[0].device_kind}"
    if dtype != jnp.float32:
        return False, "XLA on the CPU (the kernels take float32 only)"
    if quantised and config.head_dim % LANES:
        # XLA would do their attention, and the kernels' rounding would magnify its last bits.
        return False, f"XLA on the CPU (the integer kernels need heads of a multiple of {LANES})"
    if instructions := native.instruction_set():
        return True, f"CPU kernels ({instructions})"
    return False, "XLA on the CPU (the kernels are not available, or TIDAR_KERNELS is off)"
