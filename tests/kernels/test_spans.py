import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

from tidar_jax.kernels import attention, spans
from tidar_jax.kernels.checking import Check
from tidar_jax.model import layout as layouts

LENGTH, BLOCK_LEN = 200, 3
GRID = np.broadcast_to(np.arange(0, LENGTH, BLOCK_LEN), (2, 67))
ANYWHERE = np.random.default_rng(0).integers(LENGTH, size=(2, 50))


def case(origins, stride=None):
    document = jnp.asarray(np.arange(LENGTH) // np.array([[170], [61]]))
    add_blocks = jax.jit(layouts.add_blocks, static_argnums=(2, 3))
    layout = add_blocks(jax.jit(layouts.packed)(document), jnp.asarray(origins), BLOCK_LEN, stride)
    rng, size = np.random.default_rng(0), layout.position.shape[1]
    return layout, [jnp.asarray(rng.normal(size=(2, size, h, 64)), "f4") for h in (4, 2, 2)]


def assert_equals_plain(version, layout, arrays):
    """Compares the result and the gradients with plain attention."""

    @functools.partial(jax.jit, static_argnums=0)
    def run(attend, mask):
        mixed, backward = jax.vjp(lambda *arrays: attend(*arrays, mask), *arrays)
        return mixed, backward(arrays[0])

    close = functools.partial(np.testing.assert_allclose, atol=2e-4)
    jax.tree.map(
        close, run(version, layout.spans), run(attention.plain_attention, layout.attention_mask)
    )


@pytest.mark.parametrize("blocks", [(GRID, BLOCK_LEN), (ANYWHERE,)], ids=["grid", "anywhere"])
@pytest.mark.thorough
def test_bands_equal_plain_attention_and_suit_cudnn(blocks, monkeypatch):
    def attend(queries, keys, *rest):
        assert keys.shape[1] % 2 == 0
        return attention.plain_attention(queries, keys, *rest)

    monkeypatch.setattr(spans, "attend", attend)
    assert_equals_plain(spans.banded_attention, *case(*blocks))


def test_bands_leave_out_most_of_the_papers_layout():
    anything = jnp.zeros((1, 4096), jnp.int32)
    bands = spans.bands(spans.Spans(anything, anything, 2048, block_len=8, stride=8))
    assert sum(len(band) * sum(map(len, seen)) for band, seen in bands) < 0.38 * 4096**2


@pytest.mark.slow
def test_splash_equals_plain_attention(monkeypatch):
    monkeypatch.setattr(spans, "SPLASH_TILE", 128)  # so that some are skipped
    interpreted = functools.partial(
        spans.splash_attention, interpret=jax.default_backend() != "tpu"
    )
    assert_equals_plain(interpreted, *case(GRID, BLOCK_LEN))


def test_a_tpu_gets_splash_and_it_lowers_on_a_mesh(monkeypatch):
    layout, arrays = case(GRID, BLOCK_LEN)
    mesh = AbstractMesh((2, 2), ("data", "tensor"), (AxisType.Auto,) * 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(spans, "check", lambda: Check("splash", 0.0, 0.05, None))

    def total(arrays, first, last):
        described = layout.spans.replace(first=first, last=last)
        return spans.attend_spans(*(x.astype(jnp.bfloat16) for x in arrays), described).sum()

    inputs = (arrays, layout.spans.first, layout.spans.last)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    rules = [("batch", "data"), ("heads", "tensor")]
    with jax.sharding.use_abstract_mesh(mesh), nn.logical_axis_rules(rules):
        lowered = jax.jit(jax.grad(total)).trace(*shapes).lower(lowering_platforms=("tpu",))
    calls = [line for line in lowered.as_text().splitlines() if "tpu_custom_call" in line]
    assert len(calls) == 3  # forward, and backward for the queries and for the keys and values
    assert all("tensor<2x512x64xbf16>" in call for call in calls)  # a shard: one row, two heads


@pytest.mark.thorough
def test_splash_attention_passes_its_check_at_start_up():
    assert spans.check(interpret=True).problem is None
