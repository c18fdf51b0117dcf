"""The H100's attention kernels, in the interpreter. `interpreting` also fails on a race."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.gpu_interpreter import interpreting, needs_interpreter
from tests.kernels.paged_passes import Segment, Text, assert_same_bits, chain
from tests.support import TINY, causal_logits, random_params
from tidar_jax.drafters.lookup import PROMPT_LOOKUP_ONLY
from tidar_jax.kernels import paged_kernels
from tidar_jax.kernels.gpu import attention, attention_blocks, attention_recent
from tidar_jax.model import layout as layouts

pytestmark = [needs_interpreter, pytest.mark.thorough]
SLOW = pytest.mark.slow


@pytest.fixture
def kernel():
    with interpreting():
        yield attention.attention


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "listed"),
    [
        (6, 2, 64, 150, True),
        pytest.param(16, 1, 128, None, True, marks=SLOW),
        pytest.param(7, 1, 256, 20, False, marks=SLOW),
        pytest.param(1, 1, 64, None, False, marks=SLOW),
    ],
)
def test_scattered_pages_among_nan_equal_dense_attention(
    kernel, heads, kv_heads, head_dim, window, listed
):
    text = Text(kernel, "bfloat16", heads, kv_heads, head_dim, window)
    text.run([chain(0, 1), Segment(600, (0, 0, 2))], spare=2, block_len=12, listed=listed)


@pytest.mark.parametrize(
    ("heads", "window", "more"), [(4, None, False), pytest.param(7, 700, True, marks=SLOW)]
)
def test_a_real_token_has_the_same_bits_in_every_pass(kernel, monkeypatch, heads, window, more):
    """Each split has more blocks than stages, and a block ends among these tokens' keys."""
    text = Text(kernel, "bfloat16", heads, kv_heads=1, window=window)
    tree = Segment(1628, (0, 0, 1, 2, 2, 5))
    passes = [text.run([chain(1624, 10)], listed=False), text.run([chain(1631, 1), tree], spare=3)]
    if more:
        monkeypatch.setattr(attention_blocks, "ENOUGH_PROGRAMS", 1)  # a program takes many tiles
        deep = Segment(1602, (0, 0, *range(2, 31)))
        passes.append(text.run([chain(3, 2), deep, chain(1630, 1)], spare=1, block_len=17))
    assert_same_bits(*passes)


@SLOW
@pytest.mark.parametrize("head_dim", [64, 512])
def test_sinks_and_heads_in_slices_equal_dense_attention_in_every_pass(kernel, head_dim):
    """With 600 keys, a split has two blocks, and so reuses a wide head's one stage."""
    text = Text(kernel, "bfloat16", heads=4, kv_heads=2, head_dim=head_dim, has_sinks=True)
    tree = text.run([chain(0, 1), Segment(600, (0, 0, 2))], block_len=2)
    assert_same_bits(tree, text.run([chain(601, 1)]))


def test_the_declared_bytes_are_those_that_the_interpreter_moves(kernel, monkeypatch):
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    memory, moved = shared_memory.GPUSharedMemory, []
    global_memory = shared_memory.get_memory_space_idx(attention_blocks.plgpu.GMEM)

    def count(method, thread_argument):
        original = getattr(memory, method)

        def counting(self, key, access, *arguments, **options):
            result = original(self, key, access, *arguments, **options)
            if key.memory_space_id == global_memory and arguments[thread_argument] is not None:
                moved.append((arguments[0] if thread_argument else result[0]).nbytes)
            return result

        monkeypatch.setattr(memory, method, counting)

    for thread_argument, method in enumerate(["get", "store", "swap"]):
        count(f"{method}_buffer_content", thread_argument)
    Text(kernel, "bfloat16", heads=4, kv_heads=1).run([chain(640, 2)], spare=1, block_len=3)
    jax.effects_barrier()
    results = {
        attention_blocks.REAL_NAME: (3, 1, attention_blocks.SPLITS, 4, 64),
        attention_recent.NAME: (3, 1, 1, 4, 64),
        attention_blocks.MASKS_NAME: (9, 1, 1, 4, 64),
    }
    declared = sum(attention.bytes_moved(*call, 640, 2, 6) for call in results.items())
    # The count allows for three blocks of the list, and this one fits in one.
    allowance = 2 * 4 * (64 * 64 * 2)  # each has keys, values and two warpgroups' flags
    assert declared - allowance == pytest.approx(sum(moved), rel=0.002)
    assert attention.bytes_moved("another kernel", (1,), 640, 2, 6) is None


@SLOW
def test_the_check_at_start_up_passes(kernel):
    check = paged_kernels.check.__wrapped__("gpu", 2, 1, 64, jnp.bfloat16)
    assert check.problem is None, check


@SLOW
def test_a_whole_model_gives_the_logits_of_an_uncached_pass(kernel):
    config = dataclasses.replace(TINY, heads=2, kv_heads=1, head_dim=64)
    exact = random_params(PROMPT_LOOKUP_ONLY, config)
    params = exact.replace(module=exact.module.clone(dtype=jnp.bfloat16, attention_kernel=kernel))
    text = jnp.asarray(np.random.default_rng(0).integers(50, size=36))

    @jax.jit
    def logits(params, cache):
        output = params.forward(text[None], layouts.causal(cache.length, len(text)), cache)
        return params.logits(output.hidden[0])

    expected = causal_logits(exact, text)
    errors = logits(params, params.empty_cache(1, 64, len(text))) - expected
    assert jnp.linalg.norm(errors) < 0.05 * jnp.linalg.norm(expected)
