import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import TINY, random_params, rounded_to_8_bits
from tidar_jax.drafters.adapters import Adapters
from tidar_jax.drafters.masks import run_block
from tidar_jax.kernels import int8_cache, native
from tidar_jax.kernels.matmul import cpu_argmax, project
from tidar_jax.kernels.quantized import BLOCK_FORMATS
from tidar_jax.model import layout as layouts
from tidar_jax.model.layer import Experts, LayerSpec
from tidar_jax.model.params import Params
from tidar_jax.model.parts import part
from tidar_jax.model.placing import for_decoding
from tidar_jax.model.quantization import quantized

pytestmark = pytest.mark.usefixtures("each_kernel_build")
DRAFTING = Adapters(draft_len=3, entry_layer=1, adapter_rank=5)


def mixture(*sizes, **settings):
    return (LayerSpec(feed_forward=Experts(*sizes, **settings)),) * TINY.layers


VARIANTS = {
    "llama": {"head_dim": 64, "heads": 6},
    "qwen2": {"head_dim": 24, "width": 44, "mlp_width": 50, "biases": ("query", "value", "down")},
    "qwen3": {"head_dim": 80, "heads": 2, "query_key_norm": True},
    "many KV heads": {"head_dim": 16, "heads": 19, "kv_heads": 19},
    "too narrow for the kernel": {"head_dim": 12},
    "granite": {"residual_scale": 0.3, "logit_scale": 0.2, "layer_specs": mixture(5, 2, 24)},
    "shared expert": {"width": 44, "layer_specs": mixture(40, 3, 18, False, shared_width=20)},
    "experts beside plain attention": {"head_dim": 12, "layer_specs": mixture(4, 4, 16)},
}


@functools.cache
def _forward_on(instruction_set):
    return jax.jit(lambda *arguments: Params.forward(*arguments))


def forward(params, *arguments):
    """A traced kernel keeps its instruction set, so each set needs a function of its own."""
    return _forward_on(params.module.cpu_kernels and native.instruction_set())(params, *arguments)


@functools.cache
def plain_and_fast(drafter=DRAFTING, **changes):
    plain = random_params(drafter, dataclasses.replace(TINY, **changes))
    return plain, for_decoding(plain.module.clone(cpu_kernels=True), jax.device_get(plain.weights))


def filled(params, lengths, capacity=80):
    """Random keys and values, in pages that are in no order."""
    rng, cache = np.random.default_rng(0), params.empty_cache(len(lengths), capacity)
    dtype, tables = params.module.cache_dtype, rng.permuted(np.asarray(cache.tables), axis=None)

    def random(x):
        if x.dtype != jnp.int8:
            return jnp.asarray(rng.normal(size=x.shape).astype(dtype).view(x.dtype))
        heads = rng.normal(size=(*x.shape[:-1], params.config.kv_heads, params.config.head_dim))
        return jax.jit(int8_cache.quantize)(heads.astype("f4")).reshape(x.shape)

    pool = jax.tree.map(random, cache.pool)
    return cache.replace(pool=pool, tables=jnp.asarray(tables), length=jnp.array(lengths))


def keys_of(cache, layer):
    """By row and position."""
    store = cache.pool["attention"]
    group, index = store.places[layer]
    keys = np.asarray(store.arrays[0])[index, np.asarray(cache.tables)[:, group]]
    return keys.reshape(len(keys), -1, keys.shape[-1])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.thorough
def test_a_step_equals_its_reference_implementation(variant):
    plain, fast = plain_and_fast(**VARIANTS[variant])
    cache = filled(plain, [0, 37, 61])
    tokens, layout = jnp.arange(27).reshape(3, 9), layouts.quadratic(cache.length, 3, 2)
    ours, theirs = (forward(p, tokens, layout, cache).replace(routing=None) for p in (fast, plain))
    for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_masks_that_skip_the_experts_do_not_depend_on_them():
    skipping = dataclasses.replace(DRAFTING, skips_experts=True)
    plain, fast = plain_and_fast(skipping, **VARIANTS["shared expert"])
    cache = filled(plain, [0, 37, 61])
    tokens, layout = jnp.arange(27).reshape(3, 9), layouts.quadratic(cache.length, 3, 2)
    expected = forward(plain, tokens, layout, cache).hidden
    np.testing.assert_allclose(forward(fast, tokens, layout, cache).hidden, expected, atol=1e-4)

    weights = jax.tree.map(lambda x: x, plain.weights)
    weights["backbone"]["layer_1"]["expert_down"] *= 5
    changed = forward(plain.replace(weights=weights), tokens, layout, cache).hidden
    np.testing.assert_array_equal(changed[:, 3:], expected[:, 3:])
    assert np.abs(changed - expected)[:, :3].max() > 0.01


@pytest.mark.parametrize("vocab_size", [5, 49_155])
def test_the_argmax_is_numpys_with_ties_and_past_the_last_whole_vector(vocab_size):
    scores = np.random.default_rng(0).integers(-9, 0, (4, 1, vocab_size)).astype("f4")
    scores[1, 0, -1], scores[2] = 1, -np.inf
    assert cpu_argmax(jnp.asarray(scores), jnp.int32(4)).tolist() == scores.argmax(-1).tolist()


@pytest.mark.thorough
def test_a_list_of_tokens_equals_its_padded_layout_on_both_paths():
    plain, fast = plain_and_fast(**VARIANTS["llama"])
    cache, tokens = filled(plain, [0, 37, 61]), jnp.arange(27).reshape(3, 9)
    real = jnp.array([[1, 1, 0, 1, 1, 1, 1, 0, 0], [0] * 9, [1, 1, 1] + [0] * 6], bool)
    layout = layouts.quadratic(cache.length, 3, 2)
    expected, listed = (
        forward(plain, tokens, layout, cache),
        layouts.without_padding(layout, real, 7, 5),
    )
    for params in (fast, plain):
        output = forward(params, tokens, listed, cache)
        assert output.hidden.shape[:2] == (1, 12)
        np.testing.assert_allclose(
            listed.by_segment(output.hidden)[real], expected.hidden[real], atol=1e-4
        )
        changed = np.any(keys_of(output.cache, 1) != keys_of(cache, 1), axis=2)
        assert [np.flatnonzero(row).tolist() for row in changed] == [[0, 1], [], [61, 62, 63]]


@pytest.mark.thorough
def test_packed_documents_with_no_cache_equal_their_plain_twin():
    plain, fast = plain_and_fast()
    tokens, layout = jnp.arange(40)[None], layouts.packed(jnp.arange(40)[None] // 17)
    ours, theirs = (forward(params, tokens, layout).hidden for params in (fast, plain))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_write_past_the_end_is_dropped():
    _, fast = plain_and_fast()
    cache = filled(fast, [78, 0])
    after = forward(fast, jnp.ones((2, 5), int), layouts.causal(cache.length, 5), cache).cache
    changed = np.any(keys_of(after, 0) != keys_of(cache, 0), axis=2)
    assert [np.flatnonzero(row).tolist() for row in changed] == [[78, 79], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("variant", ["llama", "shared expert"])
def test_a_token_gets_the_same_bits_in_ar_and_among_drafts_and_masks(variant):
    _, fast = plain_and_fast(**VARIANTS[variant])
    cache, tokens = filled(fast, [30]), jnp.arange(9)[None]
    together = forward(fast, tokens, layouts.quadratic(cache.length, 3, 2), cache).cache
    for index in range(3):
        layout = layouts.causal(cache.length, 1)
        cache = forward(fast, tokens[:, index, None], layout, cache).cache.commit(layout)
    np.testing.assert_array_equal(keys_of(together, 1)[:, :33], keys_of(cache, 1)[:, :33])


@pytest.mark.thorough
def test_masks_alone_on_rounded_layers_are_close_to_their_plain_twin():
    plain, fast = plain_and_fast(mlp_width=64, biases=("query", "down"))
    origin = jnp.asarray(np.random.default_rng(0).normal(size=(2, 32)), "f4")
    cache = filled(plain, [9, 37])
    block = jax.jit(lambda params: run_block(DRAFTING.block_model(params), cache, origin, 2)[0])
    assert 1e-4 < np.abs(block(fast) - block(plain)).mean() < 0.02


@pytest.fixture(scope="module")
def quantised_plain_and_fast():
    """The plain one rounds its tokens as the kernel does. It returns a step's results too."""
    config = dataclasses.replace(TINY, width=256, mlp_width=96, heads=16, kv_heads=8, head_dim=16)
    params = random_params(DRAFTING, config)
    weights = jax.tree.map(lambda w: np.asarray(w) / (1 if w.ndim == 1 else 4), params.weights)
    weights["backbone"] = quantized(weights["backbone"], config, "int4")
    module = params.module.clone(half_cache=True)
    plain, fast = (for_decoding(module.clone(cpu_kernels=own), weights) for own in (False, True))

    def rounding(x, matrices, *_, **__):
        sizes = [BLOCK_FORMATS[m.format].weights if hasattr(m, "words") else 0 for m in matrices]
        pairs = zip(sizes, matrices, strict=True)
        return [project(rounded_to_8_bits(x, size) if size else x, [m])[0] for size, m in pairs]

    cache = filled(plain, [0, 37])
    step = (jnp.arange(18).reshape(2, 9), layouts.quadratic(cache.length, 3, 2), cache)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(part, "project", rounding)
        return fast, step, jax.jit(lambda params: params.forward(*step))(plain)


@pytest.mark.thorough
def test_a_quantised_step_with_a_float16_cache_equals_its_plain_twin(quantised_plain_and_fast):
    fast, step, expected = quantised_plain_and_fast
    ours = jax.jit(lambda params: params.forward(*step))(fast)
    (_, values), (_, expected_values) = (x.cache.pool["attention"].arrays for x in (ours, expected))
    assert values.itemsize == 2
    # A sum's last bit now and then flips a rounding. Not rounding at all would differ by 1e-2.
    assert np.median(np.abs(ours.hidden - expected.hidden)) < 1e-3
    np.testing.assert_allclose(ours.hidden, expected.hidden, atol=0.1)
    assert np.mean(values[0] == expected_values[0]) > 0.99
