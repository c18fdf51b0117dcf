"""The grouped product of a mixture of experts: an expert multiplies only the tokens that chose it.

A pair is one token with one of its chosen experts. The pairs are sorted by expert. An outer loop
visits each expert that has pairs and reads its matrices once. An inner loop multiplies that
expert's pairs, in tiles of a fixed number of rows:

    sorted pairs    0 0 0 0 0 2 2 3 3 3 3      (each pair's expert; nobody chose expert 1)
    tiles of 4      0 0 0 0 | 0 . . . | 2 2 . . | 3 3 3 3

Both loops have computed lengths, so the work follows the routing and no token is dropped. JAX
cannot differentiate such loops, so the backward pass is written out. `jax.lax.ragged_dot` is no
substitute: on a CPU and a GPU it multiplies every token by every expert.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from tidar_jax import device
from tidar_jax.kernels.gating import Activation, gated
from tidar_jax.kernels.gpu.tiling import Tiled
from tidar_jax.kernels.grouped_mesh import ColumnRange, split_over_mesh
from tidar_jax.kernels.matmul import invariant_tile_rows, precision_for
from tidar_jax.kernels.quantized import Quantized

Stack = Float[Array, "_ _ _"] | Quantized | Tiled
"""One matrix for each expert: `[experts, outputs, inputs]`."""


class _Projections(NamedTuple):
    """The three projections of a gated MLP: stacks, one expert's matrices, or their gradients."""

    gate: Any
    up: Any
    down: Any
    biases: Any = None
    """None, or `[experts, outputs]` for each of `gate` and `up`."""


_WEIGHTS = ("gate", "up", "down", "gate_bias", "up_bias")


def apply_experts(
    x: Float[Array, "batch tokens width"],
    chosen: Int[Array, "batch tokens per_token"],
    weights: Float[Array, "batch tokens per_token"],
    gate: Stack,
    up: Stack,
    down: Stack,
    activation: Activation,
    batch_invariant: bool = False,
    biases: tuple[Array, Array] | None = None,
) -> Float[Array, "batch tokens width"]:
    """Returns, for each token, the sum over its chosen experts `e` of
    `weight * down[e] @ (activation(gate[e] @ x) * (up[e] @ x))`. The two inner products may have
    `biases`.

    A `chosen` equal to the number of experts marks padding, which costs no work and adds nothing.
    A token's experts are summed in float32 and in a fixed order, whatever the batch holds.
    With `batch_invariant`, tiles have one size, so a token's result has the same bits in any batch.
    On a mesh, the work is split as the logical axes `batch`, `expert` and `expert_mlp` are.
    """
    if any(isinstance(stack, Tiled) for stack in (gate, up, down)):
        from tidar_jax.kernels.gpu.experts import mix_experts  # Mosaic GPU is slow to import

        return mix_experts(x, chosen, weights, gate, up, down, activation, biases)
    experts = gate.shape[0]

    def product(x: Array, chosen: Array, weights: Array, *stacks: Any) -> Array:
        rows, chosen, weights = (a.reshape(-1, a.shape[-1]) for a in (x, chosen, weights))
        fastest = _tile_rows(len(chosen), chosen.shape[1], experts)
        tile_rows = invariant_tile_rows() if batch_invariant else fastest
        output = _mixture(activation, tile_rows, rows, chosen, weights, _Projections(*stacks))
        return output.reshape(x.shape)

    if jax.sharding.get_abstract_mesh().size > 1:
        return split_over_mesh(product, x, chosen, weights, gate, up, down, biases).astype(x.dtype)
    return product(x, chosen, weights, gate, up, down, biases).astype(x.dtype)


def _tile_rows(tokens: int, per_token: int, experts: int) -> int:
    """A larger tile multiplies faster, but each expert's last tile is half empty on average."""
    largest = 128 if device.current().is_host else 512
    average_pairs = tokens * per_token // experts
    power_of_two = 1 << average_pairs.bit_length()
    # XLA on a CPU is much slower for one row of 16-bit floats than for two.
    return max(2, min(tokens, max(8, power_of_two), largest))


class _Tile(NamedTuple):
    """Rows past the expert's last pair have indices out of range: they read 0 and write nothing."""

    start: Array
    """Its first row's place among the sorted pairs."""
    pairs: Array
    tokens: Array


class _SortedPairs:
    """The pairs in the order of their experts, and the two loops over them."""

    def __init__(
        self, chosen: Int[Array, "tokens per_token"], experts: int, tile_rows: int
    ) -> None:
        self.tile_rows, self.total, self.per_token = tile_rows, chosen.size, chosen.shape[1]
        sorted_experts, order = jax.lax.sort_key_val(chosen.ravel(), jnp.arange(chosen.size))
        self.order = jnp.pad(order, (0, tile_rows))
        self.bounds = jnp.searchsorted(
            sorted_experts, jnp.arange(experts + 1), method="compare_all"
        )

    def for_each_expert(self, visit: Callable[[Array, Any], Any], carry: Any) -> Any:
        """Runs `carry = visit(expert, carry)` for each expert that has pairs, in order."""
        has_pairs = self.bounds[1:] > self.bounds[:-1]
        [active] = jnp.nonzero(has_pairs, size=len(has_pairs))
        return jax.lax.fori_loop(0, has_pairs.sum(), lambda i, c: visit(active[i], c), carry)

    def for_each_tile(self, expert: Array, visit: Callable[[_Tile, Any], Any], carry: Any) -> Any:
        """Runs `carry = visit(tile, carry)` for each tile of one expert's pairs, in order."""
        first, end = self.bounds[expert], self.bounds[expert + 1]

        def visit_tile(index: Array, carry: Any) -> Any:
            start = first + index * self.tile_rows
            pairs = jax.lax.dynamic_slice_in_dim(self.order, start, self.tile_rows)
            pairs = jnp.where(start + jnp.arange(self.tile_rows) < end, pairs, self.total)
            return visit(_Tile(start, pairs, pairs // self.per_token), carry)

        tiles = (end - first + self.tile_rows - 1) // self.tile_rows
        return jax.lax.fori_loop(0, tiles, visit_tile, carry)


def _forward(
    activation: Activation,
    tile_rows: int,
    x: Array,
    chosen: Array,
    weights: Array,
    stacks: _Projections,
    save_projections: bool = False,
) -> tuple[Array, list[Array]]:
    """Returns the output in float32 and, on request, each sorted pair's gate and up projections."""
    experts, expert_width, _ = stacks.gate.shape
    pairs = _SortedPairs(chosen, experts, tile_rows)

    def run_expert(expert: Array, carry: Any) -> Any:
        gate, up, down = (_read_matrix(stack, expert, x.dtype) for stack in stacks[:3])

        def run_tile(tile: _Tile, carry: Any) -> Any:
            output, saved = carry
            rows = _read_rows(x, tile.tokens)
            projections = [_product("ri,oi->ro", rows, matrix) for matrix in (gate, up)]
            if stacks.biases:
                projections = [
                    y + b[expert] for y, b in zip(projections, stacks.biases, strict=True)
                ]
            projections = [y.astype(x.dtype) for y in projections]
            result = _product("ri,oi->ro", gated(activation, *projections), down)
            result *= _read_rows(weights.ravel(), tile.pairs)[:, None]
            if save_projections:  # the next expert overwrites this tile's unused rows
                saved = [
                    jax.lax.dynamic_update_slice_in_dim(
                        buffer, new.astype(saved_dtype), tile.start, 0
                    )
                    for buffer, new in zip(saved, projections, strict=True)
                ]
            return output.at[tile.tokens].add(result, mode="drop"), saved

        return pairs.for_each_tile(expert, run_tile, carry)

    saved_dtype = x.dtype if device.current().has_16_bit_floats else jnp.float32
    buffer = jnp.zeros((chosen.size + tile_rows, expert_width), saved_dtype)
    saved = [buffer, buffer] if save_projections else []
    output, saved = pairs.for_each_expert(run_expert, (jnp.zeros(x.shape, jnp.float32), saved))
    return output, saved


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mixture(
    activation: Activation,
    tile_rows: int,
    x: Array,
    chosen: Array,
    weights: Array,
    stacks: _Projections,
) -> Array:
    return _forward(activation, tile_rows, x, chosen, weights, stacks)[0]


def _mixture_forward(activation: Activation, tile_rows: int, *arguments: Any) -> tuple[Array, Any]:
    """JAX wraps each array with a flag, `perturbed`, that says whether its gradient is wanted."""
    x, chosen, weights, stacks = jax.custom_derivatives.custom_vjp_primal_tree_values(arguments)
    output, saved = _forward(
        activation, tile_rows, x, chosen, weights, stacks, save_projections=True
    )
    *matrices, biases = arguments[-1]
    trained = {
        name: stack.value
        for name, stack in zip(_WEIGHTS, [*matrices, *(biases or ())], strict=False)
        if not isinstance(stack, Quantized | ColumnRange) and stack.perturbed
    }
    return output, (x, chosen, weights, stacks, saved, trained)


def _mixture_backward(
    activation: Activation, tile_rows: int, residuals: Any, d_output: Array
) -> tuple[Any, ...]:
    """`d_name` is the loss's gradient with respect to `name`. Frozen stacks get none."""
    x, chosen, weights, stacks, saved, trained = residuals
    pairs = _SortedPairs(chosen, stacks.gate.shape[0], tile_rows)

    def run_expert(expert: Array, carry: Any) -> Any:
        gate, up, down = (_read_matrix(stack, expert, x.dtype) for stack in stacks[:3])

        def run_tile(tile: _Tile, carry: Any) -> Any:
            d_x, d_weights, d_matrices = carry
            projections = [
                jax.lax.dynamic_slice_in_dim(buffer, tile.start, tile_rows).astype(x.dtype)
                for buffer in saved
            ]
            hidden, gated_vjp = jax.vjp(functools.partial(gated, activation), *projections)
            weight = _read_rows(weights.ravel(), tile.pairs)[:, None]
            d_result = _read_rows(d_output, tile.tokens).astype(x.dtype)
            d_weighted_hidden = _product("ro,oi->ri", d_result, down)
            d_gate, d_up = gated_vjp((weight * d_weighted_hidden).astype(x.dtype))
            d_rows = _product("ro,oi->ri", d_gate, gate) + _product("ro,oi->ri", d_up, up)
            d_weight = (d_weighted_hidden * hidden).sum(axis=1)

            rows = _read_rows(x, tile.tokens)
            gradients = {
                "gate": _product("ro,ri->oi", d_gate, rows),
                "up": _product("ro,ri->oi", d_up, rows),
                "down": _product("ro,ri->oi", d_result, (weight * hidden).astype(x.dtype)),
                "gate_bias": d_gate.sum(axis=0, dtype=jnp.float32),
                "up_bias": d_up.sum(axis=0, dtype=jnp.float32),
            }
            return (
                d_x.at[tile.tokens].add(d_rows, mode="drop"),
                d_weights.at[tile.pairs].set(d_weight, mode="drop"),
                {name: d + gradients[name] for name, d in d_matrices.items()},
            )

        d_x, d_weights, d_stacks = carry
        d_matrices = {name: _zeros(stack.shape[1:]) for name, stack in trained.items()}
        d_x, d_weights, d_matrices = pairs.for_each_tile(
            expert, run_tile, (d_x, d_weights, d_matrices)
        )
        d_stacks = {
            name: jax.lax.dynamic_update_index_in_dim(d_stack, d_matrices[name], expert, 0)
            for name, d_stack in d_stacks.items()
        }
        return d_x, d_weights, d_stacks

    d_stacks = {name: _zeros(stack.shape) for name, stack in trained.items()}
    d_x, d_weights, d_stacks = pairs.for_each_expert(
        run_expert, (_zeros(x.shape), _zeros((weights.size,)), d_stacks)
    )
    d_stacks = {name: d_stack.astype(trained[name].dtype) for name, d_stack in d_stacks.items()}
    *d_matrices, d_gate_bias, d_up_bias = map(d_stacks.get, _WEIGHTS)
    return (
        d_x.astype(x.dtype),
        None,
        d_weights.reshape(weights.shape).astype(weights.dtype),
        _Projections._make([*d_matrices, stacks.biases and (d_gate_bias, d_up_bias)]),
    )


_mixture.defvjp(_mixture_forward, _mixture_backward, symbolic_zeros=True)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    precision = precision_for(left.dtype)
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=jnp.float32
    )


def _zeros(shape: tuple[int, ...]) -> Array:
    return jnp.zeros(shape, jnp.float32)


def _read_rows(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="fill", fill_value=0)


def _read_matrix(stack: Array | Quantized | ColumnRange, expert: Array, dtype: Any) -> Array:
    """One expert's matrix in `dtype`. The other experts are neither read nor converted."""
    if isinstance(stack, ColumnRange):
        matrix = _read_matrix(stack.stack, expert, dtype)
        return jax.lax.dynamic_slice_in_dim(matrix, stack.start, stack.size, axis=1)

    def take(array: Array) -> Array:
        if array.dtype.itemsize != 2 or device.current().has_16_bit_floats:
            return jax.lax.dynamic_index_in_dim(array, expert, keepdims=False)
        # XLA would widen the whole stack in order to slice it, so it is sliced as integers. The
        # barrier keeps that cast inside the loop: outside, it would copy the whole stack.
        array, index = jax.lax.optimization_barrier((array, expert))
        bits = jax.lax.dynamic_index_in_dim(array.view(jnp.uint16), index, keepdims=False)
        return bits.view(array.dtype)

    matrix = jax.tree.map(take, stack)
    return (matrix.dequantize() if isinstance(matrix, Quantized) else matrix).astype(dtype)
