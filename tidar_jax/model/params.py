"""A transformer together with its weights, as one pytree that can cross `jax.jit`."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from tidar_jax.kernels import native
from tidar_jax.kernels.matmul import Matrix
from tidar_jax.kernels.paged import PAGE_SIZE
from tidar_jax.model import dflash, sharding
from tidar_jax.model import layout as layouts
from tidar_jax.model.attention import POOL_AXES
from tidar_jax.model.cache import Cache, Pool, StoredStates, pages_for, storage_dtype
from tidar_jax.model.cache.groups import FullAttention
from tidar_jax.model.cache.spec import ATTENTION, CacheSpec, PageSpec
from tidar_jax.model.config import BackboneConfig, DFlashConfig, DrafterConfig
from tidar_jax.model.quantization import MASK_LAYERS, block_formats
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
        if own := self.drafting.dflash:
            module = _network_of(self.module, own)
            return self.replace(module=module, weights=dflash.as_transformer(self.weights))
        if MASK_LAYERS not in self.weights:
            return self
        module = self.module.clone(drafting=dataclasses.replace(self.drafting, adapter_rank=0))
        backbone = self.weights["backbone"] | self.weights[MASK_LAYERS]
        return self.replace(module=module, weights=self.weights | {"backbone": backbone})

    def forward(
        self,
        tokens: Int[Array, "batch tokens"],
        layout: layouts.Layout,
        cache: Cache | StoredStates | None = None,
        entry_states: Array | None = None,
    ) -> Output:
        if self.mesh is None:
            return self._apply("__call__", tokens, layout, cache, entry_states)
        rules = sharding.rules(self.mesh, self.module, 1 if layout.listed else len(tokens))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh), nn.logical_axis_rules(rules):
            return self._apply("__call__", tokens, layout, cache, entry_states)

    def states(
        self, tokens: Int[Array, "batch tokens"], layout: layouts.Layout
    ) -> tuple[Array, ...]:
        """What a drafter's masks read of a text: entry states, final states, keys and values."""
        return self._apply("states", tokens, layout)

    def logits(self, hidden: States, count: Int[Array, ""] | None = None) -> Logits:
        """A clean token's prediction of the next one: for all, or at least the first `count`."""
        return read_out(hidden, self.readout, count)

    def draft_states(self, hidden: States, previous: Int[Array, "*batch"]) -> States:
        return self._apply("draft_states", hidden, previous)

    def draft_logits(self, hidden: States, previous: Int[Array, "*batch"]) -> Logits:
        """A mask's prediction, given the token just before its target."""
        return read_out(self.draft_states(hidden, previous), self.draft_readout)

    @property
    def cache_spec(self) -> CacheSpec:
        config = self.config
        layers, width = (FullAttention(),) * config.layers, config.kv_heads * config.head_dim
        return CacheSpec({ATTENTION: PageSpec(layers, width, self.module.cache_dtype)})

    def pool_shapes(self, pages: int) -> Pool:
        config, module = self.config, self.module
        shape = (config.layers, pages, PAGE_SIZE, config.kv_heads * config.head_dim)
        half = jax.ShapeDtypeStruct(
            shape, storage_dtype(module.cache_dtype), sharding=self.sharding_of(*POOL_AXES)
        )
        states = jax.ShapeDtypeStruct(
            (2, pages, PAGE_SIZE, config.width),
            storage_dtype(module.dtype),
            sharding=self.sharding_of(),
        )
        drafter = self.for_masks_alone.pool_shapes(pages) if self.drafting.dflash else None
        return Pool(half, half, states if module.keeps_states else None, drafter)

    def empty_pool(self, pages: int) -> Pool:
        """On the CPU kernels, a page takes memory only once it has been written."""
        shapes, tree = jax.tree.flatten(self.pool_shapes(pages))
        if self.module.cpu_kernels:
            return jax.tree.unflatten(tree, native.kernel("allocate", shapes)())
        return jax.tree.unflatten(
            tree, [jnp.zeros(s.shape, s.dtype, device=s.sharding) for s in shapes]
        )

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        """Each row has pages of its own, for `capacity` tokens."""
        tables = jnp.arange(batch * pages_for(capacity)).reshape(batch, -1)
        return Cache(self.empty_pool(tables.size), tables, jnp.zeros(batch, jnp.int32))

    def sharding_of(self, *logical_axes: str | None) -> NamedSharding | None:
        if self.mesh is None:
            return None
        axes = nn.logical_to_mesh_axes(logical_axes, sharding.rules(self.mesh, self.module))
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
    shapes = jax.eval_shape(lambda: init_weights(module, jax.random.key(0)))
    if own := module.drafting.dflash:
        shapes["drafter"] |= dflash.own_shapes(weight_shapes(_network_of(module, own)), own)
    return shapes


def _network_of(module: Transformer, own: DFlashConfig) -> Transformer:
    drafting = dataclasses.replace(module.drafting, dflash=None)
    return module.clone(config=own.network, drafting=drafting, keeps_states=False)
