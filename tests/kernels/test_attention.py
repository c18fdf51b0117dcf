import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tidar_jax import device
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


def on_a_card(monkeypatch, capability):
    card = types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [card])


def is_fused(monkeypatch, head_dim, dtype=jnp.bfloat16, slots=6):
    *arrays, visible = inputs(head_dim, tokens=1, slots=slots)
    calls = []
    monkeypatch.setattr(attention, "fused_attention", lambda q, *_: calls.append(q) or q)
    jax.eval_shape(lambda: attention.attend(*(x.astype(dtype) for x in arrays), visible))
    return bool(calls)


@pytest.mark.parametrize(
    ("capability", "head_dim", "dtype", "slots", "fused"),
    [
        ("9.0", 256, jnp.bfloat16, 6, True),
        ("10.0", 256, jnp.bfloat16, 6, True),
        ("9.0", 264, jnp.bfloat16, 6, False),
        ("9.0", 100, jnp.bfloat16, 6, False),
        ("8.0", 128, jnp.bfloat16, 6, True),
        ("8.9", 136, jnp.bfloat16, 6, False),
        ("9.0", 64, jnp.float32, 6, False),
        ("9.0", 64, jnp.bfloat16, 5, False),
        ("7.5", 64, jnp.bfloat16, 6, False),
        ("gfx942", 64, jnp.bfloat16, 6, False),
    ],
)
def test_cudnn_is_chosen_only_where_it_runs(monkeypatch, capability, head_dim, dtype, slots, fused):
    on_a_card(monkeypatch, capability)
    monkeypatch.setattr(attention, "check", lambda _: Check("cuDNN", 0.0, 0.05, None))
    assert is_fused(monkeypatch, head_dim, dtype, slots) == fused


def test_a_card_that_is_only_compiled_for_decides_and_is_not_checked(monkeypatch):
    monkeypatch.setattr(attention, "check", lambda _: pytest.fail("nothing can run on it"))
    with device.tracing_for("gpu", (9, 0)):
        assert is_fused(monkeypatch, 256)
    with device.tracing_for("gpu", (8, 0)):
        assert not is_fused(monkeypatch, 256)


def test_a_kernel_that_is_wrong_at_the_head_size_in_use_is_replaced_inside_a_trace(monkeypatch):
    def wrong_above_128(queries, *rest):
        return (1 + (queries.shape[-1] > 128)) * attention.plain_attention(queries, *rest)

    on_a_card(monkeypatch, "9.0")
    monkeypatch.setattr(attention, "check", attention.check.__wrapped__)
    monkeypatch.setattr(attention, "fused_attention", wrong_above_128)
    *arrays, visible = inputs(256)
    arrays = [x.astype(jnp.bfloat16) for x in arrays]
    with pytest.warns(UserWarning, match="heads of 256 failed its check .it differs"):
        result = jax.jit(attention.attend)(*arrays, visible)
    np.testing.assert_array_equal(result, jax.jit(attention.plain_attention)(*arrays, visible))
