"""Compiles each kind of decode step for a card, and compares it with the least that it needs."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tidar_jax.bench.compiled import card, hlo, needs, steps
from tidar_jax.engine.loading.paths import recurrences_of
from tidar_jax.errors import UsageError
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.layer import has_experts
from tidar_jax.model.parts.recurrent import NO_MASKS
from tidar_jax.model.transformer import Transformer

DENSE_BUDGETS = {"ar": 1.10, "tree": 1.15, "quadratic": 1.5}
"""The most bytes that a step may move, as a multiple of those that it needs."""
SPARSE_BUDGETS = {"ar": 1.25}
"""The same with quantised weights or with experts, which leave fewer bytes to read."""
LARGEST_SOURCES = 5


class StepReport(NamedTuple):
    name: str
    compute_path: str
    bytes_moved: int
    bytes_needed: int
    budget: float | None
    scratch_bytes: int
    kernels: int
    launches: int
    """What the host must launch: CUDA graphs, and the kernels and loops that are outside them."""
    host_waits: int
    memory_bytes: int
    """The weights and the scratch memory. The KV cache gets what is left."""
    most_bytes: dict[str, int]
    """The JAX operations that move the most bytes."""
    waits_at: dict[str, int]

    @property
    def ratio(self) -> float:
        return self.bytes_moved / self.bytes_needed

    @property
    def problems(self) -> list[str]:
        found = []
        if self.budget and self.ratio > self.budget:
            found.append(f"it moves {self.ratio:.2f} times the bytes needed, over {self.budget}")
        if self.host_waits:
            found.append(f"it waits for the host {self.host_waits} times")
        elif self.launches > 1:
            found.append(f"it is not one CUDA graph, and takes {self.launches} launches")
        return found


def with_layers(config: BackboneConfig, layers: int) -> BackboneConfig:
    """The first layers, and the same share of the vocabulary. The output matrix and sampling then
    have the part in a step that they have in the whole model's, so the same budgets apply."""
    if layers == config.layers:
        return config
    return dataclasses.replace(
        config,
        layers=layers,
        layer_specs=config.layer_specs[:layers],
        vocab_size=math.ceil(config.vocab_size * layers / config.layers),
        end_tokens=(0,),
    )


def reports(
    whole: BackboneConfig, layers: int, quantize: str | None, names: Collection[str], where: Any
) -> Iterator[StepReport]:
    """`names` are among `steps.STEPS`. Without any, it takes all the steps that the model has."""
    config = with_layers(whole, layers)
    budgets = SPARSE_BUDGETS if quantize or has_experts(config) else DENSE_BUDGETS
    with card.tracing_for(where):
        kinds = steps.step_kinds(config, layers / whole.layers)
    if missing := [name for name in names if name not in kinds]:
        raise UsageError(f"this model has no {missing[0]} step, since {NO_MASKS}")
    for kind, budget in ((kinds[name], budgets.get(name)) for name in names or kinds):
        with card.tracing_for(where):
            weights = steps.unread_weights(config, kind.drafter, quantize)
            params, path = steps.placed(config, kind.drafter, weights)
            compiled, launches = card.compile_step(steps.lowered(params, kind, where))
        costs = hlo.count(compiled.as_text(), _kernel_bytes(config, kind))
        scratch = compiled.memory_analysis().temp_size_in_bytes
        yield StepReport(
            kind.name,
            path.description,
            bytes_moved=costs.bytes_by_source.total(),
            bytes_needed=needs.bytes_needed(config, weights, kind),
            budget=budget,
            scratch_bytes=scratch,
            kernels=costs.kernels,
            launches=launches,
            host_waits=costs.host_waits.total(),
            memory_bytes=needs.size_in_bytes(params) + scratch,
            most_bytes=dict(costs.bytes_by_source.most_common(LARGEST_SOURCES)),
            waits_at=dict(+costs.host_waits),
        )


def _kernel_bytes(config: BackboneConfig, kind: steps.StepKind) -> hlo.KernelBytes:
    """Our kernels take the whole pool and all the experts, and their grids say what they read."""
    real, masks = kind.real_tokens, kind.masks
    experts = needs.experts_chosen(config, real + masks)

    def kernel_bytes(call: hlo.Instruction, operands: list[hlo.Instruction]) -> int | None:
        if "mosaic_gpu" not in call.attributes:
            return None
        # Mosaic GPU is slow to import.
        from tidar_jax.kernels.gpu import attention, convolution, product, recurrence

        # A call outside the model's pass commits the accepted drafts, which may be all of them.
        tokens = real if Transformer.__name__ in call.source else kind.plan.draft_len - 1
        for module, shape in itertools.product((convolution, recurrence), recurrences_of(config)):
            if (moved := module.bytes_moved(call.source, shape, tokens)) is not None:
                return moved
        return product.bytes_moved(call.source, operands, call, experts) or attention.bytes_moved(
            call.source, call.dimensions, steps.CONTEXT_LEN, real, masks
        )

    return kernel_bytes
