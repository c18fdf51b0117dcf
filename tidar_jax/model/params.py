"""A transformer together with its weights, as one pytree that can cross `jax.jit`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from tidar_jax.kernels.matmul import Matrix, pack
from tidar_jax.model import layout as layouts
from tidar_jax.model.cache import Cache
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.transformer import Logits, Output, States, Transformer, read_out
from tidar_jax.model.weights import Weights


class Params(struct.PyTreeNode):
    module: Transformer = struct.field(pytree_node=False)
    weights: Weights
    """`backbone`, `drafter` and, for a reduced draft vocabulary, `shortlist`."""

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

    def forward(
        self,
        tokens: Int[Array, "batch tokens"],
        layout: layouts.Layout,
        cache: Cache | None = None,
        entry_states: Array | None = None,
    ) -> Output:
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
        return Cache.empty(self.config, batch, capacity, self.module.dtype)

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


def for_decoding(module: Transformer, weights: Weights) -> Params:
    """Puts host weights on the device, in the form that the module's path reads fastest."""

    def place(weight: np.ndarray) -> Any:
        if weight.ndim == 2:
            return pack(weight) if module.cpu_kernels else jnp.asarray(weight, module.dtype)
        return jnp.asarray(weight, None if weight.dtype == np.int32 else jnp.float32)

    return Params(module, jax.tree.map(place, weights))
