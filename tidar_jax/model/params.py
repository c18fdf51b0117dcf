"""A transformer together with its weights, as one pytree that can cross `jax.jit`."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from tidar_jax.kernels import native
from tidar_jax.kernels.matmul import Matrix, Packed, pack
from tidar_jax.model import layout as layouts
from tidar_jax.model import sharding
from tidar_jax.model.cache import Cache
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.rounding import MASK_LAYERS, with_rounded_drafter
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
        return Cache.empty(self.config, batch, capacity, self.module.dtype, where)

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
    layout = layouts.quadratic(jnp.zeros(1, jnp.int32), draft_len=1, block_len=1)
    return dict(module.init(key, jnp.zeros((1, 2), jnp.int32), layout)["params"])


def weight_shapes(module: Transformer) -> Weights:
    """The same as shapes, which takes no memory and compiles nothing."""
    return jax.eval_shape(lambda: init_weights(module, jax.random.key(0)))


def mean_mask(backbone: Weights, count: int = 1) -> np.ndarray:
    """The mask embeddings that claim nothing about their token: the mean of all embeddings."""
    return np.tile(np.mean(backbone["embedding"], axis=0, dtype=np.float32), (count, 1))


def shortlist_weights(backbone: Weights, token_ids: np.ndarray) -> Weights:
    """The rows of the output matrix that a drafter predicts over."""
    readout = backbone["readout" if "readout" in backbone else "embedding"]
    return {"token_ids": token_ids.astype(np.int32), "readout": readout[token_ids]}


def for_decoding(module: Transformer, weights: Weights, mesh: Mesh | None = None) -> Params:
    """Puts host weights on the device, in the form that the module's path reads fastest."""

    def dtype_of(weight: np.ndarray) -> Any:
        return module.dtype if weight.ndim == 2 else "i4" if weight.dtype == np.int32 else "f4"

    def place(weight: np.ndarray | Packed) -> Any:
        if isinstance(weight, Packed):
            return weight
        packed = weight.ndim == 2 and module.cpu_kernels
        return pack(weight) if packed else jax.device_put(np.asarray(weight, dtype_of(weight)))

    if module.cpu_kernels:
        flat = flatten_dict(with_rounded_drafter(weights, module.config, module.drafting))
        with ThreadPoolExecutor(native.thread_count()) as pool:  # packing is most of a load
            placed = dict(zip(flat, pool.map(place, flat.values()), strict=True))
        return Params(module, unflatten_dict(placed))
    if mesh is None:
        return Params(module, jax.tree.map(place, weights))

    with sharding.on_mesh(mesh, module):
        shapes = flatten_dict(sharding.sharded_shapes(weight_shapes(module), mesh))
    shards = {}
    for path, weight in flatten_dict(weights).items():
        where = shapes[path].sharding if path in shapes else sharding.replicated(mesh)
        like = jax.ShapeDtypeStruct(weight.shape, dtype_of(weight), sharding=where)
        shards[path] = sharding.put(weight, like)
    return Params(module, unflatten_dict(shards), mesh)
