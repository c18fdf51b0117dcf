"""Masked grouped-query attention: the reference implementation, and cuDNN's kernel for a GPU."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tidar_jax import device
from tidar_jax.kernels.checking import Check, compare, random_arrays
from tidar_jax.kernels.matmul import precision_for

Queries = Float[Array, "batch tokens heads head_dim"]
Keys = Float[Array, "batch keys kv_heads head_dim"]
Visible = Bool[Array, "batch tokens keys"]
Sinks = Float[Array, " heads"] | None
"""For each head, the score of one more key, whose value is zero."""


def attend(
    queries: Queries, keys: Keys, values: Keys, visible: Visible, sinks: Sinks = None
) -> Queries:
    """Runs the fastest version that supports the inputs. Each token must attend to some key."""
    if sinks is not None:  # cuDNN gives no gradient through its softmax's total
        return plain_attention(queries, keys, values, visible, sinks)
    if _cudnn_supports(queries, keys) and (
        not device.current().is_present or check(queries.shape[-1]).passed_or_warn()
    ):
        return fused_attention(queries, keys, values, visible)
    return plain_attention(queries, keys, values, visible)


@jax.named_scope("plain_attention")  # the training report looks for this name
def plain_attention(
    queries: Queries, keys: Keys, values: Keys, visible: Visible, sinks: Sinks = None
) -> Queries:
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
    top = scores.max(-1, keepdims=True)
    if sinks is not None:
        sink = jnp.repeat(sinks, tokens).reshape(top.shape[1:])
        top = jnp.maximum(top, sink)
    top = jax.lax.stop_gradient(top)
    weights = jnp.exp(scores - top)
    mixed = product("bkrs,bksd->bkrd", weights.astype(values.dtype), values.swapaxes(1, 2))
    total = weights.sum(-1, keepdims=True)
    if sinks is not None:
        total += jnp.exp(sink - top)
    mixed = (mixed / total).astype(queries.dtype)
    return mixed.reshape(batch, heads, tokens, head_dim).swapaxes(1, 2)


def fused_attention(queries: Queries, keys: Keys, values: Keys, visible: Visible) -> Queries:
    """cuDNN's flash attention, which never stores the scores."""
    tokens = queries.shape[1]
    if tokens % 2:  # see _cudnn_supports
        queries, visible = (jnp.hstack([x, x[:, -1:]]) for x in (queries, visible))

    def fused(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        return jax.nn.dot_product_attention(
            queries, keys, values, mask=mask, implementation="cudnn"
        )

    if not jax.sharding.get_abstract_mesh().empty:
        # With cuDNN's built-in partitioner, the program would miss the compilation cache.
        heads = nn.logical_to_mesh_axes(("batch", None, "heads", None))
        specs = (heads, heads, heads, nn.logical_to_mesh_axes(("batch",)))
        fused = jax.shard_map(fused, in_specs=specs, out_specs=heads, check_vma=False)
    return fused(queries, keys, values, visible[:, None])[:, :tokens]


def has_cudnn() -> bool:
    """cuDNN's flash attention starts with the A100."""
    return _capability() >= (8, 0)


def cudnn_takes_heads_of(head_dim: int) -> bool:
    """The limits are the same for the backward pass, and with a mask."""
    largest = 256 if _capability() >= (9, 0) else 128
    return has_cudnn() and head_dim % 8 == 0 and head_dim <= largest


def _capability() -> tuple[int, int]:
    return device.current().compute_capability or (0, 0)


@functools.cache
def check(head_dim: int = 128) -> Check:
    """Compares cuDNN's output and gradients with the reference, under a boolean mask.

    cuDNN picks its kernels by the head size, and a release may lack one for some card.
    """
    queries, keys = (2, 63, 4, head_dim), (2, 64, 2, head_dim)
    *arrays, noise = random_arrays(jnp.bfloat16, queries, keys, keys, (2, 63, 64))
    visible = noise > 0
    visible[..., 0] = True
    both = functools.partial(with_gradients, (fused_attention, plain_attention), arrays, visible)
    return compare(f"cuDNN's attention with heads of {head_dim}", both, 0.05)


def with_gradients(versions: Any, arrays: Any, mask: Any) -> Any:
    """Returns each version's output and gradients, for a check to compare."""

    def run(version: Any, arrays: Any, mask: Any) -> Any:
        result, backward = jax.vjp(lambda *inputs: version(*inputs, mask), *arrays)
        return result, backward(arrays[0])

    return [jax.jit(functools.partial(run, version))(arrays, mask) for version in versions]


def _cudnn_supports(queries: Queries, keys: Keys) -> bool:
    return (
        queries.dtype == jnp.bfloat16
        and cudnn_takes_heads_of(queries.shape[-1])
        # With a mask, cuDNN differentiates even lengths only. An odd query is cheap to repeat.
        and keys.shape[1] % 2 == 0
    )
