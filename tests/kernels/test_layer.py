import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import TINY, random_params
from tidar_jax.decoding.step import run_block
from tidar_jax.model import layout as layouts
from tidar_jax.model.config import DrafterConfig
from tidar_jax.model.params import Params, for_decoding

pytestmark = pytest.mark.usefixtures("each_kernel_build")
DRAFTING = DrafterConfig(draft_len=3, shift=1, entry_layer=1, adapter_rank=5)
VARIANTS = {
    "llama": {"head_dim": 64, "heads": 6},
    "qwen2": {"head_dim": 24, "width": 44, "mlp_width": 50, "biases": ("query", "value", "down")},
    "qwen3": {"head_dim": 80, "heads": 2, "query_key_norm": True},
    "too narrow for the kernel": {"head_dim": 12},
}
forward = jax.jit(Params.forward)


def twins(**changes):
    plain = random_params(DRAFTING, dataclasses.replace(TINY, **changes))
    return plain, for_decoding(plain.module.clone(cpu_kernels=True), jax.device_get(plain.weights))


def filled(params, lengths, capacity=70):
    rng, cache = np.random.default_rng(0), params.empty_cache(len(lengths), capacity)
    layers = jax.tree.map(lambda half: jnp.asarray(rng.normal(size=half.shape), "f4"), cache.layers)
    return cache.replace(layers=layers, length=jnp.array(lengths))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_equals_its_plain_twin(variant):
    plain, fast = twins(**VARIANTS[variant])
    cache = filled(plain, [0, 37, 61])
    tokens, layout = jnp.arange(27).reshape(3, 9), layouts.quadratic(cache.length, 3, 2)
    ours, theirs = (forward(params, tokens, layout, cache) for params in (fast, plain))
    for own, twin in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(own, twin, rtol=1e-4, atol=1e-4)


def test_packed_documents_with_no_cache_equal_their_plain_twin():
    plain, fast = twins()
    tokens, layout = jnp.arange(40)[None], layouts.packed(jnp.arange(40)[None] // 17)
    ours, theirs = (forward(params, tokens, layout).hidden for params in (fast, plain))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_write_past_the_end_is_dropped():
    _, fast = twins()
    cache = filled(fast, [68, 0])
    after = forward(fast, jnp.ones((2, 5), int), layouts.causal(cache.length, 5), cache).cache
    changed = np.any(after.layers[0].keys != cache.layers[0].keys, axis=(2, 3))
    assert [np.flatnonzero(row).tolist() for row in changed] == [[68, 69], [0, 1, 2, 3, 4]]


def test_a_token_gets_the_same_bits_in_ar_and_among_drafts_and_masks():
    _, fast = twins(**VARIANTS["llama"])
    cache, tokens = filled(fast, [30]), jnp.arange(9)[None]
    together = forward(fast, tokens, layouts.quadratic(cache.length, 3, 2), cache).cache
    for index in range(3):
        layout = layouts.causal(cache.length, 1)
        cache = forward(fast, tokens[:, index, None], layout, cache).cache.commit(layout)
    np.testing.assert_array_equal(together.layers[1].keys[:, :33], cache.layers[1].keys[:, :33])


def test_masks_alone_on_rounded_layers_are_close_to_their_plain_twin():
    plain, fast = twins(**VARIANTS["qwen2"])
    origin = jnp.asarray(np.random.default_rng(0).normal(size=(2, 44)), "f4")
    block = jax.jit(lambda params: run_block(params, filled(plain, [9, 37]), origin, 2)[0])
    assert 1e-4 < np.abs(block(fast) - block(plain)).mean() < 0.02
