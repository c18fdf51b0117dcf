"""The CPU's attention kernel across its chunks of 512 positions, with each type of cache."""

import hashlib
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.test_layer import filled, forward, plain_and_fast
from tests.support import ROOT, TINY, require
from tidar_jax.kernels import native
from tidar_jax.model import layout as layouts
from tidar_jax.model.layer import Attention, LayerSpec

CAPACITY = 1600
SHAPES = {
    "grouped": {"head_dim": 64, "heads": 6},
    "a KV head each": {"head_dim": 80, "heads": 19, "kv_heads": 19},
    "narrow": {"head_dim": 24},
    "window and sinks": {
        "head_dim": 16,
        "layer_specs": (LayerSpec(Attention(window=530, sinks=True)),) * TINY.layers,
    },
}
CACHES = {"float32": {}, "float16": {"half_cache": True}, "int8": {"int8_cache": True}}
QUICK = ("grouped", "int8")
OTHERS = [(shape, cache) for shape in SHAPES for cache in CACHES if (shape, cache) != QUICK]


def models(shape, cache):
    both = plain_and_fast(context_len=CAPACITY, **SHAPES[shape])
    return [params.replace(module=params.module.clone(**CACHES[cache])) for params in both]


def check_against_the_reference(shape, cache_type):
    plain, fast = models(shape, cache_type)
    cache = filled(plain, [0, 510, 1535], CAPACITY)
    step = (jnp.arange(27).reshape(3, 9), layouts.quadratic(cache.length, 3, 2), cache)
    ours, theirs = (forward(params, *step) for params in (fast, plain))
    # A sum's last bit now and then flips the rounding of a key or a value.
    assert np.median(abs(ours.hidden - theirs.hidden)) < 1e-5
    np.testing.assert_allclose(ours.hidden, theirs.hidden, atol=2e-2)
    if cache_type == "int8":
        written, expected = (x.cache.pool["attention"].arrays[1] for x in (ours, theirs))
        codes = np.arange(written.shape[-1]) % (plain.config.head_dim + 4) < plain.config.head_dim
        assert np.sum(np.asarray(written != expected)[..., codes]) < 10


def check_the_same_bits(shape, cache_type):
    """The same 32 tokens from position 1,020 on: in AR, in a prompt's segments, and in a tree."""
    _, fast = models(shape, cache_type)
    start, tokens, alone = filled(fast, [1020], CAPACITY), np.arange(32), []
    cache = start
    for token in tokens:
        output = forward(fast, token[None, None], layout := layouts.causal(cache.length, 1), cache)
        cache = output.cache.commit(layout)
        alone.append(np.asarray(output.hidden)[0, 0])

    segments = start.replace(tables=start.tables.repeat(2, 0), length=jnp.array([1020, 1036]))
    prompt = forward(fast, tokens.reshape(2, 16), layouts.causal(segments.length, 16), segments)
    np.testing.assert_array_equal(prompt.hidden.reshape(32, -1), alone)

    # Each token of the text has a sibling before it, so its place in the pass is not its position.
    listed = np.stack([tokens[:10] + 1, tokens[:10]], 1).ravel()[1:]
    layout = layouts.tree(start.length, jnp.arange(18)[None] // 2 * 2)
    tree = forward(fast, listed[None], layout, start)
    np.testing.assert_array_equal(tree.hidden[0, ::2], alone[:10])
    return np.stack(alone)


@pytest.mark.parametrize("check", [check_against_the_reference, check_the_same_bits])
@pytest.mark.thorough
def test_the_default_build(check):
    require(native.instruction_set(), "the CPU kernels are not built")
    check(*QUICK)


@pytest.mark.slow
@pytest.mark.usefixtures("each_kernel_build")
@pytest.mark.parametrize(("shape", "cache"), [QUICK, *OTHERS])
def test_every_build_shape_and_cache(shape, cache):
    check_against_the_reference(shape, cache)
    check_the_same_bits(shape, cache)


@pytest.mark.slow
def test_the_number_of_threads_changes_no_bit():
    require(native.instruction_set(), "the CPU kernels are not built")
    command = [sys.executable, "-m", "tests.kernels.test_long_texts"]
    digests = {
        subprocess.check_output(command, env=os.environ | {"TIDAR_THREADS": threads}, cwd=ROOT)
        for threads in ("1", "2", "5")
    }
    assert len(digests) == 1


if __name__ == "__main__":
    results = [check_the_same_bits(shape, "float16") for shape in ("grouped", "a KV head each")]
    print(hashlib.sha256(np.stack(results)).hexdigest())
