"""Masked grouped-query attention: the plain version, and its fast twin for a GPU."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tidar_jax.kernels.matmul import precision_for

Queries = Float[Array, "batch tokens heads head_dim"]
Keys = Float[Array, "batch slots kv_heads head_dim"]
Visible = Bool[Array, "batch tokens slots"]


def attend(queries: Queries, keys: Keys, values: Keys, visible: Visible) -> Queries:
    """Runs the fastest version that fits. Every token must see at least one slot."""
    if _cudnn_fits(queries, keys):
        return fused_attention(queries, keys, values, visible)
    return plain_attention(queries, keys, values, visible)


def plain_attention(queries: Queries, keys: Keys, values: Keys, visible: Visible) -> Queries:
    """The heads that share a KV head are rows of one product, so no scores are ever transposed."""
    batch, tokens, heads, head_dim = queries.shape
    product = functools.partial(
        jnp.einsum, precision=precision_for(queries.dtype), preferred_element_type=jnp.float32
    )
    rows = queries.swapaxes(1, 2).reshape(batch, keys.shape[2], -1, head_dim)
    scores = product("bkrd,bksd->bkrs", rows, keys.swapaxes(1, 2)) * head_dim**-0.5
    by_head = scores.reshape(batch, heads, tokens, -1)
    scores = jnp.where(visible[:, None], by_head, -1e30).reshape(scores.shape)
    # A softmax, with the division left until after the product, where there are fewer numbers.
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = product("bkrs,bksd->bkrd", weights.astype(values.dtype), values.swapaxes(1, 2))
    mixed = (mixed / weights.sum(-1, keepdims=True)).astype(queries.dtype)
    return mixed.reshape(batch, heads, tokens, head_dim).swapaxes(1, 2)


def fused_attention(queries: Queries, keys: Keys, values: Keys, visible: Visible) -> Queries:
    """cuDNN's flash attention, which never stores the scores."""
    tokens = queries.shape[1]
    even = jnp.minimum(jnp.arange(tokens + tokens % 2), tokens - 1)  # see _cudnn_fits
    return jax.nn.dot_product_attention(
        queries[:, even], keys, values, mask=visible[:, None, even], implementation="cudnn"
    )[:, :tokens]


def _cudnn_fits(queries: Queries, keys: Keys) -> bool:
    head_dim = queries.shape[-1]
    # Only NVIDIA cards give their capability as "major.minor"; flash attention starts at 8.0.
    major, dot, _ = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")
    return (
        bool(dot and int(major) >= 8)
        and queries.dtype == jnp.bfloat16
        and head_dim % 8 == 0
        and head_dim <= 128
        # With a mask, cuDNN differentiates even lengths only. An odd query is cheap to repeat.
        and keys.shape[1] % 2 == 0
    )
