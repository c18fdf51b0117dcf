"""Keys and values in 8 bits. This is the reference implementation of `cpu/cached_heads.h`.

Each head of each token is quantised by itself, so its bytes do not depend on its neighbours. It is
stored as `head_dim` codes and then the four bytes of a float32 scale, so that a page can be moved,
or sharded by heads, like any other.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

SCALE_BYTES = 4
LARGEST_CODE = 127


def quantize(heads: Float[Array, "*heads head_dim"]) -> Int8[Array, "*heads stored"]:
    heads = heads.astype(jnp.float32)
    scale = jnp.maximum(abs(heads).max(-1), 1e-30) * (1 / LARGEST_CODE)
    codes = jnp.round(heads / scale[..., None]).astype(jnp.int8)
    return jnp.concatenate([codes, jax.lax.bitcast_convert_type(scale, jnp.int8)], axis=-1)


def dequantize(stored: Int8[Array, "*heads stored"]) -> Float[Array, "*heads head_dim"]:
    scale = jax.lax.bitcast_convert_type(stored[..., -SCALE_BYTES:], jnp.float32)
    return stored[..., :-SCALE_BYTES] * scale[..., None]
