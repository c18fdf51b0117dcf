"""Calls a part's CPU kernel. `kernels/cpu/parts/block.h` reads the arguments that all parts share.

One call does the norm, the part and the residual connection. As XLA operations, the small steps
between the products would take longer to hand from thread to thread than to compute.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tidar_jax.kernels import native
from tidar_jax.kernels.packing import kernel_arguments
from tidar_jax.model.parts.part import Hidden, LayerInputs

KERNEL_ACTIVATIONS = ("silu", "gelu")
"""In the order of `Activation` in `kernels/cpu/parts/mlp.h`."""


def linear_weights(inputs: LayerInputs, group: str, names: tuple[str, ...]) -> list[Any]:
    """A group of projections, in the order of `Linear` in `block.h`. None is a missing weight."""
    weights = [inputs.adapters.get(group)]
    for name in names:
        adapter = inputs.adapters.get(name)
        weights += [inputs.weights.get(name), inputs.weights.get(f"{name}_bias"), adapter]
    return weights


def call_kernel(
    kernel: str,
    x: Hidden,
    inputs: LayerInputs,
    weights: Sequence[Any],
    norm_prefix: str,
    updated: Sequence[Array] = (),
    arrays: Sequence[Array] = (),
    results: Sequence[jax.ShapeDtypeStruct] = (),
    factors: Mapping[str, float] = {},
    **sizes: int,
) -> list[Array]:
    """Returns the new states, the `updated` arrays, which the kernel changes in place, and then any
    other `results`. `factors` and `sizes` are its settings.

    `kernel` is a symbol of `kernels/cpu/handlers.cc`. The norms are the weights `PREFIX_norm` and
    `PREFIX_output_norm`, if they exist. Padding tokens cost no work and keep their states.
    """
    segment, index = (array.astype(jnp.int32) for array in inputs.layout.segment_and_index())
    if segment.shape != x.shape[:2]:
        raise ValueError(f"states of shape {x.shape} do not fit a layout of {segment.shape}")
    norms = [
        inputs.weights.get(f"{norm_prefix}_norm"),
        inputs.weights.get(f"{norm_prefix}_output_norm"),
    ]
    buffers, formats = kernel_arguments([*norms, inputs.final_scale, *weights])
    in_place = [x, *updated]
    call = native.kernel(
        kernel,
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in in_place] + [*results],
        input_output_aliases={at: at for at in range(len(in_place))},
    )
    return call(
        *(*in_place, segment, index, *arrays, *buffers),
        formats=formats,
        rank=np.int64(inputs.adapter_rank),
        real_len=np.int64(inputs.layout.real_len),
        eps=np.float32(inputs.config.norm_eps),
        residual_scale=np.float32(inputs.config.residual_scale),
        **{name: np.float32(factor) for name, factor in factors.items()},
        **{name: np.int64(size) for name, size in sizes.items()},
    )
