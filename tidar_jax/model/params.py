"""A transformer together with its weights, as one pytree that can cross `jax.jit`."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, Int

from tidar_jax.kernels import native
from tidar_jax.kernels.matmul import Matrix
from tidar_jax.model import layout as layouts
from tidar_jax.model import sharding
from tidar_jax.model.cache import Cache, Pool, StoredStates
from tidar_jax.model.cache.groups import FullAttention
from tidar_jax.model.cache.pages import PAGE_AXES
from tidar_jax.model.cache.spec import ATTENTION, STATES, CacheSpec, PageSpec
from tidar_jax.model.config import BackboneConfig
from tidar_jax.model.drafter import DeclaredWeights, Drafter
from tidar_jax.model.layer import attention_stores, recurrent_stores
from tidar_jax.model.quantization import block_formats
from tidar_jax.model.transformer import (
    Logits,
    Output,
    States,
    Transformer,
    check_states_can_be_stored,
    soft_cap,
    to_logits,
)
from tidar_jax.model.weights import Weights


class Params(struct.PyTreeNode):
    module: Transformer = struct.field(pytree_node=False)
    weights: Weights
    """`backbone`, `drafter` and, for a reduced draft vocabulary, `shortlist`."""
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)
    """The mesh for decoding on several devices. Training sets its mesh separately."""
    device: jax.Device | None = struct.field(pytree_node=False, default=None)
    """Without a mesh, the device that holds the weights, if one was chosen."""

    @property
    def local_devices(self) -> list[jax.Device]:
        """The devices of this process that hold the weights."""
        if self.mesh is not None:
            return list(self.mesh.local_devices)
        return [self.device or jax.local_devices()[0]]

    @property
    def config(self) -> BackboneConfig:
        return self.module.config

    @property
    def drafter(self) -> Drafter:
        return self.module.drafter

    @property
    def backbone_bytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self.weights["backbone"]))

    @property
    def quantized(self) -> bool:
        return bool(block_formats(self.weights["backbone"]))

    @property
    def readout(self) -> Matrix:
        return self.weights["backbone"]["embedding" if self.config.tied_embeddings else "readout"]

    @property
    def draft_readout(self) -> Matrix:
        """The rows of `readout` for the tokens that the drafter may propose."""
        return self.weights["shortlist"]["readout"] if self.drafter.shortlist_size else self.readout

    @property
    def draft_vocabulary(self) -> Int[Array, " vocab"]:
        """The token id of each of the drafter's logits."""
        if self.drafter.shortlist_size:
            return self.weights["shortlist"]["token_ids"]
        return jnp.arange(self.config.vocab_size)

    def forward(
        self,
        tokens: Int[Array, "batch tokens"],
        layout: layouts.Layout,
        cache: Cache | StoredStates | None = None,
        entry_states: Array | None = None,
    ) -> Output:
        if self.mesh is None:
            return self._forward(tokens, layout, cache, entry_states)
        rules = sharding.rules(self.mesh, self.module, 1 if layout.token_list else len(tokens))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), nn.logical_axis_rules(rules):
            return self._forward(tokens, layout, cache, entry_states)

    def states(
        self, tokens: Int[Array, "batch tokens"], layout: layouts.Layout
    ) -> tuple[Array, ...]:
        """Returns the entry states, final states, and keys and values that a drafter trains on."""
        return self._apply("states", tokens, layout)

    def logits(self, hidden: States, count: Int[Array, ""] | None = None) -> Logits:
        """Returns next-token logits for real tokens: for all, or for at least the first `count`."""
        logits = to_logits(hidden, self.readout, count, self.module.batch_invariant)
        return soft_cap(logits, self.config.logit_cap)

    def draft_states(self, hidden: States, previous: Int[Array, "*batch"]) -> States:
        """Returns the masks' final states, each given the token just before its target."""
        return self._apply("draft_states", hidden, previous)

    def draft_logits(self, states: States, count: Int[Array, ""] | None = None) -> Logits:
        """The same as `logits`, from `draft_states` and over `draft_vocabulary`."""
        logits = self.draft_logits_without_bias(states[..., : self.config.width], count)
        return logits + self.draft_logit_bias(states, count) if self.drafter.bias_rank else logits

    def draft_logits_without_bias(
        self, states: States, count: Int[Array, ""] | None = None
    ) -> Logits:
        logits = to_logits(states, self.draft_readout, count, self.module.batch_invariant)
        return soft_cap(logits, self.draft_logit_cap)

    def draft_logit_bias(self, states: States, count: Int[Array, ""] | None = None) -> Logits:
        inputs, readout = states[..., self.config.width :], self.drafter.bias_readout(self.weights)
        return to_logits(inputs, readout, count, self.module.batch_invariant)

    @property
    def draft_logit_cap(self) -> float | None:
        """Logits with a bias are not capped, as in the other engines that run such drafters."""
        return None if self.drafter.bias_rank else self.config.logit_cap

    @property
    def cache_spec(self) -> CacheSpec:
        config, module = self.config, self.module
        stores = attention_stores(config, module.backbone_cache_dtype)
        if module.keeps_states:  # teaching reads every position of a text, so no page may be freed
            check_states_can_be_stored(config, self.drafter.entry_layer)
            full = (FullAttention(),)
            layers = tuple(kind and full[0] for kind in stores[ATTENTION].layers)
            stores[ATTENTION] = dataclasses.replace(stores[ATTENTION], layers=layers)
            depths = 2 + len(self.drafter.tapped_layers)
            stores[STATES] = PageSpec(full * depths, config.width, module.dtype, arrays=1)
        return CacheSpec(
            stores | recurrent_stores(config) | self.drafter.cache_stores(module.cache_dtype)
        )

    def pool_shapes(self, pages: int) -> Pool:
        """The shapes of a pool with this many pages for each group."""
        spec = self.cache_spec
        return spec.shapes(spec.store_pages(pages), self.sharding_of(*PAGE_AXES))

    def empty_pool(self, pages: int) -> Pool:
        return self._allocate(self.pool_shapes(pages))

    def empty_cache(self, batch: int, capacity: int, step_len: int | None = None) -> Cache:
        """A cache for `capacity` tokens in each row. If no pass writes more than `step_len` tokens
        of a row, sliding windows need fewer pages."""
        tables, pages = self.cache_spec.fixed_tables(batch, capacity, step_len or capacity)
        pool = self._allocate(self.cache_spec.shapes(pages, self.sharding_of(*PAGE_AXES)))
        return Cache(pool, jnp.asarray(tables), jnp.zeros(batch, jnp.int32))

    def _allocate(self, pool: Pool) -> Pool:
        """Allocates a pool. With the CPU kernels, a page takes memory only once it is written."""
        shapes, tree = jax.tree.flatten(pool)
        if self.module.cpu_kernels:
            arrays = native.kernel("tidar_allocate", shapes)()
        else:
            arrays = [jnp.zeros(s.shape, s.dtype, device=self.mesh and s.sharding) for s in shapes]
        if self.device is not None:  # a program that reads no array would run on the default device
            arrays = jax.lax.with_sharding_constraint(arrays, self.sharding_of())
        return jax.tree.unflatten(tree, arrays)

    def sharding_of(self, *logical_axes: str | None) -> Sharding | None:
        if self.mesh is None:
            return self.device and jax.sharding.make_single_device_sharding(self.device)
        axes = nn.logical_to_mesh_axes(logical_axes, sharding.rules(self.mesh, self.module))
        return NamedSharding(self.mesh, axes or PartitionSpec())

    def _forward(self, tokens: Array, layout: layouts.Layout, *inputs: Any) -> Output:
        output = self._apply("__call__", tokens, layout, *inputs)
        if output.cache is None or output.tapped is None:
            return output
        cache = self.drafter.write_cache(self, output.tapped, layout, output.cache, tokens)
        return output.replace(cache=cache)

    def _apply(self, method: str, *args: Any) -> Any:
        return self.module.apply({"params": self.weights}, *args, method=method)


def init_weights(module: Transformer, key: Array) -> Weights:
    """Fresh backbone and drafter weights, each boxed with its logical axes."""
    layout = layouts.causal(jnp.zeros(1, jnp.int32), 1)
    weights = dict(module.init(key, jnp.zeros((1, 1), jnp.int32), layout)["params"])
    drafter = DeclaredWeights({"drafter": module.drafter.weight_specs(module.config)})
    return weights | dict(drafter.init(key).get("params", {}))


def weight_shapes(module: Transformer) -> Weights:
    """Returns the shapes of `init_weights`, without allocating or compiling anything."""
    return jax.eval_shape(lambda: init_weights(module, jax.random.key(0)))
