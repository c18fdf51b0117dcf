import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tidar_jax.kernels import attention
from tidar_jax.kernels.checking import Check


def inputs(head_dim, heads=6, tokens=5, slots=70):
    rng = np.random.default_rng(0)
    queries = 3 * rng.normal(size=(2, tokens, heads, head_dim))
    keys, values = rng.normal(size=(2, 2, slots, 2, head_dim))
    visible = rng.random((2, tokens, slots)) < rng.random((2, tokens, 1))
    visible[0, 0] = False
    visible[..., 3] = True
    return (*(jnp.asarray(x, jnp.float32) for x in (queries, keys, values)), jnp.asarray(visible))


def test_plain_attention_equals_jaxs_built_in():
    queries, keys, values, visible = inputs(16)
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(queries, keys, values, mask=visible[:, None])
    actual = attention.plain_attention(queries, keys, values, visible)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("tokens", [1, 6])
def test_fused_attention_equals_the_reference(monkeypatch, tokens):
    if jax.default_backend() != "gpu":  # checks our call, with XLA standing in for cuDNN
        real = jax.nn.dot_product_attention
        monkeypatch.setattr(
            jax.nn, "dot_product_attention", lambda *x, mask, implementation: real(*x, mask=mask)
        )
    *arrays, visible = inputs(64, tokens=tokens)
    arrays = [x.astype(jnp.bfloat16) for x in arrays]
    fused, plain = (
        version(*arrays, visible).astype(jnp.float32)
        for version in (attention.fused_attention, attention.plain_attention)
    )
    np.testing.assert_allclose(fused, plain, atol=0.05)


@pytest.mark.parametrize(
    ("capability", "dtype", "slots", "fused"),
    [
        ("9.0", jnp.bfloat16, 6, True),
        ("9.0", jnp.float32, 6, False),
        ("9.0", jnp.bfloat16, 5, False),
        ("7.5", jnp.bfloat16, 6, False),
        ("gfx942", jnp.bfloat16, 6, False),
    ],
)
def test_cudnn_is_chosen_only_where_it_runs(monkeypatch, capability, dtype, slots, fused):
    *arrays, visible = inputs(64, tokens=1, slots=slots)
    arrays, calls = [x.astype(dtype) for x in arrays], []
    card = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(attention, "fused_attention", lambda q, *_: calls.append(q) or q)
    monkeypatch.setattr(attention, "check", lambda: Check("cuDNN", 0.0, 0.05, None))
    attention.attend(*arrays, visible)
    assert bool(calls) == fused


def test_cudnn_falls_back_to_the_reference_after_a_failed_check_even_inside_a_trace(monkeypatch):
    monkeypatch.setattr(attention, "has_cudnn", lambda: True)
    monkeypatch.setattr(attention, "check", attention.check.__wrapped__)
    monkeypatch.setattr(attention, "fused_attention", lambda *x: 2 * attention.plain_attention(*x))
    *arrays, visible = inputs(64)
    arrays = [x.astype(jnp.bfloat16) for x in arrays]
    with pytest.warns(UserWarning, match="cuDNN's attention failed its check .it differs"):
        result = jax.jit(attention.attend)(*arrays, visible)
    np.testing.assert_array_equal(result, jax.jit(attention.plain_attention)(*arrays, visible))
