import json
import os
import re
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from tests.support import ROOT
from tidar_jax.kernels import grouped
from tidar_jax.kernels.quantized import Quantized
from tidar_jax.kernels.quantizer import quantize
from tidar_jax.model import sharding

EXPERTS, PER_TOKEN, WIDTH, EXPERT_WIDTH = 6, 2, 32, 64
STACK_SHAPES = [(EXPERTS, EXPERT_WIDTH, WIDTH)] * 2 + [(EXPERTS, WIDTH, EXPERT_WIDTH)]


def product(chosen, x, weights, *stacks):
    return grouped.apply_experts(x, chosen, weights, *stacks, jax.nn.silu)


def reference(chosen, x, weights, gate, up, down):
    """Runs every expert on every token, and gives those that were not chosen a weight of 0."""
    x, gate, up, down = (jnp.asarray(array, jnp.float32) for array in (x, gate, up, down))
    per_expert = (jax.nn.one_hot(chosen, len(gate)) * weights[..., None]).sum(-2)
    gated, linear = (jnp.einsum("btw,ehw->bteh", x, stack) for stack in (gate, up))
    return jnp.einsum("bte,bteh,ewh->btw", per_expert, jax.nn.silu(gated) * linear, down)


@jax.jit(static_argnums=(0, 1))
def with_gradients(function, trained, chosen, *arrays):
    """The output, and the gradients of the first `trained` arrays."""
    output, backward = jax.vjp(
        lambda *inputs: function(chosen, *inputs, *arrays[trained:]), *arrays[:trained]
    )
    return output, backward(arrays[0].astype(output.dtype))


def random_inputs(seed=0, rows=4, tokens=13):
    rng = np.random.default_rng(seed)
    chosen = rng.random((rows, tokens, EXPERTS)).argsort()[..., :PER_TOKEN].astype("i4")
    x, weights = rng.normal(size=(rows, tokens, WIDTH)), rng.random(chosen.shape)
    stacks = [rng.normal(size=shape) / np.sqrt(shape[-1]) for shape in STACK_SHAPES]
    return chosen, *(array.astype("f4") for array in (x, weights, *stacks))


def quantized(stack, format="Q8_0"):
    return jax.tree.map(lambda *parts: np.stack(parts), *(quantize(m, format) for m in stack))


def largest_error(ours, expected):
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True)
    return float(np.max([abs(np.asarray(a, "f4") - b).max() / abs(b).max() for a, b in pairs]))


ROUTINGS = {
    "random": lambda chosen: chosen,
    "all tokens on the last two experts": lambda chosen: 0 * chosen + [5, 4],
    "all tokens on one expert": lambda chosen: 0 * chosen + [2, EXPERTS],
    "padding": lambda chosen: np.where(np.arange(13)[:, None] % 3, chosen, EXPERTS),
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_output_and_all_gradients_equal_the_reference(routing):
    chosen, *arrays = random_inputs()
    chosen = ROUTINGS[routing](chosen).astype("i4")
    ours, expected = (with_gradients(f, 5, chosen, *arrays) for f in (product, reference))
    assert largest_error(ours, expected) < 1e-5


def test_padding_and_experts_that_no_token_chose_may_hold_anything():
    chosen, x, weights, *stacks = random_inputs()
    chosen = np.where(chosen == 3, EXPERTS, chosen)
    chosen[1] = EXPERTS
    expected = with_gradients(reference, 5, chosen, x, weights, *stacks)
    jax.block_until_ready(expected)  # JAX may still be reading the arrays that change next
    x[1] = weights[1] = np.nan
    for stack in stacks:
        stack[3] = np.nan
    assert largest_error(with_gradients(product, 5, chosen, x, weights, *stacks), expected) < 1e-5


def test_a_token_gets_the_same_bits_whatever_its_neighbours_are():
    chosen, x, weights, *stacks = random_inputs()
    others = random_inputs(seed=1)[:3]
    for other, array in zip(others, (chosen, x, weights), strict=True):
        other[3] = array[0]
    run = jax.jit(product)
    np.testing.assert_array_equal(run(chosen, x, weights, *stacks)[0], run(*others, *stacks)[3])


@pytest.mark.thorough
def test_bfloat16_is_close_to_float32():
    chosen, x, weights, *stacks = random_inputs()
    x, *stacks = (array.astype(jnp.bfloat16) for array in (x, *stacks))
    ours = with_gradients(product, 5, chosen, x, weights, *stacks)
    wide = (array.astype("f4") for array in (x, weights, *stacks))
    assert ours[0].dtype == jnp.bfloat16
    assert largest_error(ours, with_gradients(reference, 5, chosen, *wide)) < 0.03


@pytest.mark.thorough
def test_gradients_pass_through_frozen_quantised_stacks():
    chosen, x, weights, *stacks = random_inputs()
    stacks = [quantized(stack) for stack in stacks]
    expected = with_gradients(reference, 2, chosen, x, weights, *(s.dequantize() for s in stacks))
    assert largest_error(with_gradients(product, 2, chosen, x, weights, *stacks), expected) < 1e-5


def test_only_the_chosen_experts_are_computed():
    """The activation runs once for each tile, and so counts the rows that were multiplied."""
    tiles = []

    def activation(gate):
        jax.debug.callback(lambda rows: tiles.append(len(rows)), gate)
        return gate

    experts, tokens = 64, 256
    chosen = np.random.default_rng(0).random((1, tokens, experts)).argsort()[..., :2]
    x, stack = jnp.ones((1, tokens, 8)), jnp.ones((experts, 8, 8))
    run = jax.jit(
        lambda chosen: grouped.apply_experts(x, chosen, x[..., :2], *[stack] * 3, activation)
    )

    def rows_multiplied(chosen):
        tiles.clear()
        run(chosen).block_until_ready()
        jax.effects_barrier()
        return sum(tiles)

    assert chosen.size <= rows_multiplied(chosen) < 2.5 * chosen.size
    assert rows_multiplied(0 * chosen + [7, experts]) == tokens
    assert rows_multiplied(0 * chosen + experts) == 0


@pytest.mark.thorough
@pytest.mark.parametrize("format", ["float32", "bfloat16", "Q8_0"])
def test_frozen_stacks_are_never_copied_or_widened_whole(format):
    shape = (256, 256, 256)
    if format == "Q8_0":
        words = jax.ShapeDtypeStruct((256, 256, 8, 8), "u4")
        stack = Quantized(words, jax.ShapeDtypeStruct((256, 256, 8, 1), "f2"), format)
    else:
        stack = jax.ShapeDtypeStruct(shape, jnp.dtype(format))
    x, chosen = np.ones((1, 4, 256), "f4"), np.zeros((1, 4, 2), "i4")
    program = with_gradients.lower(product, 2, chosen, x, x[..., :2], stack, stack, stack)
    assert program.compile().memory_analysis().temp_size_in_bytes < 8 * 4 * 256 * 256


def on_eight_devices(training, expert, fsdp, tensor, quantise=False):
    """The error against the reference, and the shapes that devices gather."""
    chosen, x, weights, *stacks = random_inputs(rows=8, tokens=5)
    chosen[:, 3] = EXPERTS
    stacks = [quantized(stack) for stack in stacks] if quantise else stacks
    trained = 5 if training else 1
    wide = [stack.dequantize() for stack in stacks] if quantise else stacks
    expected = jax.device_get(with_gradients(reference, trained, chosen, x, weights, *wide))

    mesh = sharding.make_mesh(fsdp, tensor, expert=expert)
    rules = [("expert", "expert"), ("expert_mlp", ("tensor", "fsdp"))]
    rules += [("batch", sharding.BATCH_AXES)] * training
    down_axes = ("expert",) if quantise else ("expert", None, "expert_mlp")
    axes = [("batch",)] * 3 + [("expert", "expert_mlp")] * 2 + [down_axes]
    with jax.set_mesh(mesh), nn.logical_axis_rules(rules):
        placed = [
            jax.device_put(array, NamedSharding(mesh, nn.logical_to_mesh_axes(names)))
            for array, names in zip((chosen, x, weights, *stacks), axes, strict=True)
        ]
        program = with_gradients.lower(product, trained, *placed).compile()
        error = largest_error(program(*placed), expected)
    gathered = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather\(", program.as_text())
    return {"correct": error < 1e-5, "gathered": sorted(set(gathered))}


@pytest.mark.thorough
def test_a_mesh_gives_the_same_results_and_gathers_no_other_devices_experts():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.kernels.test_grouped"]
    report = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))
    assert report == {
        # The tokens and choices of two rows; then of four, and FSDP's half of 3 of the 6 experts.
        "data and expert": {"correct": True, "gathered": ["2,5,2", "2,5,32"]},
        "training": {"correct": True, "gathered": ["3,32,32", "4,5,2", "4,5,32"]},
        "decoding": {"correct": True, "gathered": []},
        "a split that would cut a block": {"correct": True, "gathered": []},
    }


if __name__ == "__main__":
    cases = {
        "data and expert": (True, 2, 1, 1),
        "training": (True, 2, 2, 2),
        "decoding": (False, 2, 2, 2),
        "a split that would cut a block": (False, 2, 2, 2, True),
    }
    print(json.dumps({name: on_eight_devices(*case) for name, case in cases.items()}))
