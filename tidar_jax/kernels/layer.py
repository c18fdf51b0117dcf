"""A whole decoder layer as one call of the CPU kernel. Its plain twin is `model.layer.Layer`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tidar_jax.kernels import native
from tidar_jax.kernels.packing import kernel_arguments

LANES = 8
"""A head's width must be a multiple of this."""
WEIGHTS = (
    *("attention_norm", "mlp_norm", "query_norm", "key_norm"),
    *(f"{group}_adapter" for group in ("attention_in", "attention_out", "mlp_in", "mlp_out")),
    *(
        f"{projection}{part}"
        for projection in ("query", "key", "value", "output", "gate", "up", "down")
        for part in ("", "_bias", "_adapter")
    ),
)
States = Float[Array, "batch tokens width"]
Cached = Float[Array, "batch slots kv_heads head_dim"]


def cpu_layer(
    x: States,
    keys: Cached,
    values: Cached,
    rotation: Float[Array, "2 batch tokens 1 half_head_dim"],
    visible: Bool[Array, "batch tokens slots"],
    length: Int[Array, " batch"],
    weights: Mapping[str, Any],
    clean_len: int,
    eps: float,
) -> tuple[States, Cached, Cached]:
    """Writes the tokens' keys and values from each row's `length` on, in place.

    The cache is float32 or float16.
    """
    if visible.shape != (*x.shape[:2], keys.shape[1]) or len(keys) != len(x):
        raise ValueError(f"{x.shape} cannot attend to {keys.shape} through {visible.shape}")
    arrays, formats = kernel_arguments([weights.get(name) for name in WEIGHTS])
    sizes = {
        "heads": weights["query"].shape[0] // keys.shape[3],
        "mlp_width": weights["gate"].shape[0],
        "rank": weights["query_adapter"].shape[1] if "query_adapter" in weights else 0,
        "clean_len": clean_len,
    }
    updated = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (x, keys, values)]
    x, keys, values = native.kernel("layer", updated, input_output_aliases={0: 0, 1: 1, 2: 2})(
        *(x, keys, values, rotation, visible, length.astype(jnp.int32)),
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
