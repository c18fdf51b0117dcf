"""`load`: a model on the device, ready to decode."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from tidar_jax.checkpoints.drafters import taught
from tidar_jax.checkpoints.runs.checkpoint_names import checkpoint_of
from tidar_jax.checkpoints.sources import read_model
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.devices import placement
from tidar_jax.engine.loading.paths import choose_path
from tidar_jax.errors import UsageError
from tidar_jax.model.host_weights import Deferred, shortlist_weights
from tidar_jax.model.params import Params
from tidar_jax.model.placing import for_decoding
from tidar_jax.model.quantization import (
    block_formats,
    check_quantization,
    quantized,
    wants_int8_cache,
)
from tidar_jax.model.transformer import Transformer
from tidar_jax.model.weights import Weights
from tidar_jax.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Origin:
    """What it takes to give a loaded model a drafter that is taught later."""

    read: Callable[[], StoredModel]
    fingerprint: str
    quantize: str | None
    taught_folder: Path
    taught_files: taught.FileVersions
    """The drafters that were in that folder when the model was loaded."""

    def reread(self) -> StoredModel:
        if _fingerprint(stored := self.read(), self.quantize) != self.fingerprint:
            raise UsageError("the model's files have changed since it was loaded")
        return stored


@dataclass(frozen=True, eq=False)
class Model:
    """Weights and a tokenizer. Nothing in it changes."""

    params: Params = field(repr=False)
    """The pytree that `decode_tokens` takes."""
    tokenizer: Tokenizer | None = field(repr=False)
    can_draft: bool
    """Whether it has a trained drafter. Without one, it drafts by prompt lookup."""
    compute_path: str
    """A description of the kernels and the dtype that it runs with."""
    fingerprint: str = field(repr=False)
    """A digest of the backbone's weights."""
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The options that its publisher recommends. `decode` uses them only if they are passed."""
    origin: Origin | None = field(default=None, repr=False)
    """None if a taught drafter would not replace its present one."""

    @property
    def has_chat_template(self) -> bool:
        """Whether it accepts chats as well as raw text."""
        return bool(self.tokenizer and self.tokenizer.chat_template)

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
    devices: Any = None,
    mesh: Mapping[str, int] | None = None,
    quantize: str | None = None,
    kv_cache_dtype: str | None = None,
    step: int | str | None = None,
) -> Model:
    """Loads a Hugging Face name or folder, a GGUF file, a PEFT LoRA, an export, or a run folder.

    Args:
        source: `owner/repo:Q4_K_M` is a GGUF file on the hub. A drafter's run folder loads its
            backbone together with that drafter.
        dtype: "float32" is the default on a CPU, and "bfloat16" on an accelerator.
        drafter: A `drafter.safetensors` trained for this backbone or for one of the same shapes
            and tokenizer, a folder or Hugging Face name that holds one, or a DFlash or DSpark
            checkpoint. By default it is the one that `tidar teach` stored for this model, or else a
            shipped one.
        devices: The devices for the model and its cache: one `jax.Device` or index into
            `jax.local_devices()`, or a list of them. Several form a mesh, by default along its
            `tensor` axis.
        mesh: Splits the model as in training: `{"tensor": 4}`. It covers `devices`, or else all.
        quantize: "int8" or "int4" quantises the weights as they load, which changes the text.
        kv_cache_dtype: "int8" caches keys and values in 8 bits, which changes the text too.
        step: Of a run, the checkpoint of this step, or the one that ends the stage of this name.
    """
    source = source if step is None else checkpoint_of(source, step)
    dtype = runtime.compute_dtype(dtype)
    check_quantization(quantize)
    int8_cache = wants_int8_cache(kv_cache_dtype)
    where = placement(devices, mesh)
    stored = read_model(source, drafter)
    settings = (dtype, where.mesh, quantize, where.device, int8_cache)
    if not taught.takes_taught_drafter(stored):
        return place(stored, *settings)
    folder = taught.norms_folder(stored)
    versions = taught.file_versions(folder)  # before any is read, so that no change is missed
    model = place(taught.with_found_drafter(stored), *settings)
    # Reading a hub name again could download a new revision, but a run's weights take memory.
    is_lazy = any(isinstance(weight, Deferred) for weight in jax.tree.leaves(stored.backbone))
    read = (lambda: stored) if is_lazy else functools.partial(read_model, source)
    return replace(model, origin=Origin(read, model.fingerprint, quantize, folder, versions))


def _fingerprint(stored: StoredModel, quantize: str | None) -> str:
    return f"{stored.fingerprint()}-{quantize}" if quantize else stored.fingerprint()


def place(
    stored: StoredModel,
    dtype: Any,
    mesh: Mesh | None = None,
    quantize: str | None = None,
    device: jax.Device | None = None,
    int8_cache: bool = False,
) -> Model:
    """Moves a stored model to the device, with the fastest compute path that supports it."""
    runtime.keep_compilations()
    module, weights, path = prepared(stored, dtype, mesh, quantize, device, int8_cache)
    fingerprint = _fingerprint(stored, quantize)
    params = for_decoding(module, weights, mesh, device)
    can_draft = stored.drafter is not None
    return Model(params, stored.tokenizer, can_draft, path, fingerprint, stored.sampling_defaults)


def prepared(
    stored: StoredModel,
    dtype: Any,
    mesh: Mesh | None,
    quantize: str | None,
    device: jax.Device | None,
    int8_cache: bool,
) -> tuple[Transformer, Weights, str]:
    """Returns the module, its weights on the host, and a description of its compute path."""
    backbone = quantized(stored.backbone, stored.config, quantize)
    drafter = stored.drafter or StoredDrafter(PROMPT_LOOKUP_ONLY, {})
    weights = {"backbone": backbone, "drafter": drafter.weights}
    if drafter.shortlist is not None:
        weights["shortlist"] = shortlist_weights(stored.backbone, drafter.shortlist)

    formats = block_formats(backbone)
    # The kernels' checks run here. On another GPU, they would make JAX reserve most of its memory.
    with jax.default_device(device if mesh is None else mesh.local_devices[0]):
        chosen = choose_path(dtype, mesh, stored.config, drafter.config, formats, int8_cache)
    module = chosen.module(stored.config, drafter.config, dtype, bool(formats))
    path = f"{chosen.description}, {dtype.dtype}"
    path += f" on {' and '.join(formats)} weights" if formats else ""
    path += ", with an int8 KV cache" if int8_cache else ""
    return module, weights, path
