"""Masked grouped-query attention: the reference implementation, and cuDNN's kernel for a GPU."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tidar_jax.kernels.checking import Check, compare, random_arrays
from tidar_jax.kernels.matmul import precision_for

Queries = Float[Array, "batch tokens heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]
Visible = Bool[Array, "batch tokens keys"]


def attend(queries: Queries, keys: Keys, values: Keys, visible: Visible) -> Queries:
    """Runs the fastest version that supports the inputs. Each token must attend to some key."""
    if _cudnn_supports(queries, keys) and check().passed_or_warn():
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
    even = jnp.minimum(jnp.arange(tokens + tokens % 2), tokens - 1)  # see _cudnn_supports

    def fused(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        return jax.nn.dot_product_attention(
            queries, keys, values, mask=mask, implementation="cudnn"
        )

    if not jax.sharding.get_abstract_mesh().empty:
        # With cuDNN's built-in partitioner, the program would miss the compilation cache.
        heads = nn.logical_to_mesh_axes(("batch", None, "heads", None))
        specs = (heads, heads, heads, nn.logical_to_mesh_axes(("batch",)))
        fused = jax.shard_map(fused, in_specs=specs, out_specs=heads, check_vma=False)
    return fused(queries[:, even], keys, values, visible[:, None, even])[:, :tokens]


def has_cudnn() -> bool:
    # Only NVIDIA cards give their capability as "major.minor"; flash attention starts at 8.0.
    major, dot, _ = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")
    return bool(dot and int(major) >= 8)


@functools.cache
def check() -> Check:
    """Compares cuDNN's output and gradients with the reference, under a boolean mask."""
    *arrays, noise = random_arrays(jnp.bfloat16, (2, 63, 4, 64), *[(2, 64, 2, 64)] * 2, (2, 63, 64))
    visible = noise > 0
    visible[..., 0] = True
    both = functools.partial(with_gradients, (fused_attention, plain_attention), arrays, visible)
    return compare("cuDNN's attention", both, 0.05)


def with_gradients(versions: Any, arrays: Any, mask: Any) -> Any:
    """Returns each version's output and gradients, for a check to compare."""

    def run(version: Any, arrays: Any, mask: Any) -> Any:
        result, backward = jax.vjp(lambda *inputs: version(*inputs, mask), *arrays)
        return result, backward(arrays[0])

    return [jax.jit(functools.partial(run, version))(arrays, mask) for version in versions]


def _cudnn_supports(queries: Queries, keys: Keys) -> bool:
    head_dim = queries.shape[-1]
    return (
        has_cudnn()
        and queries.dtype == jnp.bfloat16
        and head_dim % 8 == 0
        and head_dim <= 128
        # With a mask, cuDNN differentiates even lengths only. An odd query is cheap to repeat.
        and keys.shape[1] % 2 == 0
    )
