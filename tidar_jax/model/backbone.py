"""The ordinary autoregressive model: its weights, and the loop over its layers."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from tidar_jax.model import stacking
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import LayerAdapters
from tidar_jax.model.layer import layer_embedding_specs, run_layer, specs_of, weight_specs
from tidar_jax.model.parts.part import Hidden, LayerInputs, Routing
from tidar_jax.model.positions import LayerPositions
from tidar_jax.model.weights import Weights, declare, small_normal


class Carry(NamedTuple):
    """The state that is passed from one layer to the next."""

    x: Any
    """The hidden states."""
    pool: Any
    """The cache's arrays, or None for a pass without a cache."""
    tapped: Any = None
    """`[tapped layers, batch, tokens, width]`: the outputs of the layers that a drafter reads."""
    shared_kv: Any = None
    """By layer: this pass's keys and values, for the layers whose keys later ones read."""


class LayerWeights(nn.Module):
    config: BackboneConfig
    index: int

    @nn.compact
    def __call__(self) -> Weights:
        return {
            name: declare(self, name, spec.init, spec.shape, spec.axes)
            for name, spec in weight_specs(self.config, self.index).items()
        }


class Backbone(nn.Module):
    config: BackboneConfig
    cpu_kernels: bool
    remat: bool
    recurrence_kernel: Any = None

    def setup(self) -> None:
        config = self.config
        table = (small_normal, (config.vocab_size, config.width), ("vocab", "embed"))
        self.embedding = declare(self, "embedding", *table)
        if not config.tied_embeddings:
            self.readout = declare(self, "readout", *table)
        self.layer_embedding_weights = {
            name: declare(self, name, spec.init, spec.shape, spec.axes)
            for name, spec in layer_embedding_specs(config).items()
        }
        self.layer = [LayerWeights(config, index) for index in range(config.layers)]
        self.final_norm = declare(
            self, "final_norm", nn.initializers.ones, (config.width,), (None,)
        )

    def run_layers(
        self,
        layers: range,
        carry: Carry,
        positions: LayerPositions,
        kv_reader: Any,
        adapters: LayerAdapters,
        tapped_layers: tuple[int, ...] = (),
        batch_invariant: bool = False,
        layer_embeddings: Any = None,
    ) -> tuple[Carry, list[Routing]]:
        """Layers whose weights are stacked run as a scan, and the others one by one.

        Also returns the routing of the real tokens in the layers that have a router. Each entry of
        that list has a leading axis of layers.
        """
        config, layout = self.config, kv_reader.layout

        def one_layer(first: int, carry: Carry, layer: tuple[Any, ...]) -> tuple[Carry, Any]:
            index, weights, factors = layer
            index = first if index is None else index
            shared_kv = dict(carry.shared_kv or {})  # the layer may add to this copy
            inputs = LayerInputs(
                config,
                weights,
                factors or {},
                adapters.rank,
                layout,
                positions.in_stack(index, first),
                kv_reader,
                index,
                adapters.masks_skip_experts,
                batch_invariant,
                self.recurrence_kernel,
                shared_kv=shared_kv,
                layer_embeddings=layer_embeddings,
            )
            spec = specs_of(config)[first]
            x, pool, routing = run_layer(spec, carry.x, carry.pool, inputs, self.cpu_kernels)
            of_real_tokens = jax.tree.map(lambda a: a[:, : layout.flat_real_len], routing)
            tapped = tap(carry.tapped, tapped_layers, index, x)
            return Carry(x, pool, tapped, shared_kv or None), of_real_tokens

        first, routings = layers.start, []
        while first < layers.stop:
            weights, factors = self.layer[first](), adapters.by_layer.get(first)
            body: Any = functools.partial(one_layer, first)
            stacked = stacking.stack_size(weights)
            if self.remat:
                body = jax.checkpoint(body, prevent_cse=not stacked)
            if stacked:
                indices = first + jnp.arange(stacked)
                carry, routing = jax.lax.scan(body, carry, (indices, weights, factors))
            else:
                carry, routing = body(carry, (None, weights, factors))
                routing = jax.tree.map(lambda array: array[None], routing)
            routings += [routing] if routing else []
            first += stacked or 1
        return carry, routings


def tap(tapped: Any, tapped_layers: tuple[int, ...], layer: Any, x: Hidden) -> Any:
    """Stores `x` in `tapped` if `layer`, which may be traced, is one of the `tapped_layers`."""
    if tapped is None or (isinstance(layer, int) and layer not in tapped_layers):
        return tapped
    real_tokens = x[:, : tapped.shape[2]]
    return jnp.where((jnp.array(tapped_layers) == layer)[:, None, None, None], real_tokens, tapped)
