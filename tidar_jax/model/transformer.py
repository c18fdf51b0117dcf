"""The forward pass. Training, prefill, AR and TiDAR all call it, each with its own layout."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.layer import LANES, cpu_norm
from tidar_jax.kernels.matmul import Matrix, project, take_rows
from tidar_jax.model import rope
from tidar_jax.model.cache import Cache, LayerCache
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.layer import KernelLayer, Layer
from tidar_jax.model.layout import Layout
from tidar_jax.model.weights import declare, rms_norm, small_normal

States = Float[Array, "*batch width"]
Logits = Float[Array, "*batch vocab"]


class Output(struct.PyTreeNode):
    hidden: Float[Array, "batch tokens width"]
    """Final states. The caller turns only those that it needs into logits."""
    entry_states: Float[Array, "batch clean width"]
    """The clean tokens' states at the layer where masks join."""
    cache: Cache | None
    """With the pass written, but not committed."""


class Backbone(nn.Module):
    """The weights of an ordinary autoregressive model."""

    config: BackboneConfig
    layer_kernel: bool
    remat: bool

    def setup(self) -> None:
        config = self.config
        table = (small_normal, (config.vocab_size, config.width), ("vocab", "embed"))
        self.embedding = declare(self, "embedding", *table)
        if not config.tied_embeddings:
            self.readout = declare(self, "readout", *table)
        layer = nn.remat(Layer, static_argnums=(7,)) if self.remat else Layer  # 7 is clean_len
        self.layer = [
            KernelLayer(config) if self.layer_kernel else layer(config)
            for _ in range(config.layers)
        ]
        self.final_norm = declare(
            self, "final_norm", nn.initializers.ones, (config.width,), (None,)
        )


class Transformer(nn.Module):
    config: BackboneConfig
    drafting: DrafterConfig
    dtype: Any = jnp.float32
    """The type of the activations. Weights are cast to it where they are used."""
    cpu_kernels: bool = False
    remat: bool = False
    """The backward pass computes each layer's activations again, and so need not store them."""
    half_cache: bool = False
    """The KV cache is float16, as for a quantised model on the CPU kernels."""
    keeps_states: bool = False
    """The cache has one more layer, with each token's entry state and final state. A drafter
    learns from those, and so they need no second pass."""

    @property
    def cache_dtype(self) -> Any:
        return jnp.float16 if self.half_cache else self.dtype

    def setup(self) -> None:
        layer_kernel = self.cpu_kernels and self.config.head_dim % LANES == 0
        self.backbone = Backbone(self.config, layer_kernel, self.remat)
        self.drafter = Drafter(self.config, self.drafting)

    def __call__(
        self,
        tokens: Int[Array, "batch tokens"],
        layout: Layout,
        cache: Cache | None = None,
        entry_states: Float[Array, "batch clean width"] | None = None,
    ) -> Output:
        """`entry_states` stands in for the clean tokens, where an earlier pass computed them."""
        clean_len = layout.clean_len
        rotation = rope.rotation(layout.position, self.config)
        slot_mask = cache.visible(layout) if cache else None
        layer_caches = list(cache.layers if cache else (None,) * self.config.layers)
        embedded = self.embed(tokens)

        def visible(size: int) -> Any:
            """What the first tokens see: before the entry layer, the masks are not there yet."""
            if slot_mask is not None:
                return slot_mask[:, :size]
            if layout.spans and not self.backbone.layer_kernel:
                return layout.spans.head(size)
            return layout.sees[:, :size, :size]

        x = embedded[:, :clean_len]
        for index, layer in enumerate(self.backbone.layer):
            if index == self.drafting.entry_layer:
                entry_states = x if entry_states is None else entry_states
                if layout.drafting_len:
                    origin_state = jnp.take_along_axis(entry_states, layout.origin[..., None], 1)
                    masks = self.drafter.enter(origin_state, layout.slot)
                    masks = jnp.where(layout.masked[..., None], masks, embedded[:, clean_len:])
                    x = jnp.concatenate([x, masks], axis=1)
            if size := x.shape[1]:
                x, layer_caches[index] = layer(
                    x,
                    rotation[:, :, :size],
                    visible(size),
                    layer_caches[index],
                    cache.length if cache else None,
                    self.drafter.layer_adapters(index) if size > clean_len else None,
                    clean_len,
                )

        assert entry_states is not None, "entry_layer is past the last layer"
        norm = cpu_norm if self.cpu_kernels else rms_norm
        hidden = norm(x, self.config.norm_eps, self.backbone.final_norm)
        if cache and self.keeps_states and (kept := layer_caches[-1]):
            states = LayerCache(entry_states[:, :, None], hidden[:, :clean_len, None])
            layer_caches[-1] = kept.write(states, cache.length)
        written = cache.replace(layers=tuple(layer_caches)) if cache else None
        return Output(hidden, entry_states, written)

    def embed(self, tokens: Int[Array, "*batch"]) -> States:
        return take_rows(self.backbone.embedding, tokens).astype(self.dtype)

    def draft_states(self, hidden: States, previous: Int[Array, "*batch"]) -> States:
        """A mask's final state, once it knows the token just before its target."""
        return self.drafter.correct(hidden, self.embed(previous))


def read_out(states: States, readout: Matrix) -> Logits:
    return project(states, [readout], jnp.float32)[0]
