"""A whole decoder layer as one call of the CPU kernel. Its plain twin is `model.layer.Layer`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.kernels import native
from tidar_jax.kernels.packing import kernel_arguments
from tidar_jax.kernels.paged import Pages

LANES = 8
"""A head's width must be a multiple of this."""
ACTIVATIONS = ("silu", "gelu")
INTO_RANK = ("attention_in_adapter", "attention_out_adapter", "mlp_in_adapter", "mlp_out_adapter")
WEIGHTS = (
    *("attention_norm", "mlp_norm", "query_norm", "key_norm"),
    *("attention_output_norm", "mlp_output_norm", "query_scale"),
    *INTO_RANK,
    *(
        f"{projection}{part}"
        for projection in ("query", "key", "value", "output", "gate", "up", "down")
        for part in ("", "_bias", "_adapter")
    ),
)
States = Float[Array, "batch tokens width"]


def cpu_layer(
    x: States,
    keys: Pages,
    values: Pages,
    rotation: Float[Array, "2 batch tokens 1 pairs"],
    segment: Int[Array, "batch tokens"],
    index: Int[Array, "batch tokens"],
    position: Int[Array, "segments size"],
    attention_mask: Bool[Array, "segments size size"],
    tables: Int[Array, "segments table_len"],
    length: Int[Array, " segments"],
    weights: Mapping[str, Any],
    *,
    layer: int,
    head_dim: int,
    window: int,
    activation: str,
    real_len: int,
    eps: float,
) -> tuple[States, Pages, Pages]:
    """Writes the clean tokens' keys and values from each segment's `length` on, in place.

    Each token of `x` is the `index`-th of its `segment`. One of segment -1 is padding, and is left
    as it is. The pages hold float32, or the bits of float16. A `window` of 0 is none.
    """
    if not (len(attention_mask) == len(tables) == len(length) and x.shape[:2] == segment.shape):
        raise ValueError(
            f"{x.shape} cannot attend to {tables.shape} through {attention_mask.shape}"
        )
    arrays, formats = kernel_arguments([weights.get(name) for name in WEIGHTS])
    sizes = {
        "layer": layer,
        "heads": weights["query"].shape[0] // head_dim,
        "head_dim": head_dim,
        "window": window,
        "activation": ACTIVATIONS.index(activation),
        "mlp_width": weights["gate"].shape[0],
        "rank": next((weights[name].shape[0] for name in INTO_RANK if name in weights), 0),
        "real_len": real_len,
    }
    indices = [a.astype(jnp.int32) for a in (segment, index, position, tables, length)]
    updated = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, keys, values)]
    x, keys, values = native.kernel("layer", updated, input_output_aliases={0: 0, 1: 1, 2: 2})(
        *(x, keys, values, rotation, attention_mask, *indices),
        *arrays,
        formats=formats,
        eps=np.float32(eps),
        **{name: np.int64(size) for name, size in sizes.items()},
    )
    return x, keys, values


def cpu_norm(x: States, eps: float, scale: Float[Array, " width"]) -> States:
    """`rms_norm`, with the same bits for a token whatever else is in the step."""
    return native.kernel("norm", jax.ShapeDtypeStruct(x.shape, jnp.float32))(
        x, scale, eps=np.float32(eps)
    )
