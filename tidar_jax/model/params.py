"""A transformer together with its weights, as one pytree that can cross `jax.jit`."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from tidar_jax.kernels.matmul import Matrix
from tidar_jax.model import layout as layouts
from tidar_jax.model import sharding
from tidar_jax.model.cache import Cache, LayerCache
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.rounding import MASK_LAYERS, block_formats
from tidar_jax.model.transformer import Logits, Output, States, Transformer, read_out
from tidar_jax.model.weights import Weights


class Params(struct.PyTreeNode):
    module: Transformer = struct.field(pytree_node=False)
    weights: Weights
    """`backbone`, `drafter` and, for a reduced draft vocabulary, `shortlist`."""
    mesh: Mesh | None = struct.field(pytree_node=False, default=None)
    """For decoding on several devices. Training enters its mesh itself."""

    @property
    def config(self) -> BackboneConfig:
        return self.module.config

    @property
    def drafting(self) -> DrafterConfig:
        return self.module.drafting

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
        return (
            self.weights["shortlist"]["readout"] if self.drafting.shortlist_size else self.readout
        )

    @property
    def draft_vocabulary(self) -> Int[Array, " vocab"]:
        """The token id of each of the drafter's logits."""
        if self.drafting.shortlist_size:
            return self.weights["shortlist"]["token_ids"]
        return jnp.arange(self.config.vocab_size)

    @property
    def for_masks_alone(self) -> "Params":
        """The same model, at its cheapest for a pass with no clean token."""
        if MASK_LAYERS not in self.weights:
            return self
        module = self.module.clone(drafting=dataclasses.replace(self.drafting, adapter_rank=0))
        backbone = self.weights["backbone"] | self.weights[MASK_LAYERS]
        return self.replace(module=module, weights=self.weights | {"backbone": backbone})

    def forward(
        self,
        tokens: Int[Array, "batch tokens"],
        layout: layouts.Layout,
        cache: Cache | None = None,
        entry_states: Array | None = None,
    ) -> Output:
        if self.mesh is None:
            return self._apply("__call__", tokens, layout, cache, entry_states)
        rules = sharding.rules(self.mesh, self.module, len(tokens))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), nn.logical_axis_rules(rules):
            return self._apply("__call__", tokens, layout, cache, entry_states)

    def logits(self, hidden: States) -> Logits:
        """A clean token's prediction of the next one."""
        return read_out(hidden, self.readout)

    def draft_states(self, hidden: States, previous: Int[Array, "*batch"]) -> States:
        return self._apply("draft_states", hidden, previous)

    def draft_logits(self, hidden: States, previous: Int[Array, "*batch"]) -> Logits:
        """A mask's prediction, given the token just before its target."""
        return read_out(self.draft_states(hidden, previous), self.draft_readout)

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        where = self.cache_sharding(batch)
        cache = Cache.empty(self.config, batch, capacity, self.module.cache_dtype, where)
        if not self.module.keeps_states:
            return cache
        shape = (batch, capacity, 1, self.config.width)
        states = LayerCache(*(jnp.zeros(shape, self.module.dtype) for _ in range(2)))
        return cache.replace(layers=(*cache.layers, states))

    def cache_sharding(self, batch: int) -> NamedSharding | None:
        if self.mesh is None:
            return None
        rules = sharding.rules(self.mesh, self.module, batch)
        axes = nn.logical_to_mesh_axes(("batch", None, "heads", None), rules)
        return NamedSharding(self.mesh, axes or PartitionSpec())

    def _apply(self, method: str, *args: Any) -> Any:
        return self.module.apply({"params": self.weights}, *args, method=method)


def init_weights(module: Transformer, key: Array) -> Weights:
    """Fresh backbone and drafter weights, each boxed with its logical axes."""
    masks = min(module.drafting.mask_embeddings, 1)
    layout = layouts.quadratic(jnp.zeros(1, jnp.int32), draft_len=1, block_len=masks)
    return dict(module.init(key, jnp.zeros((1, 1 + masks), jnp.int32), layout)["params"])


def weight_shapes(module: Transformer) -> Weights:
    """The same as shapes, which takes no memory and compiles nothing."""
    return jax.eval_shape(lambda: init_weights(module, jax.random.key(0)))
