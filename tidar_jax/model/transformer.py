"""The forward pass. Training, prefill, AR and TiDAR all call it, each with its own layout."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tidar_jax.kernels.matmul import project, take_rows
from tidar_jax.model import rope
from tidar_jax.model.cache import Cache
from tidar_jax.model.config import BackboneConfig, DrafterConfig
from tidar_jax.model.drafter import Drafter
from tidar_jax.model.layer import Layer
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
    cpu_kernels: bool

    def setup(self) -> None:
        config = self.config
        table = (small_normal, (config.vocab_size, config.width), ("vocab", "embed"))
        self.embedding = declare(self, "embedding", *table)
        self.readout = (
            self.embedding if config.tied_embeddings else declare(self, "readout", *table)
        )
        self.layer = [Layer(config, self.cpu_kernels) for _ in range(config.layers)]
        self.final_norm = declare(
            self, "final_norm", nn.initializers.ones, (config.width,), (None,)
        )


class Transformer(nn.Module):
    config: BackboneConfig
    drafting: DrafterConfig
    dtype: Any = jnp.float32
    """The type of the activations and the cache. Weights are cast to it where they are used."""
    cpu_kernels: bool = False

    def setup(self) -> None:
        self.backbone = Backbone(self.config, self.cpu_kernels)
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
        visible = layout.sees if cache is None else cache.visible(layout)
        layer_caches = list(cache.layers if cache else (None,) * self.config.layers)
        embedded = self.embed(tokens)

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
                    visible[:, :size] if cache else visible[:, :size, :size],
                    layer_caches[index],
                    cache.length if cache else None,
                    self.drafter.layer_adapters(index) if size > clean_len else None,
                    clean_len,
                )

        assert entry_states is not None, "entry_layer is past the last layer"
        hidden = rms_norm(x, self.config.norm_eps, self.backbone.final_norm)
        written = cache.replace(layers=tuple(layer_caches)) if cache else None
        return Output(hidden, entry_states, written)

    def embed(self, tokens: Int[Array, "*batch"]) -> States:
        return take_rows(self.backbone.embedding, tokens).astype(self.dtype)

    def logits(self, hidden: States) -> Logits:
        """A clean token's prediction of the next one."""
        return project(hidden, [self.backbone.readout], jnp.float32)[0]

    def shortlist_logits(self, hidden: States) -> Logits:
        """The same, over the tokens that the drafter may propose."""
        if not self.drafting.shortlist_size:
            return self.logits(hidden)
        return project(hidden, [self.variables["params"]["shortlist"]["readout"]], jnp.float32)[0]

    def draft_logits(self, hidden: States, previous: Int[Array, "*batch"]) -> Logits:
        """A mask's prediction, given the token just before its target."""
        return self.shortlist_logits(self.drafter.correct(hidden, self.embed(previous)))
