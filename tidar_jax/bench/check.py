"""The checks that `tidar check` runs. They use random weights, so nothing is downloaded."""

import dataclasses
import functools
import importlib.metadata
import math
import platform
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tidar_jax import device
from tidar_jax.bench import ceiling
from tidar_jax.checkpoints.stored import StoredDrafter, StoredModel
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.engine.decode import decode
from tidar_jax.engine.forward import next_token_logprobs
from tidar_jax.engine.loading import runtime
from tidar_jax.engine.loading.model import Model, place
from tidar_jax.engine.loading.paths import attention_shape, gpu_product_checks
from tidar_jax.errors import first_line
from tidar_jax.kernels import attention, matmul_check, native, paged_kernels, spans
from tidar_jax.kernels.checking import Check, compare
from tidar_jax.kernels.gpu import recurrence_check, tiling
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.params import weight_shapes
from tidar_jax.model.placing import for_decoding
from tidar_jax.model.quantization import quantized
from tidar_jax.model.transformer import Transformer

SMALL = BackboneConfig(256, 256, 2, 4, 2, 64, 512, context_len=256)
DRAFTING = Adapters(4, mask_embeddings=3, entry_layer=1, adapter_rank=4, lookup_match=2)
PACKAGES = ("tidar-jax", "jax", "jaxlib", "flax", "numpy")


class Finding(NamedTuple):
    check: str
    passed: bool
    detail: str


def machine() -> dict[str, Any]:
    return {
        "devices": [f"{one.platform} {one.id}: {one.device_kind}" for one in jax.devices()],
        "processor": runtime.processor(),
        "cpu_kernels": native.instruction_set(),
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: importlib.metadata.version(name) for name in PACKAGES},
    }


def findings(model: Model | None) -> Iterator[Finding]:
    """Runs every check. One that raises counts as failed, and the others still run."""
    parts: dict[str, Callable[[], Iterator[Finding]]] = {
        "devices": _devices,
        "fast paths": functools.partial(_fast_paths, model),
        "decoding": functools.partial(_decoding, model),
        "training": _training,
        "free slots": _free_slots,
    }
    for name, part in parts.items():
        try:
            yield from part()
        except Exception as error:  # any exception belongs in the report
            yield Finding(name, False, f"{type(error).__name__}: {first_line(error)}")


def _devices() -> Iterator[Finding]:
    if runtime.gpu_unused():
        yield Finding("devices", False, runtime.GPU_UNUSED)
    else:
        yield Finding("devices", True, f"{jax.device_count()} of {jax.devices()[0].device_kind}")


def _fast_paths(model: Model | None) -> Iterator[Finding]:
    backend, checks = device.current().platform, list[Check]()
    shape = attention_shape(model.params.config, model.params.mesh) if model else (8, 2, 128)
    for dtype in (jnp.float32, jnp.bfloat16):
        if paged_kernels.supported(*shape[1:], dtype):
            checks.append(paged_kernels.check(backend, *shape, dtype))
    if not device.current().why_no_gpu_kernels:
        checks += gpu_product_checks(tiling.FORMATS, with_experts=True)
        checks += (recurrence_check.check(shape, jnp.bfloat16) for shape in recurrence_check.USUAL)
    if attention.cudnn_takes_heads_of(shape[2]):
        checks.append(attention.check(shape[2]))
    if backend == "tpu":
        checks.append(spans.check())
    if backend == "cpu" and (instructions := native.instruction_set()):
        checks += matmul_check.checks(instructions)
        for weights, tolerance in ((None, 1e-4), ("int8", 0.05), ("int4", 0.05)):
            name = f"the CPU kernels' whole pass, on {weights or 'full-precision'} weights"
            checks.append(compare(name, functools.partial(_both_cpu_paths, weights), tolerance))
    for check in checks:
        detail = check.problem or f"within {check.difference:.1e} of its reference implementation"
        yield Finding(check.name, not check.problem, detail)
    if not checks:
        yield Finding("fast paths", True, "none is available here, so everything runs in plain JAX")


def _both_cpu_paths(quantize: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Log-probabilities with and without the CPU kernels.

    On quantised weights they differ more, because only the kernels quantise the activations to 8
    bits.
    """
    stored, text = _small_model(), np.arange(40)
    weights = {"backbone": quantized(stored.backbone, SMALL, quantize), "drafter": {}}
    modules = (
        Transformer(SMALL, PROMPT_LOOKUP_ONLY, cpu_kernels=enabled) for enabled in (True, False)
    )
    fast, plain = (next_token_logprobs(for_decoding(module, weights), text) for module in modules)
    return fast, plain


def _decoding(model: Model | None) -> Iterator[Finding]:
    """Compares TiDAR's tokens, in a batch, with those of AR for each prompt alone."""
    model = model or place(_small_model(), runtime.compute_dtype(None))
    vocabulary = model.params.config.vocab_size
    prompts = [(np.resize(np.arange(7, 12), size) % vocabulary).tolist() for size in (3, 20, 45)]
    for temperature in (0, 0.7):
        # With the suffix index, the second layout would only copy the first one's replies.
        run = functools.partial(
            decode, model, temperature=temperature, max_new_tokens=32, reuse_cache=False
        )
        ar = [run([one], seed=i, mode="ar")[0] for i, one in enumerate(prompts)]
        for layout in ("tree", "quadratic") if model.can_draft else (None,):
            replies = run(prompts, seed=0, draft_len=4, layout=layout)
            same = sum(map(lambda a, b: a.token_ids == b.token_ids, replies, ar))
            tokens = sum(len(reply.token_ids) - 1 for reply in replies)
            steps = sum(reply.steps for reply in replies)
            yield Finding(
                f"TiDAR against AR: {layout or 'prompt lookup'}, temperature {temperature}",
                same == len(ar),
                f"{same} of {len(ar)} replies identical; {tokens} tokens in {steps} steps",
            )


def _training() -> Iterator[Finding]:
    from tidar_jax.bench.train import Trainer  # this imports the training libraries
    from tidar_jax.training.config.loading import read_config

    devices = jax.device_count()
    tensor = 2 if devices % 4 == 0 else 1
    changes = {
        "dtype": None,
        "remat": True,
        "stages.ar.steps": 0,
        "stages.tidar.batch_size": 2 * devices,
    }
    config = read_config("smoke", changes | {"mesh": {"fsdp": devices // tensor, "tensor": tensor}})
    trainer = Trainer(config, dataclasses.replace(SMALL, width=math.lcm(SMALL.width, devices)))
    first, *_, last = (float(trainer.run(index, rate=3e-3)["loss"]) for index in range(4))
    where = f"fsdp {devices // tensor} x tensor {tensor}, {trainer.dtype.dtype}"
    yield Finding(
        "a sharded training step", last < first, f"{where}: loss {first:.2f} to {last:.2f}"
    )


def _free_slots() -> Iterator[Finding]:
    """Reports step times. They depend on the device, so this fails only if a step raises."""
    size = "135M" if device.current().is_host else "1.5B"
    model = ceiling.random_model(ceiling.SHAPES[size], runtime.compute_dtype(None), None)
    ar, *others = ceiling.race(model.params, [4 if device.current().is_host else 8], acceptance=1.0)
    steps = ", ".join(f"{row['mode']} takes {row['times_AR']:.2f} AR steps" for row in others)
    yield Finding(
        f"free slots, at a {size} shape",
        True,
        f"an AR step takes {ar['ms_per_step']:.1f} ms, or {ar['times_reading_the_weights']:.2f} "
        f"times as long as reading the weights; {steps}",
    )


def _small_model() -> StoredModel:
    rng, shapes = np.random.default_rng(0), nn.unbox(weight_shapes(Transformer(SMALL, DRAFTING)))
    weights = jax.tree.map(lambda s: rng.normal(s.ndim == 1, 0.05, s.shape).astype("f4"), shapes)
    return StoredModel(
        SMALL, weights["backbone"], None, StoredDrafter(DRAFTING, weights["drafter"])
    )
