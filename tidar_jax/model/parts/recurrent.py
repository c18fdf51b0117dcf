"""What the recurrent mixers share. Each projects its input, runs `kernels/recurrence.py` over the
tokens, gates the result and projects it back. `run_kernel` calls `cpu/parts/recurrent.h`.

Their weights have common names, of which each mixer has some:

    mixer_in            the channels of the convolution
    mixer_input_gate    multiplies those
    mixer_step          each head's step, and `mixer_beta` each head's beta
    mixer_gate          gates the recurrence's output
    mixer_out           the output projection

The others are the fields of `RecurrenceWeights`, and `gated_norm_scale`.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from tidar_jax.errors import UsageError
from tidar_jax.kernels import native
from tidar_jax.kernels.packing import kernel_arguments
from tidar_jax.kernels.recurrence import (
    RULES,
    Recurrence,
    RecurrenceWeights,
    States,
    Walk,
    advance,
)
from tidar_jax.model.cache.groups import RecurrentState
from tidar_jax.model.cache.recurrent import Pending, StateSpec, StateStore, walk_of
from tidar_jax.model.cache.spec import RECURRENT
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.parts.kernel_call import call_kernel, linear_weights
from tidar_jax.model.parts.part import Hidden, LayerInputs, Mixer, WeightSpec

IN = ("mixer_in", ("mixer_in", "mixer_input_gate", "mixer_step", "mixer_beta", "mixer_gate"))
OUT = ("mixer_out", ("mixer_out",))
NO_MASKS = (
    "masks cannot run through a recurrent layer: the masks of a block attend to each other in "
    "both directions, and a recurrence reads its tokens in one"
)


@dataclass(frozen=True)
class RecurrentMixer(Mixer):
    def recurrence(self, config: BackboneConfig) -> Recurrence:
        raise NotImplementedError

    def gated(self, outputs: Array, gate: Array, inputs: LayerInputs) -> Array:
        """From the recurrence's outputs and `mixer_gate`'s, in float32, `mixer_out`'s input."""
        raise NotImplementedError

    def cache_group(self, config: BackboneConfig) -> RecurrentState:
        shape = self.recurrence(config)
        matrix = (shape.heads * shape.key_dim, shape.value_dim) if shape.heads else None
        return RecurrentState((shape.taps - 1, shape.channels), matrix)

    def run(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        layout, (store, walk) = inputs.layout, self._store_and_walk(pool, inputs)
        names = tuple(name for name in IN[1] if name in inputs.weights)
        projected = dict(zip(names, inputs.linear(x, IN[0], names), strict=True))
        gate = projected.pop("mixer_gate")
        if "mixer_input_gate" in projected:
            projected["mixer_in"] *= projected.pop("mixer_input_gate")
        listed = layout.to_list(jnp.concatenate(list(projected.values()), axis=-1))

        recurrence, layer = self.recurrence(inputs.config), store.layers.index(inputs.index)
        weights, kernel = _recurrence_weights(inputs), inputs.recurrence_kernel
        outputs, states = advance(recurrence, weights, listed, walk, store.states, layer, kernel)
        gated = self.gated(outputs.reshape(gate.shape), gate.astype(jnp.float32), inputs)
        [output] = inputs.linear(gated.astype(x.dtype), *OUT)
        later = Partial(_advance_later(recurrence, layer, kernel), weights)
        return output, _with_states(pool, inputs, states, listed, later)

    def call_kernel(self, x: Hidden, pool: Any, inputs: LayerInputs) -> tuple[Hidden, Any]:
        """`run_kernel` for the mixers whose rule and gate the CPU kernel knows."""
        store, walk = self._store_and_walk(pool, inputs)
        recurrence, layer = self.recurrence(inputs.config), store.layers.index(inputs.index)
        weights = _recurrence_weights(inputs)
        width = recurrence.channels + recurrence.heads * (1 + (recurrence.rule == "delta"))
        x, *arrays, listed = call_kernel(
            "tidar_recurrent",
            x,
            inputs,
            [
                *weights,
                inputs.weights.get("gated_norm_scale"),
                *linear_weights(inputs, *IN),
                *linear_weights(inputs, *OUT),
            ],
            norm_prefix="attention",
            updated=_kernel_states(store.states),
            arrays=[jnp.stack(walk).astype(jnp.int32)],
            results=[jax.ShapeDtypeStruct((len(walk.used), width), jnp.float32)],
            **_kernel_settings(recurrence, layer),
        )
        later = Partial(_advance_later_on_kernel(recurrence, layer), weights)
        return x, _with_states(pool, inputs, _from_kernel(arrays, recurrence), listed, later)

    def _store_and_walk(self, pool: Any, inputs: LayerInputs) -> tuple[StateStore, Walk]:
        """A pass without a cache gets a store that it neither reads nor writes."""
        if inputs.layout.drafting_len:
            raise UsageError(NO_MASKS)
        if store := _store_in(pool):
            return store, walk_of(inputs.layout, inputs.kv_reader.tables, store.group)
        shapes = StateSpec(self.cache_group(inputs.config), (inputs.index,)).shapes(1, 0, None)
        return jax.tree.map(jnp.zeros_like, shapes), walk_of(inputs.layout, None, 0)


def projection(outputs: int, width: int, hf_name: str, gguf_name: str, axis: Any) -> WeightSpec:
    return WeightSpec((outputs, width), (axis, "embed"), hf_name, gguf_name)


def vector(size: int, hf_name: str, gguf_name: str, initial: float) -> WeightSpec:
    return WeightSpec((size,), (None,), hf_name, gguf_name, nn.initializers.constant(initial))


def biases(specs: dict[str, WeightSpec], sizes: dict[str, int]) -> dict[str, WeightSpec]:
    return {
        f"{name}_bias": vector(size, specs[name].hf_name, specs[name].gguf_name, 0.0)
        for name, size in sizes.items()
    }


def _store_in(pool: Any) -> StateStore | None:
    return pool.get(RECURRENT) if isinstance(pool, dict) else None


def _recurrence_weights(inputs: LayerInputs) -> RecurrenceWeights:
    return RecurrenceWeights(*map(inputs.weights.get, RecurrenceWeights._fields))


def _with_states(
    pool: Any, inputs: LayerInputs, states: States, listed: Array, later: Partial
) -> Any:
    if not (store := _store_in(pool)):
        return pool
    token_list = inputs.layout.as_list().token_list
    assert token_list
    pending = store.pending | {inputs.index: Pending(listed, token_list.entry, later)}
    return pool | {RECURRENT: store.replace(states=states, pending=pending)}


@functools.cache  # a pytree compares its functions by identity
def _advance_later(recurrence: Recurrence, layer: int, kernel: Any) -> Any:
    return lambda *arguments: advance(recurrence, *arguments, layer, kernel)[1]  # type: ignore[call-arg]


@functools.cache
def _advance_later_on_kernel(recurrence: Recurrence, layer: int) -> Any:
    def call(weights: RecurrenceWeights, listed: Array, walk: Walk, states: States) -> States:
        arrays, (buffers, formats) = _kernel_states(states), kernel_arguments(list(weights))
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
        kernel = native.kernel("tidar_advance", shapes, input_output_aliases={0: 0, 1: 1})
        settings = {k: np.int64(v) for k, v in _kernel_settings(recurrence, layer).items()}
        arguments = (*arrays, jnp.stack(walk).astype(jnp.int32), listed, *buffers)
        return _from_kernel(kernel(*arguments, formats=formats, **settings), recurrence)

    return call


def _kernel_states(states: States) -> list[Array]:
    """The kernels always take matrices."""
    return [states.tails, jnp.zeros(1) if states.matrices is None else states.matrices]


def _from_kernel(arrays: list[Array], recurrence: Recurrence) -> States:
    return States(arrays[0], arrays[1] if recurrence.heads else None)


def _kernel_settings(recurrence: Recurrence, layer: int) -> dict[str, Any]:
    return dataclasses.asdict(recurrence) | {"rule": RULES.index(recurrence.rule), "layer": layer}
